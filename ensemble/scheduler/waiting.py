"""Keeps the tasks that wait, in one line for each shape and zone. Only the first of a line is ever tried.

A line is awake until a try fails for want of room. Then it sleeps, until one of its nodes has more.
"""

import heapq
from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from ensemble.model.shape import Shape
from ensemble.scheduler.rules import Rules
from ensemble.scheduler.zone import Zone


class Tickets:
    """Keeps the tickets of one line sorted.

    Most come in order, and a heap of a million would cost each of them twenty comparisons.
    """

    __slots__ = ("_early", "_in_order", "first")

    def __init__(self) -> None:
        self.first: Ticket | None = None
        self._in_order: deque[Ticket] = deque()
        self._early: list[Ticket] = []

    def __iter__(self) -> Iterator["Ticket"]:
        return chain([self.first] if self.first else [], self._in_order, self._early)

    def push(self, ticket: "Ticket") -> bool:
        """Returns whether the ticket is the first now."""
        in_order = self._in_order
        if in_order and in_order[-1] < ticket:
            in_order.append(ticket)
        elif self.first is None or ticket < self.first:
            if self.first:
                heapq.heappush(self._early, self.first)
            self.first = ticket
            return True
        elif in_order:
            heapq.heappush(self._early, ticket)
        else:
            in_order.append(ticket)
        return False

    def pop(self) -> "Ticket | None":
        """Drops the first, and returns the next."""
        early, in_order = self._early, self._in_order
        if early and not (in_order and in_order[0] < early[0]):
            self.first = heapq.heappop(early)
        else:
            self.first = in_order.popleft() if in_order else None
        return self.first


class Line:
    """Holds the waiting tasks of one shape and zone."""

    __slots__ = ("awake", "launched", "nodes", "shape", "tickets", "zone")

    def __init__(self, shape: Shape, zone: Zone | None, launched: bool) -> None:
        self.shape, self.zone, self.launched = shape, zone, launched
        self.nodes = zone.nodes if zone else ()
        """The nodes that wake it. Without any, it is polled: `Needs` tests it whenever a task has ended."""
        self.awake = True
        self.tickets = Tickets()


class Ticket(Struct, frozen=True, order=True):
    """A ticket is a task's turn in its line. Tickets sort by priority, then by the way still to go, then by age."""

    minus_priority: int
    minus_way: float
    number: int
    task: int
    repetition: int
    """Tells the tickets of a task apart that has come with the same turn again, as for a retry. Lines have no order."""
    line: Line
    bounds: Zone | None
    """Where the task must run. Its line's zone is less than that if it avoids some nodes."""


def unranked(shape: Shape) -> Shape:
    """Returns the shape without its priority, or tasks that differ only in that would each have a line."""
    return replace(shape, priority=0) if shape.priority else shape


