"""The tasks that the pilot has lent to this worker, to take the places of those that succeed."""

import time
from collections import defaultdict, deque

from ensemble.worker.protocol import LOAN_SECONDS, Returned, RunCommand


class Backlog:
    def __init__(self) -> None:
        self._lanes: dict[int, deque[tuple[float, RunCommand]]] = defaultdict(deque)

    @property
    def pause(self) -> float | None:
        if not self._lanes:
            return None
        return min(lane[0][0] for lane in self._lanes.values()) - time.monotonic()

    def add(self, order: RunCommand) -> None:
        self._lanes[order["lane"]].append((time.monotonic() + LOAN_SECONDS, order))

    def take(self, lane: int) -> RunCommand | None:
        if (waiting := self._lanes.get(lane)) is None:
            return None
        if len(waiting) == 1:
            del self._lanes[lane]
        return waiting.popleft()[1]

    def overdue(self) -> list[Returned]:
        now, returned = time.monotonic(), []
        for number, lane in list(self._lanes.items()):
            while lane and lane[0][0] <= now:
                returned.append(Returned(op="returned", id=lane.popleft()[1]["id"]))
            if not lane:
                del self._lanes[number]
        return returned

    def withdraw(self, mark: int | None) -> list[Returned]:
        """One task, or all."""
        returned = []
        for number, lane in list(self._lanes.items()):
            for entry in [entry for entry in lane if mark in (None, entry[1]["id"])]:
                lane.remove(entry)
                returned.append(Returned(op="returned", id=entry[1]["id"]))
            if not lane:
                del self._lanes[number]
        return returned
