"""Finds among many rooms those that may hold a rank, without looking at each."""

from functools import reduce
from operator import or_
from typing import Generic, TypeVar

from ensemble.scheduler.node import Room

Key = TypeVar("Key")
Least = tuple[int, int, int, int, int]
"""The whole cores, hardware threads, whole GPUs, memory and scratch that a room has to have."""

_UNLIMITED = 1 << 32


def _level(amount: int) -> int:
    """Returns a small number that grows with the amount: by one up to 16, and then by eight for each doubling."""
    dropped = amount.bit_length() - 4
    return (amount >> dropped) + 8 * dropped if dropped > 0 else amount


class RoomIndex(Generic[Key]):
    """Gives each room a bit, and keeps for each resource a mask of the rooms at each level of it."""

    def __init__(self) -> None:
        self._new: dict[Key, Room] = {}
        """The rooms that have no bit yet. Many are gone again before anybody asks."""
        self._entries: dict[Key, tuple[int, tuple[int, ...]]] = {}
        """Each key's position and levels."""
        self._keys: dict[int, tuple[int, Key]] = {}
        """By position, with the number of keys that were added before."""
        self._unused: list[int] = []
        self._added = 0
        self._all = 0
        self._masks = [[0] * (_level(_UNLIMITED) + 1) for _ in range(5)]

    def add(self, key: Key, room: Room) -> None:
        self._new[key] = room

    def remove(self, key: Key) -> None:
        if self._new.pop(key, None) is None:
            position, levels = self._entries.pop(key)
            self._unused.append(position)
            self._flip(position, levels)

    def with_at_least(self, least: Least) -> list[Key]:
        """Returns the keys whose rooms have that much, or up to an eighth less, in the order of their adding."""
        for key, room in self._new.items():
            self._enter(key, room)
        self._new.clear()
        short = 0
        for masks, amount in zip(self._masks, least, strict=True):
            if amount:
                short = reduce(or_, filter(None, masks[: _level(min(amount, _UNLIMITED))]), short)
        left, found = self._all ^ short, []
        while left:
            position = left.bit_length() - 1
            found.append(self._keys[position])
            left ^= 1 << position
        found.sort()
        return [key for _, key in found]

    def _enter(self, key: Key, room: Room) -> None:
        hardware, cores, threads, gpus, _, memory_mb, scratch_mb = room
        memory_mb = min(memory_mb, _UNLIMITED) if hardware.memory_mb else _UNLIMITED
        scratch_mb = min(scratch_mb, _UNLIMITED) if hardware.scratch_mb else _UNLIMITED
        position = self._unused.pop() if self._unused else len(self._keys)
        levels = _level(cores), _level(threads), _level(gpus), _level(memory_mb), _level(scratch_mb)
        self._added += 1
        self._keys[position], self._entries[key] = (self._added, key), (position, levels)
        self._flip(position, levels)

    def _flip(self, position: int, levels: tuple[int, ...]) -> None:
        bit = 1 << position
        self._all ^= bit
        for masks, level in zip(self._masks, levels, strict=False):
            masks[level] ^= bit
