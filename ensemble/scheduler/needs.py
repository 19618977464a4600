"""Indexes the waiting lines by the kind of rank that they need, so that no search is made for one without room.

The test is by counts alone. It never rules out a task that fits, and only a search says that one does.
"""

from collections.abc import Callable, Iterator
from math import inf
from operator import ge

from ensemble.scheduler.node import Grain
from ensemble.scheduler.pool import NodePool
from ensemble.scheduler.supply import Supply
from ensemble.scheduler.waiting import Line, Ticket


class Needs:
    """Says which of its lines the nodes that are not reserved may have room for."""

    def __init__(self, pool: NodePool, grain_of: Callable[[Line], Grain]) -> None:
        self._supply, self._grain_of = Supply(pool), grain_of
        self._groups: dict[Line, list[tuple[int, int]]] = {}
        """For each group of a line's shape, the largest first, the number of its ranks and that of their kind."""
        self._lines: list[dict[Line, int]] = []
        """By kind, the lines whose largest group is of it, with the number of ranks in that."""
        self._fewest: list[float] = []
        """By kind, the least of those numbers."""
        self._group_count = 0

    @property
    def is_stale(self) -> bool:
        """Returns whether most of the kinds that it counts no longer wait."""
        return len(self._supply) > 64 + 2 * self._group_count

    def add(self, line: Line) -> None:
        grain = self._grain_of(line)
        groups = sorted(
            ((rank.count, self._supply.number(rank, grain)) for rank in line.shape.groups), reverse=True
        )
        self._groups[line] = groups
        self._group_count += len(groups)
        while len(self._lines) < len(self._supply):
            self._lines.append({})
            self._fewest.append(inf)
        ranks, kind = groups[0]
        self._lines[kind][line] = ranks
        self._fewest[kind] = min(self._fewest[kind], ranks)

    def remove(self, line: Line) -> None:
        groups = self._groups.pop(line)
        self._group_count -= len(groups)
        _, kind = groups[0]
        del self._lines[kind][line]
        self._fewest[kind] = min(self._lines[kind].values(), default=inf)

    def may_fit(self, line: Line) -> bool:
        """Returns whether each of the line's groups would fit, if it were the only one."""
        places = self._supply.places()
        return all(ranks <= places[kind] for ranks, kind in self._groups[line])

    def any_may_fit(self) -> bool:
        """Returns whether any line's largest group would fit. Mostly none does, and then none need be looked at."""
        return any(map(ge, self._supply.places(), self._fewest))

    def that_may_fit(self, heads: list[Ticket]) -> Iterator[Ticket]:
        """Yields those of these heads whose largest group would fit."""
        places, groups = self._supply.places(), self._groups
        for head in heads:
            ranks, kind = groups[head.line][0]
            if ranks <= places[kind]:
                yield head
