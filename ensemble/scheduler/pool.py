"""The job's nodes, indexed by what is free on them, and the choice of nodes for a task.

Nodes with the same room share a shelf, and only shelves are searched. So the cost of a placement
depends on the task and on the kind of node, and not on the number of nodes.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from ensemble.scheduler.carve import Carving, Flaws, carve
from ensemble.scheduler.node import Batch, Free, Grain, Hardware, Room, after, size
from ensemble.scheduler.shape import Rules, Shape
from launch_methods.layout import Layout
from resource_configs.topology import Topology

_NODES_TRIED = 6
"""How many different rooms a one-node task looks at for a flawless placement, besides the largest."""

_room = lru_cache(maxsize=16384)(Free.room)
_take = lru_cache(maxsize=16384)(Room.take)


class Shelf(NamedTuple):
    room: Room
    reserved: bool
    """Whether these nodes are being drained for a task that has waited long enough."""


class Placement(NamedTuple):
    layout: Layout
    held: tuple[tuple[int, Free], ...]
    """By index of the node."""


class NodePool:
    def __init__(self, nodes: Mapping[str, Topology], rules: Rules) -> None:
        self.rules = rules
        self.names = list(nodes)
        self._free: dict[int, Free] = {}
        self._reserved: set[int] = set()
        # A plain dict finds its first key ever more slowly while keys leave from the front.
        self._shelves: dict[Shelf, OrderedDict[int, None]] = {}
        by_value: dict[Topology, Hardware] = {}
        by_identity: dict[int, Hardware] = {}
        for node, topology in enumerate(nodes.values()):
            if id(topology) not in by_identity:
                by_identity[id(topology)] = by_value.get(topology) or Hardware(topology)
                by_value[topology] = by_identity[id(topology)]
            self._shelve(node, by_identity[id(topology)].empty)

    def free(self) -> Mapping[int, Free]:
        return self._free

    def find(self, shape: Shape, grain: Grain, use_reserved: bool = False) -> Placement | None:
        """Where the task could start now, on as few nodes as will hold it. Takes nothing."""
        shelves = [
            shelf for shelf in self._shelves if shelf.room.threads and (use_reserved or not shelf.reserved)
        ]
        ranks = tuple((group, rank, rank.count) for group, rank in enumerate(shape.groups))
        most = shape.ranks_per_node or shape.ranks
        carved = None
        if most >= shape.ranks and (found := self._one_node(shelves, ranks, grain, set())):
            carved = [found]
        elif shape.ranks > 1 and not self.rules.single_node:
            carved = self._many_nodes(shelves, ranks, grain, most)
        if not carved:
            return None
        layout = Layout.from_nodes((self.names[node], carving.slots) for node, carving in carved)
        return Placement(layout, tuple((node, carving.held) for node, carving in carved))

    def take(self, placement: Placement) -> None:
        for node, held in placement.held:
            self._shelve(node, self._unshelve(node).minus(held))

    def give_back(self, placement: Placement) -> None:
        for node, held in placement.held:
            if node in self._free:
                self._shelve(node, self._unshelve(node).plus(held))

    def remove(self, name: str) -> None:
        if (node := self.names.index(name)) in self._free:
            self._unshelve(node)
            self._reserved.discard(node)

    def reserve(self, nodes: Iterable[int]) -> None:
        """Replaces the reservation."""
        for node in self._reserved ^ (wanted := set(nodes)):
            free = self._unshelve(node)
            (self._reserved.add if node in wanted else self._reserved.remove)(node)
            self._shelve(node, free)

    def nearest_to_free(self, counts: Mapping[Hardware, int], gpus_first: bool) -> list[int]:
        """So many nodes of each kind of hardware, those with the most room."""
        wanted, nodes = dict(counts), []
        for shelf in sorted(
            self._shelves, key=lambda shelf: (-shelf.room.gpus * gpus_first, -shelf.room.threads)
        ):
            found = list(islice(self._shelves[shelf], wanted.get(shelf.room.hardware, 0)))
            wanted[shelf.room.hardware] = wanted.get(shelf.room.hardware, 0) - len(found)
            nodes += found
        return nodes

    def _shelve(self, node: int, free: Free) -> None:
        self._free[node] = free
        shelf = Shelf(_room(free), node in self._reserved)
        if shelf not in self._shelves:
            self._shelves[shelf] = OrderedDict()
        self._shelves[shelf][node] = None

    def _unshelve(self, node: int) -> Free:
        free = self._free.pop(node)
        shelf = Shelf(_room(free), node in self._reserved)
        del self._shelves[shelf][node]
        if not self._shelves[shelf]:
            del self._shelves[shelf]
        return free

    def _carve(self, node: int, batch: Batch, grain: Grain) -> Carving | None:
        return carve(self._free[node], batch, grain, self.rules.share_cores)

    def _one_node(
        self, shelves: Sequence[Shelf], ranks: Batch, grain: Grain, used: set[int]
    ) -> tuple[int, Carving] | None:
        """The fullest node where the ranks sit well, so that empty nodes stay free for wide tasks."""
        count = size(ranks)
        needs_gpus = any(rank.gpus for _, rank, _ in ranks)

        def fullness(shelf: Shelf) -> tuple[int, ...]:
            room = shelf.room
            if needs_gpus:
                return not room.shares, room.gpus, room.threads
            cores = sum((room.hardware.demand(rank, grain)[0] or 1) * n for _, rank, n in ranks)
            return room.cores - cores < room.gpus, room.threads, room.gpus

        fitting = sorted(
            (shelf for shelf in shelves if _take(shelf.room, ranks, grain, count) == ranks), key=fullness
        )
        spare = (next((node for node in self._shelves[shelf] if node not in used), None) for shelf in fitting)
        nodes = [node for node in spare if node is not None]
        if len(nodes) > _NODES_TRIED:
            nodes[_NODES_TRIED:] = [max(nodes, key=lambda node: self._free[node].cpus.bit_count())]
        best: tuple[int, Carving] | None = None
        for node in nodes:
            carving = self._carve(node, ranks, grain)
            if carving and (best is None or carving.flaws < best[1].flaws):
                best = node, carving
                if carving.flaws == Flaws():
                    break
        return best

    def _many_nodes(
        self, shelves: Sequence[Shelf], ranks: Batch, grain: Grain, most: int
    ) -> list[tuple[int, Carving]] | None:
        holds = {shelf: size(_take(shelf.room, ranks, grain, most)) for shelf in shelves}
        roomiest = sorted(shelves, key=lambda shelf: (-holds[shelf], -shelf.room.threads))
        if len(ranks) == 1 and sum(holds[shelf] * len(self._shelves[shelf]) for shelf in shelves) < size(
            ranks
        ):
            return None
        if not self.rules.uniform_nodes:
            return self._fill(roomiest, ranks, grain, most)
        # The ranks of mixed groups may need a count that is no node's capacity for the first of them.
        counts = set(holds.values()) if len(ranks) == 1 else range(max(holds.values(), default=0) + 1)
        for each in sorted(set(counts) - {0}, reverse=True):
            if carved := self._fill(roomiest, ranks, grain, each):
                return carved
        return None

    def _fill(
        self, shelves: Sequence[Shelf], ranks: Batch, grain: Grain, most: int
    ) -> list[tuple[int, Carving]] | None:
        chosen: list[tuple[int, Batch]] = []
        unused = {shelf: iter(self._shelves[shelf]) for shelf in shelves}
        waiting = ranks
        while waiting:
            if (step := self._next_node(unused, waiting, grain, most)) is None:
                return None
            chosen.append(step)
            waiting = after(waiting, step[1])
        # The last few ranks need not break into the roomiest node that is left.
        if last := self._one_node(shelves, chosen[-1][1], grain, {node for node, _ in chosen[:-1]}):
            chosen[-1] = last[0], chosen[-1][1]
        if self.rules.ordered_nodes:
            chosen = self._in_order(sorted(node for node, _ in chosen), ranks, grain, most)
        carved = [(node, carving) for node, batch in chosen if (carving := self._carve(node, batch, grain))]
        return carved if len(carved) == len(chosen) else None

    def _next_node(
        self, unused: dict[Shelf, Iterator[int]], waiting: Batch, grain: Grain, most: int
    ) -> tuple[int, Batch] | None:
        least = min(most, size(waiting)) if self.rules.uniform_nodes else 1
        for shelf, nodes in list(unused.items()):
            batch = shelf.room.take(waiting, grain, most)
            if size(batch) >= least:
                if (node := next(nodes, None)) is not None:
                    return node, batch
                del unused[shelf]
        return None

    def _in_order(
        self, nodes: Sequence[int], waiting: Batch, grain: Grain, most: int
    ) -> list[tuple[int, Batch]]:
        """Deals the ranks again over the same nodes. Empty if mixed groups no longer fit that way."""
        chosen = []
        for node in nodes:
            if batch := _room(self._free[node]).take(waiting, grain, most):
                chosen.append((node, batch))
                waiting = after(waiting, batch)
        return [] if waiting else chosen