class Waiting:
    """Holds all lines, and keeps their first tickets sorted."""

    def __init__(self, rules: Rules) -> None:
        self.heads: list[Ticket] = []
        """The first of each line, in order. The three lists below are parts of this one."""
        self._awake: list[Ticket] = []
        # Apart, since thousands of them may stay awake while they wait for a launch.
        self._awake_launched: list[Ticket] = []
        self._polled: list[Ticket] = []
        self.come_or_gone: dict[Line, bool] = {}
        """The lines that no node wakes and that have come (True) or gone since the caller last cleared this."""
        self._rules = rules
        self._lines: dict[tuple[Shape, Zone | None], Line] = {}
        self._lines_at: dict[int, set[Line]] = {}
        self._tickets: dict[int, Ticket] = {}
        self.next_turn = 1

    def add(
        self, task: int, shape: Shape, zone: Zone | None, bounds: Zone | None, way: float = 0, turn: int = 0
    ) -> bool:
        """Puts a task in line. Returns whether it is now the first of its line."""
        if task in self._tickets:
            self.remove(task)
        line = self._lines.get((shape, zone)) or self._line(unranked(shape), zone)
        own = self.next_turn
        self.next_turn = own + 1
        return self._join(Ticket(-shape.priority, -way, turn or own, task, turn and own, line, bounds))

    def widen(self, ticket: Ticket) -> None:
        """Lets a task use the nodes that it has avoided. It keeps its turn."""
        self.remove(ticket.task)
        self._join(replace(ticket, line=self._line(ticket.line.shape, ticket.bounds)))

    def rejoin(self, ticket: Ticket) -> None:
        """Puts a task back in line, with the turn that it had."""
        self._join(replace(ticket, line=self._line(ticket.line.shape, ticket.line.zone)))

    def leads(self, line: Line) -> bool:
        return bool(self.heads) and self.heads[0].line is line

    def remove(self, task: int) -> None:
        ticket = self._tickets.pop(task, None)
        # Further back in its line, a ticket stays until it reaches the front, and is dropped there.
        if ticket is None or (line := ticket.line).tickets.first is not ticket:
            return
        following = line.tickets.pop()
        while following and self._tickets.get(following.task) is not following:
            following = line.tickets.pop()
        if following and len(self.heads) == 1:  # One line, as in most large runs: no list needs a search.
            self.heads[0] = following
            if line.awake:
                (self._awake_launched if line.launched else self._awake)[0] = following
            elif self._polled:
                self._polled[0] = following
            return
        self._unlist(ticket)
        if following:
            self._list(following)
            return
        del self._lines[line.shape, line.zone]
        for node in line.nodes:
            self._lines_at[node].remove(line)
        if not (line.nodes or self.come_or_gone.pop(line, False)):
            self.come_or_gone[line] = False

    def tickets(self, line: Line) -> list[Ticket]:
        return sorted(filter(self._is_valid, line.tickets))

    def set_awake(self, line: Line, awake: bool) -> None:
        if line.awake != awake and (first := line.tickets.first):
            self._unlist(first)
            line.awake = awake
            self._list(first)

    def wake_at(self, nodes: Iterable[int]) -> None:
        for node in nodes:
            for line in self._lines_at.get(node, ()):
                self.set_awake(line, True)

    def first_awake(self, can_launch: bool) -> Ticket | None:
        firsts = self._awake[:1]
        if can_launch:
            firsts += self._awake_launched[:1]
        return min(firsts, default=None)

    def polled(self, after: Ticket, before: Ticket | None) -> list[Ticket]:
        """Returns the heads of the sleeping lines that no node wakes, between two tickets."""
        end = bisect_left(self._polled, before) if before else None
        return self._polled[bisect_right(self._polled, after) : end]

    def _line(self, shape: Shape, zone: Zone | None) -> Line:
        if (line := self._lines.get((shape, zone))) is None:
            line = self._lines[shape, zone] = Line(shape, zone, self._rules.launches(shape))
            for node in line.nodes:
                self._lines_at.setdefault(node, set()).add(line)
            if not line.nodes:
                self.come_or_gone[line] = True
        return line

    def _join(self, ticket: Ticket) -> bool:
        self._tickets[ticket.task] = ticket
        line = ticket.line
        first = line.tickets.first
        if leads := line.tickets.push(ticket):
            if first:
                self._unlist(first)
            line.awake = True
            self._list(ticket)
        return leads

    def _lists(self, line: Line) -> tuple[list[Ticket], ...]:
        if line.awake:
            return self.heads, self._awake_launched if line.launched else self._awake
        return (self.heads,) if line.nodes else (self.heads, self._polled)

    def _list(self, head: Ticket) -> None:
        for heads in self._lists(head.line):
            insort(heads, head)

    def _unlist(self, head: Ticket) -> None:
        for heads in self._lists(head.line):
            del heads[bisect_left(heads, head)]

    def _is_valid(self, ticket: Ticket) -> bool:
        return self._tickets.get(ticket.task) is ticket
