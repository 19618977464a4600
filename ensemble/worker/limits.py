"""Reads the limits on processes and on open files, which bound how many tasks can run at once."""

import contextlib
import errno
import os
import resource

from ensemble.worker import cgroups, process_tree

# A wrapper, its command and two helpers. Wrappers that took the whole limit could none of them go on.
_PROCESSES_A_TASK = 4
_AMPLE = 30_000
_SPARE_FILES = 16


def most_tasks() -> int:
    """Returns how many tasks the limits on processes leave room for."""
    room = [_AMPLE * _PROCESSES_A_TASK]
    for directory in cgroups.directories("pids"):
        limit, used = (cgroups.text(f"{directory}/pids.{name}") for name in ("max", "current"))
        if limit.isdecimal() and used.isdecimal():
            room.append(int(limit) - int(used))
    if 0 < (allowed := resource.getrlimit(resource.RLIMIT_NPROC)[0]) < _AMPLE and os.getuid() != 0:
        room.append(allowed - _users_threads())
    return max(1, min(room) // _PROCESSES_A_TASK)


def check_spare_files() -> None:
    """Raises OSError when the descriptors that are left are needed to read /proc and to write the node's log."""
    os.close(lowest_free := os.dup(0))
    if lowest_free + _SPARE_FILES > resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))


def allow_more_files() -> None:
    """Doubles the limit on open files. It is called only once that has been met, since tasks inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * soft, hard), hard))


def _users_threads() -> int:
    total = 0
    for pid in process_tree.everyone():
        with contextlib.suppress(OSError):
            if os.stat(f"/proc/{pid}").st_uid == os.getuid() and (status := process_tree.status(pid)):
                total += status.threads
    return total
