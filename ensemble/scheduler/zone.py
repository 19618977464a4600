"""Describes zones. A zone is the part of the job's nodes that a task is confined to."""

from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache

from msgspec import Struct

from ensemble.scheduler.node import bits

_FEW = 64
_DIGITS = bytes.maketrans(b"\0\1", b"01")


class Zone(Struct, frozen=True, cache_hash=True):
    """A zone is a set of node indexes.

    A few nodes are listed, and are looked at one by one. Many are a mask, and are never walked.
    """

    size: int
    nodes: tuple[int, ...] = ()
    mask: int = 0

    def __contains__(self, node: int) -> bool:
        return node in self.nodes or bool(self.mask >> node & 1)


class Zones:
    """Makes zones of names. The whole job is None, and a name that is not the job's means nothing."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._index: dict[str, int] = {}
        # Tasks of one label come with one set, which may name thousands of nodes.
        self._mask = lru_cache(maxsize=64)(self._read)

    def of(self, only: frozenset[str] | None, avoid: Collection[str] = ()) -> Zone | None:
        if only is None and not avoid:
            return None
        if only is not None and len(only) <= _FEW:
            nodes = sorted(self._indexes([name for name in only if name not in avoid]))
            zone = Zone(len(nodes), tuple(nodes))
        else:
            mask = (1 << len(self._names)) - 1 if only is None else self._mask(only)
            left = Members(mask & ~self._mask(frozenset(avoid)))
            zone = Zone(len(left), tuple(left)) if len(left) <= _FEW else Zone(len(left), mask=left.mask)
        return None if zone.size == len(self._names) else zone

    def _indexes(self, names: Collection[str]) -> list[int]:
        self._index = self._index or {name: node for node, name in enumerate(self._names)}
        return [self._index[name] for name in names if name in self._index]

    def _read(self, names: frozenset[str]) -> int:
        if len(names) <= _FEW:
            return bits(self._indexes(names))
        # Adding thousands of bits one by one would copy the number each time.
        return int(bytes(map(names.__contains__, reversed(self._names))).translate(_DIGITS) or b"0", 2)


class Members(Collection[int]):
    """Presents the nodes of a mask, in the job's order."""

    def __init__(self, mask: int) -> None:
        self.mask = mask

    def __len__(self) -> int:
        return self.mask.bit_count()

    def __contains__(self, node: object) -> bool:
        return isinstance(node, int) and bool(self.mask >> node & 1)

    def __iter__(self) -> Iterator[int]:
        left = self.mask
        while left:
            lowest = left & -left
            yield lowest.bit_length() - 1
            left ^= lowest
