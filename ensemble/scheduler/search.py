"""Chooses the nodes for one task: as few as will hold it, within what the launcher can express."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ensemble.model.shape import Shape
from ensemble.scheduler.carve import Carving, Flaws, carve
from ensemble.scheduler.node import Batch, Grain, after, size
from ensemble.scheduler.pool import Bucket, NodePool
from ensemble.scheduler.rows import Assignment, assign_in_a_row
from ensemble.scheduler.rules import Rules
from ensemble.scheduler.zone import Zone

_NODES_TRIED = 6
"""How many different rooms a one-node task looks at for a flawless placement, besides the largest."""

Carved = list[tuple[int, Carving]]


class Terms(NamedTuple):
    """Says what a task insists on, since the idle job could give it."""

    grain: Grain
    exact: bool
    """Whether all nodes but the last have exactly `ranks_per_node` ranks."""


class Search:
    """Looks once at the pool for one task's nodes. It takes nothing."""

    def __init__(
        self, pool: NodePool, rules: Rules, shape: Shape, zone: Zone | None, terms: Terms, use_reserved: bool
    ) -> None:
        self.pool, self.rules = pool, rules
        self.grain, self.exact = terms
        is_capped = rules.max_launches_per_node > 0 and rules.launches(shape)
        self.buckets = pool.buckets(shape.groups, is_capped, use_reserved, zone)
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
            self.buckets = {
                bucket: nodes for bucket, nodes in self.buckets.items() if not bucket.one_node_only
            }
        holds = {bucket: size(bucket.room.take(self.ranks, self.grain, self.most)) for bucket in self.buckets}
        if not self._could_fit(holds):
            return None
        if self.rules.consecutive_nodes:
            return self._in_a_row(holds)
        orders = [sorted(self.buckets, key=lambda bucket: (-holds[bucket], -bucket.room.threads))]
        if len(self.ranks) > 1:
            # The roomiest nodes may be the only ones with GPUs for a later group.
            orders.append(sorted(orders[0], key=lambda bucket: bucket.room.gpus))
        assignments = (self._assign(order, each) for each in self._ranks_a_node(holds) for order in orders)
        return next(
            filter(None, (self._finish(assignment) for assignment in assignments if assignment)), None
        )

    def _could_fit(self, holds: dict[Bucket, int]) -> bool:
        """Returns whether the nodes have enough in sum.

        It counts by buckets, so that a wide task that must go on waiting costs no walk over its nodes.
        """
        if len(self.ranks) == 1:
            return sum([holds[bucket] * len(nodes) for bucket, nodes in self.buckets.items()]) >= self.count
        for group in self.ranks:
            places = sum(
                size(bucket.room.take((group,), self.grain, self.most)) * len(nodes)
                for bucket, nodes in self.buckets.items()
            )
            if places < group[2]:
                return False
        threads = sum(bucket.room.threads * len(nodes) for bucket, nodes in self.buckets.items())
        return threads >= sum(rank.cpus * count for _, rank, count in self.ranks)

    def _in_a_row(self, holds: dict[Bucket, int]) -> Carved | None:
        rooms = {node: bucket.room for bucket, nodes in self.buckets.items() for node in nodes}
        counts = [self.most] if self.exact else sorted(set(holds.values()) - {0}, reverse=True)
        if len(self.ranks) > 1 and not self.exact:
            # Later groups may need more or fewer ranks a node than the first.
            counts = list(range(min(self.most, max(room.threads for room in rooms.values())), 0, -1))
        assignments = (assign_in_a_row(rooms, self.ranks, self.grain, each, self.exact) for each in counts)
        assignment = next(filter(None, assignments), None)
        return [(node, self._carve(node, batch)) for node, batch in assignment] if assignment else None

    def _ranks_a_node(self, holds: dict[Bucket, int]) -> list[int]:
        if not self.uniform:
            return [self.most]
        counts = [self.most] if self.exact else sorted(set(holds.values()) - {0}, reverse=True)
        if len(self.ranks) > 1:
            # Later groups may need a count that is no node's capacity for the first.
            return counts if self.exact else list(range(max(counts, default=0), 0, -1))
        return [
            each
            for each in counts
            if sum(len(self.buckets[bucket]) for bucket in holds if holds[bucket] >= each)
            >= self.count // each
        ]

    def _one_node(self, ranks: Batch, used: Collection[int]) -> tuple[int, Carving] | None:
        """Returns the fullest node where the ranks sit well, so that empty nodes stay free for wide tasks."""
        needs_gpus = any(rank.gpus for _, rank, _ in ranks)

        def fullness(bucket: Bucket) -> tuple[int, ...]:
            room = bucket.room
            if needs_gpus:
                return not room.shares, room.gpus, room.threads
            cores = sum((room.hardware.demand(rank, self.grain)[0] or 1) * n for _, rank, n in ranks)
            return room.cores - cores < room.gpus, room.threads, room.gpus

        fitting = [bucket for bucket in self.buckets if bucket.room.holds(ranks, self.grain)]
        spare = (
            next((node for node in self.buckets[bucket] if node not in used), None)
            for bucket in sorted(fitting, key=fullness)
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

    def _assign(self, order: Sequence[Bucket], most: int) -> Assignment | None:
        assignment: Assignment = []
        unused = {bucket: iter(self.buckets[bucket]) for bucket in order}
        waiting = self.ranks
        while waiting:
            if (step := self._next_node(unused, waiting, most)) is None:
                return None
            assignment.append(step)
            waiting = after(waiting, step[1])
        return assignment

    def _next_node(
        self, unused: dict[Bucket, Iterator[int]], waiting: Batch, most: int
    ) -> tuple[int, Batch] | None:
        least = min(most, size(waiting)) if self.uniform else 1
        for bucket, nodes in list(unused.items()):
            batch = bucket.room.take(waiting, self.grain, most)
            if size(batch) >= least:
                if (node := next(nodes, None)) is not None:
                    return node, batch
                del unused[bucket]
        return None

    def _finish(self, assignment: Assignment) -> Carved | None:
        """Finds a better node for the last ranks if it can, and picks the cores and GPUs on all nodes."""
        *full, (_, rest) = assignment
        # The last few ranks need not break into the roomiest node that is left.
        tightest = self._one_node(rest, {node for node, _ in full})
        choices = [[*full, (tightest[0], rest)], assignment] if tightest else [assignment]
        if tightest and full and self.rules.max_multi_node and not self.uniform:
            # A node that collects the last ranks of many tasks reaches its cap with room to spare. So that
            # node is filled, and the room is left on one that only this task has.
            *others, last = (node for node, _ in full)
            shared = self.pool.room(tightest[0]).threads < self.pool.room(last).threads
            if shared and (filled := self._assign_to([*others, tightest[0], last], self.most)):
                choices.insert(0, filled)
        for choice in choices:
            final = self._in_order(choice) if self.rules.ordered_nodes else choice
            if final:
                return [(node, self._carve(node, batch)) for node, batch in final]
        return None

    def _in_order(self, assignment: Assignment) -> Assignment | None:
        """Assigns the ranks again to the same nodes, in the job's order. Returns None if they do not fit so."""
        most = size(assignment[0][1]) if self.uniform else self.most
        return self._assign_to(sorted(node for node, _ in assignment), most)

    def _assign_to(self, nodes: Sequence[int], most: int) -> Assignment | None:
        """Gives each of these nodes in turn up to `most` ranks. Returns None if the ranks do not fit so."""
        ordered: Assignment = []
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
