"""Sorts the members of a long list into classes, so that a reader can go by the few classes."""

import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from msgspec import Struct

T = TypeVar("T", bound=Hashable)

_FEW_CLASSES = 64
_WIDE = 4


class Class(NamedTuple):
    slot: int
    size: int
    first: int
    """The position of its first member."""


class Tally(Struct, Generic[T], array_like=True, dict=True):
    """Holds a value for each position of a list. Equal values share a slot, and each slot's members are counted.

    A *block* of positions has a slot of its own, so that they can get another value all at once. `put` takes one out.
    """

    values: list[T | None] = []
    """By slot; None for a slot without members."""
    sizes: list[int] = []
    slots: bytearray = bytearray()
    """By position, in `width` bytes each."""
    width: int = 1
    blocks: dict[int, int] = {}
    """The first position of each block, by its slot."""

    def __post_init__(self) -> None:
        self._slot_of: dict[T, int] | None = None
        self._vacant: list[int] = []

    def __len__(self) -> int:
        return len(self.slots) // self.width

    def __getitem__(self, position: int) -> T:
        return self.value(self.slot_at(position))

    def slot_at(self, position: int) -> int:
        if self.width == 1:
            return self.slots[position]
        return int.from_bytes(self.slots[position * _WIDE : (position + 1) * _WIDE], "little")

    def value(self, slot: int) -> T:
        value = self.values[slot]
        assert value is not None, "the slot has members"
        return value

    def is_in_block(self, position: int) -> bool:
        return bool(self.blocks) and self.slot_at(position) in self.blocks

    def put(self, position: int, value: T) -> None:
        """Sets the value at a position, which may be the one after the last."""
        if self._slot_of is None:
            shared = [(slot, each) for slot, each in enumerate(self.values) if slot not in self.blocks]
            self._slot_of = {each: slot for slot, each in shared if each is not None}
            self._vacant = [slot for slot, each in shared if each is None]
        if (slot := self._slot_of.get(value)) is None:
            slot = self._slot_of[value] = self._vacant.pop() if self._vacant else self._new_slot()
            self.values[slot] = value
        self.sizes[slot] += 1
        old = self.slot_at(position) if position < len(self) else None
        self.slots[position * self.width : (position + 1) * self.width] = self._code(slot)
        if old is None:
            return
        self.sizes[old] -= 1
        if not self.sizes[old]:
            if self._slot_of.get(self.value(old)) == old:
                del self._slot_of[self.value(old)]
            self.values[old] = None
            if old not in self.blocks:
                self._vacant.append(old)

    def add_block(self, size: int, value: T) -> None:
        """Adds so many positions at the end, as a block."""
        slot = self._new_slot()
        self.values[slot], self.sizes[slot], self.blocks[slot] = value, size, len(self)
        self.slots += self._code(slot) * size

    def set_blocks(self, values: list[T]) -> None:
        """Gives each block, in order, a value for the positions that are still in it."""
        for slot, value in zip(self.blocks, values, strict=True):
            self.values[slot] = value if self.sizes[slot] else None

    def change_all(self, change: Callable[[T], T]) -> None:
        """Replaces each value, at a cost that does not grow with the list. Two slots may then have equal ones."""
        self.values = [None if value is None else change(value) for value in self.values]
        self._slot_of = None

    def counted(self, blocks: bool = True) -> Iterator[tuple[T, int]]:
        """Yields the value and the size of each slot that has members."""
        for slot, (value, size) in enumerate(zip(self.values, self.sizes, strict=True)):
            if value is not None and (blocks or slot not in self.blocks):
                yield value, size

    def where(self, is_wanted: Callable[[T], bool], blocks: bool = True) -> list[int]:
        """Returns the positions of the wanted values, in order."""
        wanted = {slot for slot, value in enumerate(self.values) if value is not None and is_wanted(value)}
        wanted = wanted if blocks else wanted - self.blocks.keys()
        if len(wanted - self.blocks.keys()) <= _FEW_CLASSES:
            return sorted(position for slot in wanted for position in self.members(slot))
        return [position for position, slot in enumerate(self._numbers()) if slot in wanted]

    def classes(self) -> list[Class]:
        """Returns the slots that have members, in the order of their first."""
        used = [slot for slot, size in enumerate(self.sizes) if size]
        if len(used) - len(self.blocks) <= _FEW_CLASSES:
            first = {slot: next(self.members(slot)) for slot in used}
        else:
            first = dict(zip(reversed(self._numbers()), reversed(range(len(self))), strict=True))
        return [Class(slot, self.sizes[slot], first[slot]) for slot in sorted(used, key=first.__getitem__)]

    def members(self, slot: int) -> Iterator[int]:
        """Yields the positions in a slot, in order."""
        code, at = self._code(slot), self.blocks.get(slot, 0) * self.width
        for _ in range(self.sizes[slot]):
            while (at := self.slots.index(code, at)) % self.width:
                at += 1
            yield at // self.width
            at += self.width

    def _code(self, slot: int) -> bytes:
        return slot.to_bytes(self.width, "little")

    def _numbers(self) -> Sequence[int]:
        return self.slots if self.width == 1 else struct.unpack(f"<{len(self)}I", self.slots)

    def _new_slot(self) -> int:
        if self.width == 1 and len(self.values) == 256:
            wide = bytearray(_WIDE * len(self.slots))
            wide[::_WIDE] = self.slots
            self.slots, self.width = wide, _WIDE
        self.values.append(None)
        self.sizes.append(0)
        return len(self.values) - 1
