"""The tasks of one worker, as processes."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator

from ensemble.worker.protocol import Ended, Start

GRACE_SECONDS = 5.0
"""From TERM to KILL. A launcher needs the time to end its ranks on other nodes."""
_TAIL_BYTES = 8192
_OUTPUT = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND


class Processes:
    def __init__(self) -> None:
        self.environment = dict(os.environ)
        self._running: dict[int, Start] = {}
        self._kill_at: dict[int, float] = {}

    def __len__(self) -> int:
        return len(self._running)

    def start(self, task: Start) -> Ended | None:
        """The task's end, if it could not be started."""
        try:
            self._running[self._spawn(task)] = task
        except OSError as error:
            why = f"{error.filename}: {error.strerror}" if error.filename else str(error)
            return Ended(op="ended", id=task["id"], status=None, report="", stderr=why)
        return None

    def stop(self, task_id: str | None = None) -> None:
        """One task, or all."""
        for pid, task in self._running.items():
            if task_id in (None, task["id"]) and pid not in self._kill_at:
                _signal(pid, signal.SIGTERM)
                self._kill_at[pid] = time.monotonic() + GRACE_SECONDS

    def enforce(self) -> float | None:
        """Kills what has had its time to stop. Returns the seconds until that is next due."""
        now = time.monotonic()
        for pid, due in self._kill_at.items():
            if due <= now:
                _signal(pid, signal.SIGKILL)
        return min((max(due - now, 0.1) for due in self._kill_at.values()), default=None)

    def reap(self) -> Iterator[Ended]:
        while True:
            try:
                # Not reaped yet, so that the id of its process group cannot have been given to another.
                found = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            except ChildProcessError:
                return
            if found is None:
                return
            if task := self._running.pop(found.si_pid, None):
                _signal(found.si_pid, signal.SIGKILL)  # Its cores are about to be given out again.
            status = os.waitstatus_to_exitcode(os.waitpid(found.si_pid, 0)[1])
            self._kill_at.pop(found.si_pid, None)
            if task:
                report = _read(task["report"], 0)
                stderr = _read(task["stderr"], _TAIL_BYTES) if status or report else ""
                yield Ended(op="ended", id=task["id"], status=status, report=report, stderr=stderr)

    def _spawn(self, task: Start) -> int:
        for directory in {task["sandbox"], os.path.dirname(task["stdout"]), os.path.dirname(task["stderr"])}:
            try:
                os.mkdir(directory)
            except FileExistsError:
                # A sandbox that the user has named may hold the report of an earlier run.
                if directory == task["sandbox"]:
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(task["report"])
            except FileNotFoundError:
                os.makedirs(directory, exist_ok=True)
        for path in {task["stdout"], task["stderr"]} if task["attempt"] > 1 else ():
            if os.path.isfile(path):
                os.replace(path, f"{path}.attempt-{task['attempt'] - 1}")
        for path, text in task["files"].items():
            with open(os.open(path, _OUTPUT, 0o777 if path.endswith(".sh") else 0o666), "wb") as stream:
                stream.write(text.encode())
        with contextlib.ExitStack() as opened:
            actions: list[tuple[object, ...]] = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
            for number, path in ((1, task["stdout"]), (2, task["stderr"])):
                # Without O_NONBLOCK, a named pipe there would stop the whole worker.
                descriptor = os.open(path, _OUTPUT | os.O_NONBLOCK, 0o666)
                opened.callback(os.close, descriptor)
                os.set_blocking(descriptor, True)
                actions.append((os.POSIX_SPAWN_DUP2, descriptor, number))
            return os.posix_spawn(
                task["argv"][0],
                task["argv"],
                self.environment,
                file_actions=actions,
                setsid=True,
                # Python ignores some signals, as may the user's shell, and a child would inherit that.
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP),
            )


def _signal(group: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(group, number)


def _read(path: str, last_bytes: int) -> str:
    """The end of a file, or with 0 all of it."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as stream:
            if last_bytes:
                stream.seek(max(0, stream.seek(0, os.SEEK_END) - last_bytes))
            return stream.read(last_bytes or 2**25).decode(errors="replace")
    except OSError:
        return ""
