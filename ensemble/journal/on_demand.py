"""Provides a mapping whose entries are loaded when they are asked for."""

from collections.abc import Callable, ItemsView, Iterator, MutableMapping, ValuesView
from typing import TypeVar

V = TypeVar("V")


class OnDemand(MutableMapping[str, V]):
    """Looks like a whole dict. A lookup loads one entry, and a walk loads them all, so it is right but slow."""

    def __init__(
        self, load: Callable[[str], object], load_all: Callable[[], None], size: Callable[[], int]
    ) -> None:
        """`load` and `load_all` put what they find into `loaded`."""
        self.loaded: dict[str, V] = {}
        self._load, self._load_all, self._size = load, load_all, size

    def __getitem__(self, key: str) -> V:
        if key not in self.loaded:
            self._load(key)
        return self.loaded[key]

    def __setitem__(self, key: str, value: V) -> None:
        self.loaded[key] = value

    def __delitem__(self, key: str) -> None:
        del self.loaded[key]

    def clear(self) -> None:
        """Forgets what has been loaded, which has to be all."""
        self.loaded = {}

    def __iter__(self) -> Iterator[str]:
        self._load_all()
        return iter(self.loaded)

    def values(self) -> ValuesView[V]:
        self._load_all()
        return self.loaded.values()

    def items(self) -> ItemsView[str, V]:
        self._load_all()
        return self.loaded.items()

    def __len__(self) -> int:
        return self._size()
