"""Keeps the copies of an entry to its `max_running`."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator

from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState
from ensemble.model.states import RUNNING, WAITING
from ensemble.model.task import RunningLimit

_Held = tuple[int, float, int, TaskState]
"""A task after what it is sorted by, which is the same as in the scheduler's line."""


class RunningLimits:
    """Holds tasks back from the scheduler while their entry has its most copies. It is built from the state alone.

    A task counts from when the scheduler gets it, so a worker that starts a prefetched one cannot pass the limit.
    Such a task waits for nothing but a place, so those that are held cannot wait for ever.
    """

    def __init__(self, state: SessionState) -> None:
        self._counted: dict[TaskState, RunningLimit] = {}
        self._counts: Counter[RunningLimit] = Counter()
        self._held: defaultdict[RunningLimit, list[_Held]] = defaultdict(list)
        self._held_tasks: set[TaskState] = set()
        self._may_have_room: dict[RunningLimit, None] = {}
        for task in state.in_memory() if state.counts[RUNNING] else ():
            if task.state == RUNNING:
                self.count(task)

    def hold(self, task: TaskState, way: float, turn: int) -> None:
        """Keeps a task until `due` gives it back, with the turn that the scheduler has issued for it."""
        assert task.spec.limit is not None, "only such tasks are held"
        if task in self._held_tasks:  # After an edit, it can come twice.
            return
        self._held_tasks.add(task)
        heapq.heappush(self._held[task.spec.limit], (-task.spec.shape.priority, -way, turn, task))
        self._may_have_room[task.spec.limit] = None

    def due(self) -> Iterator[tuple[TaskState, int]]:
        """Gives back held tasks with their turns, for as long as the caller's calls of `count` leave room."""
        while self._may_have_room:
            limit, _ = self._may_have_room.popitem()
            held = self._held[limit]
            while held and self._counts[limit] < limit.most:
                *_, turn, task = heapq.heappop(held)
                self._held_tasks.remove(task)
                if task.state == WAITING:
                    yield task, turn

    def count(self, task: TaskState) -> None:
        if limit := task.spec.limit:
            self._counted[task] = limit
            self._counts[limit] += 1

    def stop_counting(self, task: TaskState) -> None:
        if limit := self._counted.pop(task, None):
            self._counts[limit] -= 1
            self._may_have_room[limit] = None
