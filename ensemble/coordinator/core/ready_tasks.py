"""Keeps the ready tasks that no job holds in their order, and counts them by class."""

import heapq
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator
from math import ceil, log2
from typing import NamedTuple

from ensemble.journal.task_state import TaskState
from ensemble.model.shape import RankShape, Shape
from ensemble.readiness import timing
from ensemble.scheduler.waiting import unranked

_CLASSES_PER_DOUBLING = 4
_STAGING_ONLY = Shape((RankShape(),))
"""Stands for a task that has only its outputs left to stage. It fits any job."""


class TaskClass(NamedTuple):
    """Says what some tasks ask of a job."""

    pool: str
    """Empty for any pool."""
    shape: Shape
    """Without the priority."""
    seconds: int
    """The time that the job must have left; 0 is none. Where tasks are counted together, it is their longest."""


def class_of(task: TaskState) -> TaskClass:
    if task.due:
        return TaskClass("", _STAGING_ONLY, 0)
    return TaskClass(task.spec.pool, unranked(task.spec.shape), ceil(timing.time_needed(task)))


class Ticket(NamedTuple):
    """A ticket is a task's turn. Tickets sort as in one job: by priority, then by the way still to go, then by age."""

    minus_priority: int
    minus_way: float
    turn: int
    seconds: int
    task: TaskState


class Line:
    """Holds the tickets of one pool and shape, so that the first which needs no more than some time is soon found."""

    def __init__(self, pool: str, shape: Shape) -> None:
        self.pool, self.shape = pool, shape
        self.tickets: dict[TaskState, Ticket] = {}
        self._heaps: dict[int, list[Ticket]] = {}
        """By their seconds. A ticket that has been removed stays until it reaches the top."""
        self._heads: list[Ticket] = []
        """The top of each heap, in order."""
        self._seconds: list[int] = []
        """The keys of `_heaps`, in order."""
        self._counts: Counter[int] = Counter()
        """By `_band`."""

    @property
    def shortest(self) -> int:
        return self._seconds[0]

    def first(self, time_left: float) -> Ticket | None:
        if self._seconds and self._seconds[0] <= time_left:
            for head in self._heads:
                if head.seconds <= time_left:
                    return head
        return None

    def classes(self) -> Iterator[tuple[TaskClass, int]]:
        for band, count in self._counts.items():
            if count:
                longest = self._seconds[bisect_left(self._seconds, band + 1, key=_band) - 1]
                yield TaskClass(self.pool, self.shape, longest), count

    def add(self, ticket: Ticket) -> None:
        self.tickets[ticket.task] = ticket
        self._counts[_band(ticket.seconds)] += 1
        if (heap := self._heaps.get(ticket.seconds)) is None:
            heap = self._heaps[ticket.seconds] = []
            insort(self._seconds, ticket.seconds)
        elif ticket < heap[0]:
            del self._heads[bisect_left(self._heads, heap[0])]
        heapq.heappush(heap, ticket)
        if heap[0] is ticket:
            insort(self._heads, ticket)

    def remove(self, task: TaskState) -> None:
        ticket = self.tickets.pop(task)
        self._counts[_band(ticket.seconds)] -= 1
        if (heap := self._heaps[ticket.seconds])[0] is not ticket:
            return
        del self._heads[bisect_left(self._heads, ticket)]
        while heap and self.tickets.get(heap[0].task) is not heap[0]:
            heapq.heappop(heap)
        if heap:
            insort(self._heads, heap[0])
        else:
            del self._heaps[ticket.seconds], self._seconds[bisect_left(self._seconds, ticket.seconds)]


def _band(seconds: int) -> int:
    """Returns a number that is the same for times within a fifth of each other, and rises with them."""
    return seconds and 1 + ceil(log2(seconds) * _CLASSES_PER_DOUBLING)


class ReadyTasks:
    """Holds all lines. None of them is empty."""

    def __init__(self) -> None:
        self.lines: dict[tuple[str, Shape], Line] = {}
        self._line_of: dict[TaskState, Line] = {}

    def __len__(self) -> int:
        return len(self._line_of)

    def ticket_of(self, task: TaskState) -> Ticket | None:
        line = self._line_of.get(task)
        return line.tickets[task] if line else None

    def classes(self) -> dict[TaskClass, int]:
        return dict(each for line in self.lines.values() for each in line.classes())

    def add(self, task: TaskState, way: float, turn: int) -> bool:
        """Puts a task in line. Returns whether it might suit a job that no ready task has suited so far."""
        self.remove(task)
        pool, shape, seconds = class_of(task)
        line = self.lines.get((pool, shape))
        is_new = line is None or seconds < line.shortest
        if line is None:
            line = self.lines[pool, shape] = Line(pool, shape)
        line.add(Ticket(-task.spec.shape.priority, -way, turn, seconds, task))
        self._line_of[task] = line
        return is_new

    def remove(self, task: TaskState) -> None:
        if line := self._line_of.pop(task, None):
            line.remove(task)
            if not line.tickets:
                del self.lines[line.pool, line.shape]
