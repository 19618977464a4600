"""Pins a helper to the CPUs of a task, which then inherits them."""

import contextlib
import os
from collections.abc import Iterable, Sequence


class Affinity:
    """Sets the CPUs of one process, and remembers what came of that."""

    def __init__(self, pid: int) -> None:
        self.wanted: Sequence[int] = ()
        self._pid = pid
        self._granted: set[int] | None = None
        self._problem = ""

    def pin(self, cpus: Sequence[int]) -> str:
        """Moves the process to these CPUs, or without any to the worker's. Says why if it cannot be pinned."""
        # The kernel is asked each time, since a change to the job's cpuset resets the mask.
        if cpus != self.wanted or self._mask() != self._granted:
            self.wanted, self._problem = cpus, self._move(set(cpus))
            self._granted = self._mask()
        return self._problem

    def _mask(self) -> set[int]:
        try:
            return os.sched_getaffinity(self._pid)
        except OSError:
            return set()

    def _move(self, wanted: set[int]) -> str:
        if wanted:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(self._pid, wanted)
            # The kernel grants any part of a mask without complaint.
            if self._mask() == wanted:
                return ""
        open_cpus = os.sched_getaffinity(0)
        with contextlib.suppress(OSError):
            os.sched_setaffinity(self._pid, open_cpus)
        return f"planned CPUs {cpu_list(wanted)}, open CPUs {cpu_list(open_cpus)}" if wanted else ""


def cpu_list(cpus: Iterable[int]) -> str:
    return ",".join(map(str, sorted(set(cpus))))
