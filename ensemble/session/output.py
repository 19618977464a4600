"""Reads what a task has written. Views read it only through this module, which alone knows where it lies."""

import codecs
import contextlib
import mmap
import os
import re
import time
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

from ensemble.journal.task_state import TaskState
from ensemble.model.attempt import Attempt
from ensemble.session.directory import Session
from ensemble.session.private_files import private_directory
from ensemble.session.tail import last_lines
from ensemble.text import printable

Stream = Literal["stdout", "stderr"]

_BACKLOG_BYTES = 1 << 16
_PIECE_BYTES = 1 << 20
_OVERLAP_BYTES = 64
_PREFIX = re.compile(rb"(.+?) \d+ (?:out|err)\| ")
_LOGGED: dict[Path, tuple[set[str], int]] = {}
"""The tasks that a log has lines of, as far as it has been read."""


class Places(NamedTuple):
    sandbox: str
    stdout: str
    stderr: str


def places(session: Session, task: TaskState) -> Places:
    """Returns the paths of a task's sandbox and of the files that hold its output."""
    shared, private = str(session.shared), private_directory(session, task, task.job)
    own = Places(task.sandbox(shared), task.stdout(shared, private), task.stderr(shared, private))
    if not task.spec.logged:
        return own
    log = str(_log_of(session, task))
    return Places(
        own.sandbox, own.stdout if task.spec.stdout else log, own.stderr if task.spec.stderr else log
    )


def _log_of(session: Session, task: TaskState) -> Path:
    """Returns the log with a task's output: its node's, unless a launcher beside the pilot has collected it."""
    node = task.layout.runs[0].nodes[0] if task.layout else ""
    node_log, launchers_log = session.node_log(node, task.job), session.node_log("", task.job)
    if not (_exists(node_log) or _exists(launchers_log)):
        node_log, launchers_log = session.node_log(node), session.node_log("")
    if not _exists(launchers_log):
        return node_log
    if not _exists(node_log) or (task.spec_as_run.shape.launched and task.log_name in _uids(launchers_log)):
        return launchers_log
    return node_log


@lru_cache(maxsize=2**15)
def _exists_cached(log: Path, _second: int) -> bool:
    return log.exists()


def _exists(log: Path) -> bool:
    return _exists_cached(log, int(time.monotonic()))  # An export asks once for each of a million tasks.


def _uids(log: Path) -> set[str]:
    """Returns the uids of the tasks that have lines in a log."""
    known, offset = _LOGGED.get(log, (set(), 0))
    with contextlib.suppress(OSError):
        if log.stat().st_size > offset:
            with log.open("rb") as stream:
                stream.seek(offset)
                known.update(os.fsdecode(found[1]) for line in stream if (found := _PREFIX.match(line)))
                _LOGGED[log] = known, stream.tell()
    return known


def _is_logged(task: TaskState, stream: Stream) -> bool:
    return task.spec.logged and not (task.spec.stdout if stream == "stdout" else task.spec.stderr)


def _prefix(task: TaskState, stream: Stream) -> bytes:
    """Returns what marks the lines of the latest attempt in a log. It is empty if the stream has a file."""
    return f"{task.log_name} {task.attempts} {stream[3:]}| ".encode() if _is_logged(task, stream) else b""


