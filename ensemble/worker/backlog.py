"""Keeps the tasks that this worker has prefetched, to take the places of those that succeed."""

import time
from collections import defaultdict, deque

from ensemble.worker.protocol import PREFETCH_SECONDS, Returned, RunCommand


class Backlog:
    """Holds prefetched commands in one queue a task class, each until it is taken, withdrawn or overdue."""

    def __init__(self) -> None:
        self._queues: dict[int, deque[tuple[float, RunCommand]]] = defaultdict(deque)

    @property
    def pause(self) -> float | None:
        if not self._queues:
            return None
        return min(queue[0][0] for queue in self._queues.values()) - time.monotonic()

    def add(self, order: RunCommand) -> None:
        self._queues[order["task_class"]].append((time.monotonic() + PREFETCH_SECONDS, order))

    def take(self, task_class: int) -> RunCommand | None:
        if (waiting := self._queues.get(task_class)) is None:
            return None
        if len(waiting) == 1:
            del self._queues[task_class]
        return waiting.popleft()[1]

    def overdue(self) -> list[Returned]:
        """Removes the tasks that have waited for too long, and returns the news that gives them back."""
        now, returned = time.monotonic(), []
        for task_class, queue in list(self._queues.items()):
            while queue and queue[0][0] <= now:
                returned.append(Returned(op="returned", id=queue.popleft()[1]["id"]))
            if not queue:
                del self._queues[task_class]
        return returned

    def withdraw(self, tag: int | None) -> list[Returned]:
        """Removes one task, or with None all, and returns the news that gives them back."""
        returned = []
        for task_class, queue in list(self._queues.items()):
            for entry in [entry for entry in queue if tag in (None, entry[1]["id"])]:
                queue.remove(entry)
                returned.append(Returned(op="returned", id=entry[1]["id"]))
            if not queue:
                del self._queues[task_class]
        return returned
