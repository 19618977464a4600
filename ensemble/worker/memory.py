"""Tells the kernel's kills for lack of memory from other kills. It counts them, and does not say whom it hit."""

import re
import time

from ensemble.worker import cgroups

_FRESH_SECONDS = 0.2
_REMEMBERED_SECONDS = 30


class MemoryKills:
    """Notes when the kernel's count of kills has risen, and lets one task claim each kill."""

    def __init__(self) -> None:
        # The node's count comes first. It includes the kills in every cgroup, and a launched step has a
        # cgroup of its own, which is gone by the time that anyone asks.
        groups = [
            f"{directory}/{name}"
            for directory in cgroups.directories("memory")
            for name in ("memory.events", "memory.oom_control")
        ]
        self._file = next((file for file in ("/proc/vmstat", *groups) if _count(file) is not None), "")
        self._count, self._looked = _count(self._file) or 0, time.monotonic()
        self._unclaimed: list[float] = []

    def look(self, fresh: float = _FRESH_SECONDS) -> None:
        """Reads the count, unless the last reading is `fresh`.

        It is to be called before a task starts, and now and then, so that kills have a time.
        """
        if (now := time.monotonic()) >= self._looked + fresh:
            count = _count(self._file) or self._count
            recent = [seen for seen in self._unclaimed if seen > now - _REMEMBERED_SECONDS]
            self._unclaimed = recent + [now] * (count - self._count)
            self._count, self._looked = count, now

    def claim(self, since: float) -> bool:
        """Takes a kill that was seen after `since`, for a task that SIGKILL has ended.

        Returns whether there was one.
        """
        self.look(fresh=0)
        if seen := next((seen for seen in self._unclaimed if seen > since), None):
            self._unclaimed.remove(seen)
        return seen is not None


def _count(file: str) -> int | None:
    found = re.search(r"^oom_kill (\d+)", cgroups.text(file), re.MULTILINE)
    return int(found[1]) if found else None
