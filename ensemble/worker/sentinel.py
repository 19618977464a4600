"""Tells a worker that the batch system has begun to signal its processes, before any task can have ended of it.

Slurm signals the processes of a step one by one, so a task can save its work and exit 0 while the worker's own
signal is still to come. The sentinel is an idle process that comes before all tasks in each of Slurm's orders:

- `proctrack/linuxproc` begins with the descendants of a process's oldest child. The sentinel is one of those.
- `proctrack/cgroup` signals only the step's first process, or with `SignalChildrenProcesses` all of them, the
  oldest first.
- `proctrack/pgid`, like PBS, does not reach the tasks, which have sessions of their own.

The sentinel blocks all signals, so the kernel lists one as pending from the moment that it is sent. Hence, if
the worker has seen a task's end and then finds nothing pending, the batch system had not signaled that task.
"""

import contextlib
import os
import signal
from typing import NoReturn

_HARMLESS = (
    signal.SIGCHLD, signal.SIGCONT, signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU,
    signal.SIGURG, signal.SIGWINCH,
)  # fmt: skip
_FIELD = b"ShdPnd:\t"
_NONE_PENDING = _FIELD + b"0" * 16
_PID_BYTES = 4


class Sentinel:
    """Starts the sentinel, and reads its signals. Without room for two more processes there is none.

    It has to be made before the process has another child. It ends with the last holder of this object.
    """

    def __init__(self) -> None:
        self.parent = 0
        """The sentinel's parent, which is this process's child."""
        self._status: int | None = None
        self._seen: set[int] = set(_HARMLESS)
        with contextlib.suppress(OSError):
            self._status = os.open(f"/proc/{self._start()}/status", os.O_RDONLY)

    def new_signals(self) -> list[int]:
        """Returns the signals that could end a task, and that have come since the last call."""
        new = [number for number in self.signals() if number not in self._seen]
        self._seen.update(new)
        return new

    def signals(self) -> list[int]:
        """Returns all signals that have come."""
        if self._status is None:
            return []
        try:
            status = os.pread(self._status, 2**16, 0)
        except OSError:
            return [signal.SIGKILL]  # Nothing else ends it.
        if _NONE_PENDING in status:
            return []
        pending = int(status.partition(_FIELD)[2][:16] or b"0", 16)
        return [number for number in range(1, signal.NSIG) if pending >> (number - 1) & 1]

    def _start(self) -> int:
        """Returns the sentinel's process id, or 0 if its parent could not fork."""
        answer, their_answer = os.pipe()
        lifeline, _held_open = os.pipe()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self.parent = os.fork()
            if not self.parent:
                _fork_and_wait(their_answer, lifeline)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(their_answer)
            os.close(lifeline)
        with open(answer, "rb") as stream:
            return int.from_bytes(stream.read(_PID_BYTES), "little")


def _fork_and_wait(answer: int, lifeline: int) -> NoReturn:
    """Is the sentinel's parent, and after the fork the sentinel too. Both wait until the lifeline is closed."""
    try:
        for each in map(int, os.listdir("/proc/self/fd")):
            if each not in (answer, lifeline):
                with contextlib.suppress(OSError):
                    os.close(each)
        if sentinel := os.fork():
            os.write(answer, sentinel.to_bytes(_PID_BYTES, "little"))
        os.read(lifeline, 1)
    finally:
        os._exit(0)
