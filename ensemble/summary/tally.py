"""Sorts the members of a long list into classes, so that a reader can go by the few classes."""

from collections.abc import Callable, Hashable, Iterator
from typing import Generic, NamedTuple, TypeVar

from msgspec import Struct

T = TypeVar("T", bound=Hashable)

_FEW_CLASSES = 8


class Class(NamedTuple):
    slot: int
    size: int
    first: int
    """The position of its first member."""


class Tally(Struct, Generic[T], array_like=True, dict=True):
    """Holds a value for each position of a list. Equal values share a slot, and each slot's members are counted."""

    values: list[T | None] = []
    """By slot; None for a slot without members."""
    sizes: list[int] = []
    slots: list[int] = []
    """By position."""

    def __post_init__(self) -> None:
        self._slot_of: dict[T, int] | None = None
        self._vacant: list[int] = []

    def __len__(self) -> int:
        return len(self.slots)

    def __getitem__(self, position: int) -> T:
        return self.value(self.slots[position])

    def value(self, slot: int) -> T:
        value = self.values[slot]
        assert value is not None, "the slot has members"
        return value

    def put(self, position: int, value: T) -> None:
        """Sets the value at a position, which may be the one after the last."""
        if self._slot_of is None:
            self._slot_of = {each: slot for slot, each in enumerate(self.values) if each is not None}
            self._vacant = [slot for slot, each in enumerate(self.values) if each is None]
        if (slot := self._slot_of.get(value)) is None:
            if not self._vacant:
                self._vacant.append(len(self.values))
                self.values.append(None)
                self.sizes.append(0)
            slot = self._slot_of[value] = self._vacant.pop()
            self.values[slot] = value
        self.sizes[slot] += 1
        if position == len(self.slots):
            self.slots.append(slot)
            return
        old, self.slots[position] = self.slots[position], slot
        self.sizes[old] -= 1
        if not self.sizes[old]:
            if self._slot_of.get(self.value(old)) == old:
                del self._slot_of[self.value(old)]
            self.values[old] = None
            self._vacant.append(old)

    def change_all(self, change: Callable[[T], T]) -> None:
        """Replaces each value, at a cost that does not grow with the list. Two slots may then have equal ones."""
        self.values = [None if value is None else change(value) for value in self.values]
        self._slot_of = None

    def counted(self) -> Iterator[tuple[T, int]]:
        """Yields the value and the size of each slot that has members."""
        return (
            (value, size) for value, size in zip(self.values, self.sizes, strict=True) if value is not None
        )

    def where(self, is_wanted: Callable[[T], bool]) -> list[int]:
        """Returns the positions of the wanted values, in order."""
        wanted = {slot for slot, value in enumerate(self.values) if value is not None and is_wanted(value)}
        return [position for position, slot in enumerate(self.slots) if slot in wanted] if wanted else []

    def classes(self) -> list[Class]:
        """Returns the slots that have members, in the order of their first."""
        used = [slot for slot, size in enumerate(self.sizes) if size]
        if len(used) <= _FEW_CLASSES:
            first = {slot: self.slots.index(slot) for slot in used}
        else:
            first = dict(zip(reversed(self.slots), reversed(range(len(self.slots))), strict=True))
        return [Class(slot, self.sizes[slot], first[slot]) for slot in sorted(used, key=first.__getitem__)]

    def members(self, slot: int) -> Iterator[int]:
        """Yields the positions in a slot, in order."""
        position = -1
        for _ in range(self.sizes[slot]):
            position = self.slots.index(slot, position + 1)
            yield position
