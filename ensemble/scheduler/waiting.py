"""The tasks that wait, in one line for each shape and zone. Only the first of a line is ever tried.

A line is awake until a try fails for want of room. Then it rests, until one of its nodes has more.
"""

import heapq
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from ensemble.scheduler.shape import Rules, Shape
from ensemble.scheduler.supply import Need
from ensemble.scheduler.zone import Zone


class Line:
    __slots__ = ("awake", "launched", "need", "nodes", "shape", "tickets", "zone")

    def __init__(self, shape: Shape, zone: Zone | None, launched: bool) -> None:
        self.shape, self.zone, self.launched = shape, zone, launched
        self.need = Need(shape)
        self.nodes = zone.nodes if zone else ()
        """The nodes that wake it. Without any, it roams: it is looked at whenever a task has ended."""
        self.awake = True
        self.tickets: list[Ticket] = []


class Ticket(NamedTuple):
    """Tickets sort by priority, then by age."""

    minus_priority: int
    number: int
    task: int
    line: Line
    bounds: Zone | None
    """Where the task must run. Its line's zone is less than that if it avoids some nodes."""


def unranked(shape: Shape) -> Shape:
    """Without the priority, or tasks that differ only in that would each have a line."""
    return replace(shape, priority=0) if shape.priority else shape


class Waiting:
    def __init__(self, rules: Rules) -> None:
        self.heads: list[Ticket] = []
        """The first of each line, in order. The three lists below are parts of this one."""
        self._awake: list[Ticket] = []
        # Apart, since thousands of them may stay awake while they wait for a launch.
        self._awake_launched: list[Ticket] = []
        self._roaming: list[Ticket] = []
        self._rules = rules
        self._lines: dict[tuple[Shape, Zone | None], Line] = {}
        self._lines_at: dict[int, set[Line]] = {}
        self._tickets: dict[int, Ticket] = {}
        self._issued = 0

    def add(self, task: int, shape: Shape, zone: Zone | None, bounds: Zone | None) -> bool:
        """True if the task is now the first of its line."""
        self.remove(task)
        self._issued += 1
        return self._join(
            Ticket(-shape.priority, self._issued, task, self._line(unranked(shape), zone), bounds)
        )

    def widen(self, ticket: Ticket) -> None:
        """Lets a task use the nodes that it has avoided. It keeps its turn."""
        self.remove(ticket.task)
        self._join(ticket._replace(line=self._line(ticket.line.shape, ticket.bounds)))

    def remove(self, task: int) -> None:
        ticket = self._tickets.pop(task, None)
        # Further back in its line, a ticket stays until it reaches the front, and is dropped there.
        if ticket is None or (line := ticket.line).tickets[0] is not ticket:
            return
        self._unlist(line)
        while line.tickets and not self._is_valid(line.tickets[0]):
            heapq.heappop(line.tickets)
        if line.tickets:
            self._list(line)
            return
        del self._lines[line.shape, line.zone]
        for node in line.nodes:
            self._lines_at[node].remove(line)

    def tickets(self, line: Line) -> list[Ticket]:
        return sorted(filter(self._is_valid, line.tickets))

    def set_awake(self, line: Line, awake: bool) -> None:
        if line.awake != awake:
            self._unlist(line)
            line.awake = awake
            self._list(line)

    def wake_at(self, nodes: Iterable[int]) -> None:
        for node in nodes:
            for line in self._lines_at.get(node, ()):
                self.set_awake(line, True)

    def first_awake(self, can_launch: bool) -> Ticket | None:
        return min(self._awake[:1] + self._awake_launched[:can_launch], default=None)

    def roaming(self, after: Ticket, before: Ticket | None) -> list[Ticket]:
        """The heads of the resting lines that no node wakes, between two tickets."""
        end = bisect_left(self._roaming, before) if before else None
        return self._roaming[bisect_right(self._roaming, after) : end]

    def _line(self, shape: Shape, zone: Zone | None) -> Line:
        if (line := self._lines.get((shape, zone))) is None:
            line = self._lines[shape, zone] = Line(shape, zone, self._rules.launches(shape))
            for node in line.nodes:
                self._lines_at.setdefault(node, set()).add(line)
        return line

    def _join(self, ticket: Ticket) -> bool:
        self._tickets[ticket.task] = ticket
        line = ticket.line
        leads = not line.tickets or ticket < line.tickets[0]
        if leads and line.tickets:
            self._unlist(line)
        heapq.heappush(line.tickets, ticket)
        if leads:
            line.awake = True
            self._list(line)
        return leads

    def _lists(self, line: Line) -> tuple[list[Ticket], ...]:
        if line.awake:
            return self.heads, self._awake_launched if line.launched else self._awake
        return (self.heads,) if line.nodes else (self.heads, self._roaming)

    def _list(self, line: Line) -> None:
        for heads in self._lists(line):
            insort(heads, line.tickets[0])

    def _unlist(self, line: Line) -> None:
        for heads in self._lists(line):
            del heads[bisect_left(heads, line.tickets[0])]

    def _is_valid(self, ticket: Ticket) -> bool:
        return self._tickets.get(ticket.task) is ticket
