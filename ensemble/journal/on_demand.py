"""Provides a dict whose entries are loaded when they are asked for."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

V = TypeVar("V")


class OnDemand(dict[str, V]):
    """Looks like a whole dict. A lookup loads one entry, and a walk loads them all, so it is right but slow.

    It derives from `dict` so that an entry that is loaded costs no more than there.
    """

    def __init__(
        self, load: Callable[[str], object], load_all: Callable[[], None], size: Callable[[], int]
    ) -> None:
        """`load` and `load_all` put in what they find."""
        self._load, self._load_all, self._size = load, load_all, size

    def loaded(self) -> Iterable[V]:
        return super().values()

    def if_loaded(self, key: str) -> V | None:
        return super().get(key)

    def set_loaded(self, entries: Mapping[str, V]) -> None:
        self.clear()
        self.update(entries)

    def __missing__(self, key: str) -> V:
        self._load(key)
        if (found := super().get(key)) is None:
            raise KeyError(key)
        return found

    get: Any = Mapping.get
    __contains__: Any = Mapping.__contains__

    def pop(self, key: str, *default: Any) -> Any:
        self.get(key)
        return super().pop(key, *default)

    def __len__(self) -> int:
        return self._size()

    def __iter__(self) -> Iterator[str]:
        self._load_all()
        return super().__iter__()

    def keys(self) -> Any:
        self._load_all()
        return super().keys()

    def values(self) -> Any:
        self._load_all()
        return super().values()

    def items(self) -> Any:
        self._load_all()
        return super().items()
