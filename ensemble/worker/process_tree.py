"""Keeps hold of all the processes that descend from this one."""

import contextlib
import os
import signal
import time
from collections.abc import Iterable
from typing import NamedTuple

_PR_SET_CHILD_SUBREAPER = 36
_KERNEL_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")


class ProcessStatus(NamedTuple):
    parent: int
    group: int
    threads: int
    ticks: int
    """CPU time, with that of the children that it has waited for."""
    alive: bool
    ignores_term: bool


class Exit(NamedTuple):
    status: int
    """Negative for a signal."""
    usage: tuple[float, float]
    """CPU seconds, and the MB of the largest process."""
    pid: int


def reap_any() -> Exit | None:
    """Takes the status of a child that has exited, if one has. Raises ChildProcessError if there is no child at all."""
    pid, status, used = os.wait4(-1, os.WNOHANG)
    if not pid:
        return None
    usage = round(used.ru_utime + used.ru_stime, 3), used.ru_maxrss // 1024
    return Exit(os.waitstatus_to_exitcode(status), usage, pid)


def adopt_orphans() -> bool:
    """Makes this process the parent of descendants that lose theirs. False if that cannot be done here."""
    try:
        import ctypes

        return bool(ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0)
    except (ImportError, OSError, AttributeError):
        return False


def end_all(seconds: float = 5) -> None:
    """Kills the children, then their orphans, and so on. A process stuck in the kernel is left after a while."""
    deadline, pause = time.monotonic() + seconds, 0.0005
    while time.monotonic() < deadline:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        send(trees(children(os.getpid())), signal.SIGKILL)
        time.sleep(pause := min(1.5 * pause, 0.01))


def send(pids: Iterable[int], *numbers: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            for number in numbers:
                os.kill(pid, number)


def children(pid: int) -> list[int]:
    if not _KERNEL_LISTS_CHILDREN:
        return _by_parent().get(pid, [])
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [int(child) for thread in threads for child in read(pid, f"task/{thread}/children").split()]


def own_children() -> list[int]:
    """Returns the children of a process that forks only in its main thread, which also gets the orphans."""
    pid = os.getpid()
    if not _KERNEL_LISTS_CHILDREN:
        return children(pid)
    return [int(child) for child in read(pid, f"task/{pid}/children").split()]


def trees(roots: Iterable[int]) -> list[int]:
    """Returns the roots and all their descendants, parents first."""
    found = list(dict.fromkeys(roots))
    seen = set(found)
    table = None if _KERNEL_LISTS_CHILDREN or not found else _by_parent()
    for pid in found:
        new = set(children(pid) if table is None else table.get(pid, ())) - seen
        seen |= new
        found.extend(new)
    return found


def ancestors() -> set[int]:
    found, pid = set(), os.getppid()
    while pid and pid not in found:
        found.add(pid)
        pid = seen.parent if (seen := status(pid)) else 0
    return found


def everyone() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def status(pid: int) -> ProcessStatus | None:
    if len(fields := read(pid, "stat").rpartition(b")")[2].split()) < 31:
        return None
    threads = int(fields[17])
    # A process whose first thread has ended looks like a zombie.
    alive = fields[0] not in b"ZX" or threads > 1
    ticks, ignores_term = sum(map(int, fields[11:15])), bool(int(fields[30]) >> (signal.SIGTERM - 1) & 1)
    return ProcessStatus(int(fields[1]), int(fields[2]), threads, ticks, alive, ignores_term)


def read(pid: int, name: str) -> bytes:
    """Returns a file of the process from /proc; or nothing, if the process is gone or is another user's."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as stream:
            return stream.readall()
    except OSError:
        return b""


def _by_parent() -> dict[int, list[int]]:
    table: dict[int, list[int]] = {}
    for pid in everyone():
        if seen := status(pid):
            table.setdefault(seen.parent, []).append(pid)
    return table
