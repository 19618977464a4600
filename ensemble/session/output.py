"""What a task has written. Views read it only through this module, which alone knows where it lies."""

import codecs
import os
from typing import Literal

from ensemble.journal.state import TaskState
from ensemble.session.directory import Session
from ensemble.session.tail import last_lines
from ensemble.text import printable

Stream = Literal["stdout", "stderr"]

_BACKLOG_BYTES = 1 << 16
_PIECE_BYTES = 1 << 20
_SEAM_BYTES = 64


def path(session: Session, task: TaskState, stream: Stream) -> str:
    shared = str(session.shared)
    return task.stdout(shared) if stream == "stdout" else task.stderr(shared)


def streams(session: Session, task: TaskState) -> list[Stream]:
    """Only one, where both go to the same file."""
    same = path(session, task, "stdout") == path(session, task, "stderr")
    return ["stdout"] if same else ["stdout", "stderr"]


def tail(session: Session, task: TaskState, stream: Stream, lines: int) -> list[str]:
    """Safe to print, and without blank lines."""
    return last_lines(path(session, task, stream), lines)


class Reader:
    """Follows one stream as it grows, from one attempt to the next."""

    def __init__(self, session: Session, task: TaskState, stream: Stream) -> None:
        self._session, self._task, self._stream = session, task, stream
        self._offset: int | None = None
        self._seam = b""
        """The bytes before the offset. If they change, a further attempt has written the file anew."""
        self._inode = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def read(self) -> str:
        """What has come since the last call, safe to print; empty once it has caught up."""
        try:
            # Opened anew each time for NFS's sake; not blocking, in case a task has left a named pipe there.
            file = os.open(path(self._session, self._task, self._stream), os.O_RDONLY | os.O_NONBLOCK)
            try:
                data = self._news(file)
            finally:
                os.close(file)
        except OSError:
            self._offset, self._seam = 0, b""
            return ""
        return printable(self._decoder.decode(data).replace("\r\n", "\n").replace("\r", "\n"))

    def _news(self, file: int) -> bytes:
        status, seam = os.fstat(file), self._seam
        if self._offset is None:
            self._offset = max(0, status.st_size - _BACKLOG_BYTES)
            if self._offset:
                self._offset += os.pread(file, 1000, self._offset).find(b"\n") + 1
        elif status.st_ino != self._inode or os.pread(file, len(seam), self._offset - len(seam)) != seam:
            self._offset, seam = 0, b""
        data = os.pread(file, _PIECE_BYTES, self._offset)
        self._offset += len(data)
        self._inode, self._seam = status.st_ino, (seam + data[-_SEAM_BYTES:])[-_SEAM_BYTES:]
        return data
