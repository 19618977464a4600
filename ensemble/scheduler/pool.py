"""The job's nodes, indexed by what is free on them.

Nodes with the same room share a shelf, and only shelves are searched. So the cost of a placement
depends on the task and on the kind of node, and not on the number of nodes.
"""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from ensemble.model.shape import Shape
from ensemble.scheduler.node import Free, Hardware, Room, bits
from ensemble.scheduler.rules import Rules
from ensemble.scheduler.zone import Members, Zone
from launch_methods.layout import Layout


class Shelf(NamedTuple):
    room: Room
    reserved: bool
    """Whether these nodes are being drained for a task that has waited long enough."""
    saturated: bool
    """Whether these nodes have as many launched tasks as the site allows."""
    one_node_only: bool
    """Whether they have as many launches across nodes as the network allows."""


@lru_cache(maxsize=16384)
def _shelf(free: Free, reserved: bool, saturated: bool, one_node_only: bool) -> Shelf:
    return Shelf(free.room(), reserved, saturated, one_node_only)


# A large job makes the same few changes to each of its nodes.
_minus, _plus = lru_cache(maxsize=16384)(Free.minus), lru_cache(maxsize=16384)(Free.plus)


class Placement(NamedTuple):
    layout: Layout
    held: tuple[tuple[int, Free], ...]
    """By index of the node."""
    launched: bool
    alone: Shape | None = None
    """The shape, if it is of a single rank."""

    @property
    def is_multi_node(self) -> bool:
        return len(self.held) > 1


class NodePool:
    """Nodes are named by their index. Whatever is said about a removed node is ignored."""

    def __init__(self, nodes: Sequence[Hardware], rules: Rules) -> None:
        self._max_launches, self._max_multi_node = rules.max_launches_per_node, rules.max_multi_node
        self._launches = [0] * len(nodes)
        self._multi_node = [0] * len(nodes)
        self._free: dict[int, Free] = {}
        self._reserved: set[int] = set()
        self._shelf_of: dict[int, Shelf] = {}
        # A plain dict finds its first key ever more slowly while keys leave from the front.
        self._shelves: dict[Shelf, OrderedDict[int, None]] = {}
        self._masks: dict[Shelf, int] | None = None
        """The shelves again, as masks. Kept only once a wide zone has asked for them."""
        for node, hardware in enumerate(nodes):
            self._shelve(node, hardware.empty)

    def free(self, node: int) -> Free:
        return self._free[node]

    def room(self, node: int) -> Room:
        return self._shelf_of[node].room

    def shelves(
        self, launched: bool, use_reserved: bool, zone: Zone | None = None
    ) -> dict[Shelf, Collection[int]]:
        """The nodes that are open to a task and have a free CPU."""
        return {
            shelf: nodes
            for shelf, nodes in (self._within(zone) if zone else self._shelves).items()
            if shelf.room.threads
            and (use_reserved or not shelf.reserved)
            and not (launched and shelf.saturated)
        }

    def _within(self, zone: Zone) -> Mapping[Shelf, Collection[int]]:
        if zone.mask:
            if self._masks is None:
                self._masks = {shelf: bits(nodes) for shelf, nodes in self._shelves.items()}
            return {shelf: Members(both) for shelf, mask in self._masks.items() if (both := mask & zone.mask)}
        shelves: dict[Shelf, list[int]] = {}
        for node in zone.nodes:
            if shelf := self._shelf_of.get(node):
                shelves.setdefault(shelf, []).append(node)
        return shelves

    def is_full(self) -> bool:
        return not any(shelf.room.threads for shelf in self._shelves)

    def has(self, node: int, part: Free, placement: Placement) -> bool:
        """Returns whether the node could take its `part` of the placement now."""
        shelf = self._shelf_of[node]
        capped = (placement.launched and shelf.saturated) or (placement.is_multi_node and shelf.one_node_only)
        return not capped and self._free[node].covers(part)

    def admits(self, placement: Placement) -> bool:
        return all(self.has(node, part, placement) for node, part in placement.held)

    def take(self, placement: Placement) -> None:
        multi_node = placement.is_multi_node
        for node, held in placement.held:
            if node in self._free:
                self._launches[node] += placement.launched
                self._multi_node[node] += multi_node
                self._shelve(node, _minus(self._unshelve(node), held))

    def give_back(self, placement: Placement) -> None:
        multi_node = placement.is_multi_node
        for node, held in placement.held:
            if node in self._free:
                self._launches[node] -= placement.launched
                self._multi_node[node] -= multi_node
                self._shelve(node, _plus(self._unshelve(node), held))

    def remove(self, node: int) -> None:
        if node in self._free:
            self._unshelve(node)
            self._reserved.discard(node)

    def reserve(self, nodes: Iterable[int]) -> None:
        """Replaces the reservation."""
        before, self._reserved = self._reserved, set(nodes)
        for node in sorted(before ^ self._reserved):
            self._shelve(node, self._unshelve(node))

    def _shelve(self, node: int, free: Free) -> None:
        saturated = 0 < self._max_launches <= self._launches[node]
        one_node_only = 0 < self._max_multi_node <= self._multi_node[node]
        shelf = _shelf(free, node in self._reserved, saturated, one_node_only)
        self._free[node], self._shelf_of[node] = free, shelf
        if (nodes := self._shelves.get(shelf)) is None:
            nodes = self._shelves[shelf] = OrderedDict()
        nodes[node] = None
        if self._masks is not None:
            self._masks[shelf] = self._masks.get(shelf, 0) | 1 << node

    def _unshelve(self, node: int) -> Free:
        shelf = self._shelf_of.pop(node)
        nodes = self._shelves[shelf]
        del nodes[node]
        if not nodes:
            del self._shelves[shelf]
        if self._masks is not None and (others := self._masks.pop(shelf) ^ 1 << node):
            self._masks[shelf] = others
        return self._free.pop(node)
