"""How many tasks the limit on processes allows at once."""

import contextlib
import os
import resource

from ensemble.worker import cgroups, family

# A wrapper, its command and two helpers. Wrappers that took the whole limit could none of them go on.
_PROCESSES_A_TASK = 4
_AMPLE = 30_000


def most_tasks() -> int:
    room = [_AMPLE * _PROCESSES_A_TASK]
    for directory in cgroups.directories("pids"):
        limit, used = (cgroups.text(f"{directory}/pids.{name}") for name in ("max", "current"))
        if limit.isdecimal() and used.isdecimal():
            room.append(int(limit) - int(used))
    if 0 < (allowed := resource.getrlimit(resource.RLIMIT_NPROC)[0]) < _AMPLE and os.getuid() != 0:
        room.append(allowed - _users_threads())
    return max(1, min(room) // _PROCESSES_A_TASK)


def _users_threads() -> int:
    total = 0
    for pid in family.everyone():
        with contextlib.suppress(OSError):
            if os.stat(f"/proc/{pid}").st_uid == os.getuid() and (status := family.status(pid)):
                total += status.threads
    return total
