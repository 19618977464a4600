"""The tasks that wait, in one line for each shape. Only the first of a line ever needs to be tried."""

import heapq
from bisect import bisect_left, insort
from typing import NamedTuple

from msgspec.structs import replace

from ensemble.scheduler.shape import Shape


class Ticket(NamedTuple):
    """Tickets sort by priority, then by age."""

    minus_priority: int
    number: int
    task: int
    shape: Shape
    """Without the priority, or tasks that differ only in that would each have a line."""


def unranked(shape: Shape) -> Shape:
    return replace(shape, priority=0) if shape.priority else shape


class Waiting:
    def __init__(self) -> None:
        self.heads: list[Ticket] = []
        """The first of each line, in order."""
        self._lines: dict[Shape, list[Ticket]] = {}
        self._tickets: dict[int, Ticket] = {}
        self._issued = 0

    def add(self, task: int, shape: Shape) -> Ticket | None:
        """Returns the ticket if it is now the first of its line."""
        self.remove(task)
        ticket = self._tickets[task] = Ticket(-shape.priority, self._issued, task, unranked(shape))
        self._issued += 1
        line = self._lines.setdefault(ticket.shape, [])
        if line and ticket < line[0]:
            del self.heads[bisect_left(self.heads, line[0])]
        heapq.heappush(line, ticket)
        if line[0] is not ticket:
            return None
        insort(self.heads, ticket)
        return ticket

    def remove(self, task: int) -> None:
        ticket = self._tickets.pop(task, None)
        # Further back in its line, a ticket stays until it reaches the front, and is dropped there.
        if ticket is None or (line := self._lines[ticket.shape])[0] is not ticket:
            return
        del self.heads[bisect_left(self.heads, ticket)]
        while line and not self._is_valid(line[0]):
            heapq.heappop(line)
        if line:
            insort(self.heads, line[0])
        else:
            del self._lines[ticket.shape]

    def tasks(self, shape: Shape) -> list[int]:
        return [ticket.task for ticket in sorted(self._lines[shape]) if self._is_valid(ticket)]

    def _is_valid(self, ticket: Ticket) -> bool:
        return self._tickets.get(ticket.task) is ticket