def _logged_tail(log: str, prefix: bytes, lines: int) -> list[str]:
    found: list[str] = []
    with (
        contextlib.suppress(OSError, ValueError),
        open(log, "rb") as stream,
        mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        start = len(data)
        while len(found) < lines and (start := data.rfind(prefix, 0, start)) >= 0:
            line = data[start + len(prefix) : start + 2000].partition(b"\n")[0]
            if (start == 0 or data[start - 1] == ord("\n")) and line.strip():
                found.append(printable(line.decode(errors="replace").rstrip("\r")))
    return found[::-1]


def path(session: Session, task: TaskState, stream: Stream) -> str:
    found = places(session, task)
    return found.stdout if stream == "stdout" else found.stderr


def streams(session: Session, task: TaskState) -> list[Stream]:
    """Returns the streams to show for a task: only one, where both go to the same file."""
    same = path(session, task, "stdout") == path(session, task, "stderr") and not _is_logged(task, "stdout")
    return ["stdout"] if same else ["stdout", "stderr"]


def tail(session: Session, task: TaskState, stream: Stream, lines: int) -> list[str]:
    """Returns the last lines of a task's stream, safe to print and without blank lines."""
    return tail_of(path(session, task, stream), _prefix(task, stream), lines)


def source(session: Session, task: TaskState, attempt: Attempt, stream: Stream) -> tuple[str, bytes]:
    """Returns the file that has a stream of any of a task's attempts, and in a log, what marks its lines."""
    then = replace(task, attempts=attempt.number, job=attempt.job, layout=attempt.layout)
    file, prefix = path(session, then, stream), _prefix(then, stream)
    is_renamed = attempt.number < task.attempts and not prefix  # By the worker, as the next attempt began.
    return f"{file}.attempt-{attempt.number}" if is_renamed else file, prefix


def tail_of(file: str, prefix: bytes, lines: int) -> list[str]:
    """Does as `tail`, for a `source`."""
    return _logged_tail(file, prefix, lines) if prefix else last_lines(file, lines)


class Reader:
    """Follows one stream as it grows, from one attempt to the next."""

    def __init__(self, session: Session, task: TaskState, stream: Stream) -> None:
        self._session, self._task, self._stream = session, task, stream
        self._offset: int | None = None
        self._overlap = b""
        """The bytes before the offset. If they change, a further attempt has written the file anew."""
        self._inode = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def read(self) -> str:
        """Returns what has come since the last call, safe to print; empty once it has caught up."""
        try:
            # Opened anew each time for NFS's sake; not blocking, in case a task has left a named pipe there.
            file = os.open(path(self._session, self._task, self._stream), os.O_RDONLY | os.O_NONBLOCK)
            try:
                data = (
                    self._own_lines(file) if _is_logged(self._task, self._stream) else self._new_bytes(file)
                )
            finally:
                os.close(file)
        except OSError:
            self._offset, self._overlap = 0, b""
            return ""
        return printable(self._decoder.decode(data).replace("\r\n", "\n").replace("\r", "\n"))

    def _own_lines(self, file: int) -> bytes:
        """Returns the task's next lines in a node's log, from all attempts.

        The log only grows, but a retry may be on another node.
        """
        if (inode := os.fstat(file).st_ino) != self._inode or self._offset is None:
            self._inode, self._offset = inode, 0
        own = re.compile(
            rb"^%s \d+ %s\| (.*\n)" % (re.escape(self._task.log_name.encode()), self._stream[3:].encode()),
            re.MULTILINE,
        )
        while True:
            data = os.pread(file, _PIECE_BYTES, self._offset)
            size = data.rfind(b"\n") + 1
            if not size:
                return b""
            self._offset += size
            if lines := own.findall(data, 0, size):
                return b"".join(lines)

    def _new_bytes(self, file: int) -> bytes:
        """Returns the next bytes of the task's own file. The first call starts near its end."""
        status, overlap = os.fstat(file), self._overlap
        if self._offset is None:
            self._offset = max(0, status.st_size - _BACKLOG_BYTES)
            if self._offset:
                self._offset += os.pread(file, 1000, self._offset).find(b"\n") + 1
        elif (
            status.st_ino != self._inode
            or os.pread(file, len(overlap), self._offset - len(overlap)) != overlap
        ):
            self._offset, overlap = 0, b""
        data = os.pread(file, _PIECE_BYTES, self._offset)
        self._offset += len(data)
        self._inode, self._overlap = status.st_ino, (overlap + data[-_OVERLAP_BYTES:])[-_OVERLAP_BYTES:]
        return data
