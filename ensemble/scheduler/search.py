"""Chooses the nodes for one task: as few as will hold it, within what the launcher can express."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ensemble.model.shape import Shape
from ensemble.scheduler.carve import Carving, Flaws, carve
from ensemble.scheduler.node import Batch, Grain, after, room_holds, size
from ensemble.scheduler.pool import NodePool, Shelf
from ensemble.scheduler.rows import Deal, deal_in_a_row
from ensemble.scheduler.rules import Rules
from ensemble.scheduler.zone import Zone

_NODES_TRIED = 6
"""How many different rooms a one-node task looks at for a flawless placement, besides the largest."""

Carved = list[tuple[int, Carving]]


class Terms(NamedTuple):
    """What a task insists on, since the idle job could give it."""

    grain: Grain
    exact: bool
    """Whether all nodes but the last have exactly `ranks_per_node` ranks."""


class Search:
    """One look at the pool for one task. It takes nothing."""

    def __init__(
        self, pool: NodePool, rules: Rules, shape: Shape, zone: Zone | None, terms: Terms, use_reserved: bool
    ) -> None:
        self.pool, self.rules = pool, rules
        self.grain, self.exact = terms
        self.shelves = pool.shelves(rules.launches(shape), use_reserved, zone)
        self.ranks: Batch = tuple((group, rank, rank.count) for group, rank in enumerate(shape.groups))
        self.count = shape.ranks
        self.single_node = rules.single_node or shape.on_one_node
        self.most = min(shape.ranks_per_node or self.count, self.count)
        self.uniform = rules.uniform_nodes or self.exact

    def run(self) -> Carved | None:
        if self.most == self.count and (found := self._one_node(self.ranks, ())):
            return [found]
        if self.count == 1 or self.single_node:
            return None
        if self.rules.max_multi_node:
            self.shelves = {shelf: nodes for shelf, nodes in self.shelves.items() if not shelf.one_node_only}
        if not self._could_fit():
            return None
        holds = {shelf: size(shelf.room.take(self.ranks, self.grain, self.most)) for shelf in self.shelves}
        if self.rules.consecutive_nodes:
            return self._in_a_row(holds)
        orders = [sorted(self.shelves, key=lambda shelf: (-holds[shelf], -shelf.room.threads))]
        if len(self.ranks) > 1:
            # The roomiest nodes may be the only ones with GPUs for a later group.
            orders.append(sorted(orders[0], key=lambda shelf: shelf.room.gpus))
        deals = (self._deal(order, each) for each in self._ranks_a_node(holds) for order in orders)
        return next(filter(None, (self._settle(deal) for deal in deals if deal)), None)

    def _could_fit(self) -> bool:
        """Counts by shelves, so that a wide task that must go on waiting costs no walk over its nodes."""
        for group in self.ranks:
            places = sum(
                size(shelf.room.take((group,), self.grain, self.most)) * len(nodes)
                for shelf, nodes in self.shelves.items()
            )
            if places < group[2]:
                return False
        threads = sum(shelf.room.threads * len(nodes) for shelf, nodes in self.shelves.items())
        return threads >= sum((rank.cores or rank.threads) * count for _, rank, count in self.ranks)

    def _in_a_row(self, holds: dict[Shelf, int]) -> Carved | None:
        rooms = {node: shelf.room for shelf, nodes in self.shelves.items() for node in nodes}
        counts = [self.most] if self.exact else sorted(set(holds.values()) - {0}, reverse=True)
        if len(self.ranks) > 1 and not self.exact:
            # Later groups may need more or fewer ranks a node than the first.
            counts = list(range(min(self.most, max(room.threads for room in rooms.values())), 0, -1))
        deals = (deal_in_a_row(rooms, self.ranks, self.grain, each, self.exact) for each in counts)
        deal = next(filter(None, deals), None)
        return [(node, self._carve(node, batch)) for node, batch in deal] if deal else None

    def _ranks_a_node(self, holds: dict[Shelf, int]) -> list[int]:
        if not self.uniform:
            return [self.most]
        counts = [self.most] if self.exact else sorted(set(holds.values()) - {0}, reverse=True)
        if len(self.ranks) > 1:
            # Later groups may need a count that is no node's capacity for the first.
            return counts if self.exact else list(range(max(counts, default=0), 0, -1))
        return [
            each
            for each in counts
            if sum(len(self.shelves[shelf]) for shelf in holds if holds[shelf] >= each) >= self.count // each
        ]

    def _one_node(self, ranks: Batch, used: Collection[int]) -> tuple[int, Carving] | None:
        """The fullest node where the ranks sit well, so that empty nodes stay free for wide tasks."""
        needs_gpus = any(rank.gpus for _, rank, _ in ranks)

        def fullness(shelf: Shelf) -> tuple[int, ...]:
            room = shelf.room
            if needs_gpus:
                return not room.shares, room.gpus, room.threads
            cores = sum((room.hardware.demand(rank, self.grain)[0] or 1) * n for _, rank, n in ranks)
            return room.cores - cores < room.gpus, room.threads, room.gpus

        fitting = (shelf for shelf in self.shelves if room_holds(shelf.room, ranks, self.grain))
        spare = (
            next((node for node in self.shelves[shelf] if node not in used), None)
            for shelf in sorted(fitting, key=fullness)
        )
        nodes = [node for node in spare if node is not None]
        if len(nodes) > _NODES_TRIED:
            nodes[_NODES_TRIED:] = [max(nodes, key=lambda node: self.pool.free(node).cpus.bit_count())]
        best: tuple[int, Carving] | None = None
        for node in nodes:
            carving = self._carve(node, ranks)
            if best is None or carving.flaws < best[1].flaws:
                best = node, carving
                if carving.flaws == Flaws():
                    break
        return best

    def _deal(self, order: Sequence[Shelf], most: int) -> Deal | None:
        deal: Deal = []
        unused = {shelf: iter(self.shelves[shelf]) for shelf in order}
        waiting = self.ranks
        while waiting:
            if (step := self._next_node(unused, waiting, most)) is None:
                return None
            deal.append(step)
            waiting = after(waiting, step[1])
        return deal

    def _next_node(
        self, unused: dict[Shelf, Iterator[int]], waiting: Batch, most: int
    ) -> tuple[int, Batch] | None:
        least = min(most, size(waiting)) if self.uniform else 1
        for shelf, nodes in list(unused.items()):
            batch = shelf.room.take(waiting, self.grain, most)
            if size(batch) >= least:
                if (node := next(nodes, None)) is not None:
                    return node, batch
                del unused[shelf]
        return None

    def _settle(self, deal: Deal) -> Carved | None:
        *full, (_, rest) = deal
        # The last few ranks need not break into the roomiest node that is left.
        snug = self._one_node(rest, {node for node, _ in full})
        choices = [[*full, (snug[0], rest)], deal] if snug else [deal]
        if snug and full and self.rules.max_multi_node and not self.uniform:
            # A node that collects the last ranks of many tasks reaches its cap with room to spare. So that
            # node is filled, and the room is left on one that only this task has.
            *others, last = (node for node, _ in full)
            shared = self.pool.room(snug[0]).threads < self.pool.room(last).threads
            if shared and (filled := self._deal_over([*others, snug[0], last], self.most)):
                choices.insert(0, filled)
        for choice in choices:
            if final := self._in_order(choice) if self.rules.ordered_nodes else choice:
                return [(node, self._carve(node, batch)) for node, batch in final]
        return None

    def _in_order(self, deal: Deal) -> Deal | None:
        """Deals the ranks again over the same nodes, in the job's order. None if they do not fit so."""
        most = size(deal[0][1]) if self.uniform else self.most
        return self._deal_over(sorted(node for node, _ in deal), most)

    def _deal_over(self, nodes: Sequence[int], most: int) -> Deal | None:
        """Gives each of these nodes in turn up to `most` ranks. None if the ranks do not fit so."""
        ordered: Deal = []
        waiting = self.ranks
        for node in nodes:
            if batch := self.pool.room(node).take(waiting, self.grain, most):
                waiting = after(waiting, batch)
                if self.uniform and waiting and size(batch) < most:
                    return None
                ordered.append((node, batch))
        return None if waiting else ordered

    def _carve(self, node: int, batch: Batch) -> Carving:
        carving = carve(self.pool.free(node), batch, self.grain, self.rules.share_cores)
        assert carving is not None, "counting and carving place ranks in the same order"
        return carving
