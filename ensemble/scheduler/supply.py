"""Counts for each kind of rank that waits how many more of it the job could hold, as tasks come and go.

The counts of all kinds are fields of one integer, so that a node that changes costs a few operations on integers,
and no step of Python for each kind.
"""

import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

from ensemble.model.shape import RankShape
from ensemble.scheduler.node import Grain, Hardware, Room
from ensemble.scheduler.pool import NodePool

_BITS = 32
_MANY = (1 << _BITS - 1) - 1
"""The largest count. The top bit of each field stays clear, for `_smaller`."""
_FIELDS_REMEMBERED = 1_000_000

Key = TypeVar("Key", bound=Hashable)


class Kind(NamedTuple):
    """Says what one rank needs."""

    processors: tuple[RankShape, Grain]
    """Its CPUs and GPUs alone, which many kinds have in common."""
    memory_mb: int
    scratch_mb: int


def _pack(counts: Sequence[int]) -> int:
    return int.from_bytes(struct.pack(f"<{len(counts)}I", *counts), "little")


def _unpack(fields: int, kinds: int) -> tuple[int, ...]:
    return struct.unpack(f"<{kinds}I", fields.to_bytes(kinds * _BITS // 8, "little"))


class _Limits(Generic[Key]):
    """Remembers how many ranks of each kind an amount of one resource allows."""

    def __init__(self, kinds: list[Kind], count: Callable[[Key, list[Kind]], list[int]]) -> None:
        """`kinds` may grow later."""
        self._kinds, self._count = kinds, count
        self._known: dict[Key, tuple[int, int]] = {}
        """With the number of kinds that there were."""

    def of(self, amount: Key) -> int:
        fields, kinds = self._known.get(amount, (0, 0))
        if kinds < len(self._kinds):
            if len(self._known) * len(self._kinds) > _FIELDS_REMEMBERED:
                self._known.clear()
            fields |= _pack(self._count(amount, self._kinds[kinds:])) << _BITS * kinds
            self._known[amount] = fields, len(self._kinds)
        return fields


def _by_processors(room: tuple[Hardware, int, int, int, tuple[int, ...]], kinds: list[Kind]) -> list[int]:
    wanted = [kind.processors for kind in kinds]
    places = Room(*room, memory_mb=0, scratch_mb=0).places
    counts = {each: places(*each) for each in set(wanted)}
    return [counts[each] for each in wanted]


def _by_memory(free_mb: int, kinds: list[Kind]) -> list[int]:
    free_mb = min(free_mb, _MANY)
    return [free_mb // memory_mb if memory_mb else _MANY for _, memory_mb, _ in kinds]


def _by_scratch(free_mb: int, kinds: list[Kind]) -> list[int]:
    free_mb = min(free_mb, _MANY)
    return [free_mb // scratch_mb if scratch_mb else _MANY for _, _, scratch_mb in kinds]


class Supply:
    """Keeps for each kind the sum of `Room.places` over the nodes of a pool that are not reserved."""

    def __init__(self, pool: NodePool) -> None:
        self._pool = pool
        self._kinds: list[Kind] = []
        self._numbers: dict[Kind, int] = {}
        self._by_processors = _Limits(self._kinds, _by_processors)
        self._by_memory = _Limits(self._kinds, _by_memory)
        self._by_scratch = _Limits(self._kinds, _by_scratch)
        self._has_scratch = False
        self._top_bits = self._total = 0
        self._places: Sequence[int] = ()
        pool.watch()

    def __len__(self) -> int:
        return len(self._kinds)

    def number(self, rank: RankShape, grain: Grain) -> int:
        """Returns the position of such ranks in `places`. They are counted from now on."""
        kind = Kind(
            (RankShape(1, rank.cores, rank.threads, rank.gpus), grain), rank.memory_mb, rank.scratch_mb
        )
        if (number := self._numbers.get(kind)) is None:
            self.places()
            number = self._numbers[kind] = len(self._kinds)
            self._kinds.append(kind)
            self._has_scratch |= rank.scratch_mb > 0
            self._top_bits |= _MANY + 1 << _BITS * number
            self._total |= self._pool.places(rank, grain) << _BITS * number
            self._places = ()
        return number

    def places(self) -> Sequence[int]:
        """Returns how many ranks of each kind the pool holds now, if they had it to themselves."""
        changes = self._pool.changes()
        for room, nodes in changes.items():
            if nodes and room.threads:
                self._total += nodes * self._places_in(room)
        if changes or not self._places:
            self._places = _unpack(self._total, len(self._kinds))
        return self._places

    def _places_in(self, room: Room) -> int:
        places = self._by_processors.of(room[:5])
        if places and room.hardware.memory_mb:
            places = self._smaller(places, self._by_memory.of(room.memory_mb))
        if places and room.hardware.scratch_mb and self._has_scratch:
            places = self._smaller(places, self._by_scratch.of(room.scratch_mb))
        return places

    def _smaller(self, these: int, those: int) -> int:
        """Returns in each field the smaller of the two counts."""
        # A field's top bit survives the subtraction where `those` has no more than `these`.
        survived = ((these | self._top_bits) - those) & self._top_bits
        from_those = survived - (survived >> _BITS - 1)
        return these ^ (these ^ those) & from_those
