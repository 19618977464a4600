"""Sends TERM to the processes of a stopped task, and knows whether any of them still needs its time."""

import signal
import time
from collections.abc import Iterable

from ensemble.worker import process_tree


class Grace:
    """Holds one task's time between TERM and KILL.

    That outlasts the task's first process, which is often a shell that dies of TERM while the program behind it
    saves its state. Processes that ignore TERM are not waited for.
    """

    def __init__(self, is_signaled: bool, seconds: float) -> None:
        """If the task `is_signaled` by the batch system already, a process that ignores TERM may be in its handler."""
        self._is_signaled = is_signaled
        self.deadline = time.monotonic() + seconds
        self._group: int | None = None
        self._warned: set[int] = set()
        self._awaited: list[int] = []
        self._has_warned_orphans = False

    def warn(self, first: int, tree: Iterable[int]) -> None:
        """Sends TERM to the process group that `first` leads, and to those of `tree` that have left it."""
        self._group = first
        process_tree.send([-first, *self._note(tree)], signal.SIGTERM, signal.SIGCONT)

    def is_in_use(self) -> bool:
        """Returns whether a process is left that may be handling TERM."""
        self._awaited = [pid for pid in self._awaited if (seen := process_tree.status(pid)) and seen.alive]
        return bool(self._awaited)

    def lasts(self, orphans: Iterable[int], now: float) -> bool:
        """Returns whether there is time left, and a process that may use it, once the first one has exited.

        It sends TERM to the orphans that `warn` has not reached.
        """
        # An orphan that appears while a handler is at work may be doing some of that work.
        if not (self.is_in_use() and self._has_warned_orphans):
            self._has_warned_orphans = True
            tree = process_tree.trees(pid for pid in orphans if pid not in self._warned)
            process_tree.send(self._note(tree), signal.SIGTERM, signal.SIGCONT)
        return now < self.deadline and bool(self._awaited)

    def _note(self, processes: Iterable[int]) -> list[int]:
        """Notes processes as warned. Returns those that a signal to the group does not reach."""
        apart = []
        for pid in processes:
            if pid not in self._warned and (seen := process_tree.status(pid)):
                self._warned.add(pid)
                # Read before the signal: many a handler begins by ignoring further ones.
                if self._is_signaled or not seen.ignores_term:
                    self._awaited.append(pid)
                if seen.group != self._group:
                    apart.append(pid)
        return apart
