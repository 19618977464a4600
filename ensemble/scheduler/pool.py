"""Indexes the job's nodes by what is free on them.

Nodes with the same room share a bucket, and only buckets are searched; where there are many, only those that may hold
a rank of the task. So the cost of a placement depends on the task and on the kind of node, and not on the number
of nodes.
"""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from ensemble.model.shape import WHOLE_GPU, RankShape, Shape
from ensemble.scheduler.node import Free, Grain, Hardware, Room, bits
from ensemble.scheduler.room_index import Least, RoomIndex
from ensemble.scheduler.rules import Rules
from ensemble.scheduler.zone import Members, Zone
from launch_methods.layout import Layout

_FEW_BUCKETS = 16


class Bucket(NamedTuple):
    """A bucket is the key of the nodes that have the same to offer."""

    room: Room
    reserved: bool
    """Whether these nodes are being drained for a task that has waited long enough."""
    saturated: bool
    """Whether these nodes have as many launched tasks as the site allows."""
    one_node_only: bool
    """Whether they have as many launches across nodes as the network allows."""


@lru_cache(maxsize=16384)
def _bucket(free: Free, reserved: bool, saturated: bool, one_node_only: bool) -> Bucket:
    return Bucket(free.room(), reserved, saturated, one_node_only)


@lru_cache(maxsize=16384)
def _least(ranks: tuple[RankShape, ...]) -> Least:
    """Returns what a node has to have free to hold any of these ranks."""
    return (
        min(rank.cores for rank in ranks),
        min(rank.cpus for rank in ranks),
        min(rank.gpus // WHOLE_GPU for rank in ranks),
        min(rank.memory_mb for rank in ranks),
        min(rank.scratch_mb for rank in ranks),
    )


# A large job makes the same few changes to each of its nodes.
_minus, _plus = lru_cache(maxsize=16384)(Free.minus), lru_cache(maxsize=16384)(Free.plus)


class Placement(Struct, frozen=True, gc=False):
    """Says where a task runs, and what it holds of each node."""

    layout: Layout
    held: tuple[tuple[int, Free], ...]
    """By index of the node."""
    launched: bool
    suits: Shape | None = None
    """The shape, if its next task may take the place as it is: if that is on no more nodes than on the idle job."""

    @property
    def is_multi_node(self) -> bool:
        return len(self.held) > 1


class NodePart(NamedTuple):
    """Says what a task holds of one node, and which of the node's caps it counts against."""

    held: Free
    launched: bool
    is_multi_node: bool


class NodePool:
    """Tracks what is free on each node, as placements are taken and given back.

    Nodes are named by their index. Whatever is said about a removed node is ignored.
    """

    def __init__(self, nodes: Sequence[Hardware], rules: Rules) -> None:
        self._max_launches, self._max_multi_node = rules.max_launches_per_node, rules.max_multi_node
        self._launches = [0] * len(nodes)
        self._multi_node = [0] * len(nodes)
        self._free: dict[int, Free] = {}
        self._reserved: set[int] = set()
        self._bucket_of: dict[int, Bucket] = {}
        # A plain dict finds its first key ever more slowly while keys leave from the front.
        self._buckets: dict[Bucket, OrderedDict[int, None]] = {}
        self._masks: dict[Bucket, int] | None = None
        """The buckets again, as masks. Kept only once a wide zone has asked for them."""
        self._index: RoomIndex[Bucket] | None = None
        """The buckets again, by their room. Kept only once a search has met many."""
        self._before: dict[int, Bucket] | None = None
        """While the pool is watched, the buckets that nodes were in before they changed."""
        for node, hardware in enumerate(nodes):
            self._insert(node, hardware.empty)

    def free(self, node: int) -> Free:
        return self._free[node]

    def all_free(self, zone: Zone | None = None) -> list[Free]:
        """Returns what is free on each node of the zone."""
        if zone and zone.nodes:
            return [self._free[node] for node in zone.nodes if node in self._free]
        return [free for node, free in self._free.items() if zone is None or node in zone]

    def room(self, node: int) -> Room:
        return self._bucket_of[node].room

    def buckets(
        self, ranks: tuple[RankShape, ...], launched: bool, use_reserved: bool, zone: Zone | None = None
    ) -> dict[Bucket, Collection[int]]:
        """Returns the nodes that are open to a task and have a free CPU.

        Those that cannot hold one of its `ranks` may be left out.
        """
        buckets = self._within(zone) if zone else self._buckets
        roomy: Iterable[Bucket] = buckets
        if zone is None and len(buckets) > _FEW_BUCKETS:
            roomy = self._indexed().with_at_least(_least(ranks))
        return {
            bucket: buckets[bucket]
            for bucket in roomy
            if bucket.room.threads
            and (use_reserved or not bucket.reserved)
            and not (launched and bucket.saturated)
        }

    def places(self, rank: RankShape, grain: Grain) -> int:
        """Returns how many such ranks the nodes that are not reserved hold."""
        buckets = self.buckets((rank,), launched=False, use_reserved=False)
        return sum(len(nodes) * bucket.room.places(rank, grain) for bucket, nodes in buckets.items())

    def watch(self) -> None:
        """Begins to note `changes`, for one watcher."""
        self._before = {}

    def changes(self) -> dict[Room, int]:
        """Returns how many more nodes that are not reserved have each room than at the last call."""
        changes: dict[Room, int] = {}
        if self._before:
            for node, before in self._before.items():
                for bucket, step in (before, -1), (self._bucket_of.get(node), 1):
                    if bucket and not bucket.reserved:
                        changes[bucket.room] = changes.get(bucket.room, 0) + step
            self._before.clear()
        return changes

    def _indexed(self) -> RoomIndex[Bucket]:
        if self._index is None:
            self._index = RoomIndex()
            for bucket in self._buckets:
                if bucket.room.threads:
                    self._index.add(bucket, bucket.room)
        return self._index

    def _within(self, zone: Zone) -> Mapping[Bucket, Collection[int]]:
        if zone.mask:
            if self._masks is None:
                self._masks = {bucket: bits(nodes) for bucket, nodes in self._buckets.items()}
            return {
                bucket: Members(both) for bucket, mask in self._masks.items() if (both := mask & zone.mask)
            }
        buckets: dict[Bucket, list[int]] = {}
        for node in zone.nodes:
            if bucket := self._bucket_of.get(node):
                buckets.setdefault(bucket, []).append(node)
        return buckets

    def is_full(self) -> bool:
        return not any(bucket.room.threads for bucket in self._buckets)

    def has(self, node: int, part: Free, placement: Placement) -> bool:
        """Returns whether the node could take its `part` of the placement now."""
        bucket = self._bucket_of[node]
        capped = (placement.launched and bucket.saturated) or (
            placement.is_multi_node and bucket.one_node_only
        )
        return not capped and self._free[node].covers(part)

    def admits(self, placement: Placement) -> bool:
        return all(self.has(node, part, placement) for node, part in placement.held)

    def take(self, placement: Placement) -> None:
        multi_node = placement.is_multi_node
        for node, held in placement.held:
            if node in self._free:
                self._launches[node] += placement.launched
                self._multi_node[node] += multi_node
                self._insert(node, _minus(self._extract(node), held))

    def set_free(self, node: int, free: Free) -> None:
        """Notes what is left of a node on which tasks that are not launched have been placed."""
        self._extract(node)
        self._insert(node, free)

    def take_all(self, parts: Mapping[int, Iterable[NodePart]]) -> None:
        """Takes what many tasks hold of each node, and sorts the node into its bucket only once."""
        for node, own_parts in parts.items():
            if node in self._free:
                free = self._extract(node)
                for held, launched, multi_node in own_parts:
                    self._launches[node] += launched
                    self._multi_node[node] += multi_node
                    free = _minus(free, held)
                self._insert(node, free)

    def give_back(self, placement: Placement) -> None:
        multi_node = placement.is_multi_node
        for node, held in placement.held:
            if node in self._free:
                self._launches[node] -= placement.launched
                self._multi_node[node] -= multi_node
                self._insert(node, _plus(self._extract(node), held))

    def remove(self, node: int) -> None:
        if node in self._free:
            self._extract(node)
            self._reserved.discard(node)

    def reserve(self, nodes: Iterable[int]) -> None:
        """Replaces the reservation."""
        before, self._reserved = self._reserved, set(nodes)
        for node in sorted(before ^ self._reserved):
            self._insert(node, self._extract(node))

    def _insert(self, node: int, free: Free) -> None:
        saturated = 0 < self._max_launches <= self._launches[node]
        one_node_only = 0 < self._max_multi_node <= self._multi_node[node]
        bucket = _bucket(free, node in self._reserved, saturated, one_node_only)
        self._free[node], self._bucket_of[node] = free, bucket
        if (nodes := self._buckets.get(bucket)) is None:
            nodes = self._buckets[bucket] = OrderedDict()
            if self._index and bucket.room.threads:
                self._index.add(bucket, bucket.room)
        nodes[node] = None
        if self._masks is not None:
            self._masks[bucket] = self._masks.get(bucket, 0) | 1 << node

    def _extract(self, node: int) -> Free:
        bucket = self._bucket_of.pop(node)
        nodes = self._buckets[bucket]
        del nodes[node]
        if not nodes:
            del self._buckets[bucket]
            if self._index and bucket.room.threads:
                self._index.remove(bucket)
        if self._before is not None:
            self._before.setdefault(node, bucket)
        if self._masks is not None and (others := self._masks.pop(bucket) ^ 1 << node):
            self._masks[bucket] = others
        return self._free.pop(node)
