"""Matches patterns such as `md-*/simulate/T300-*` against the names of pipelines, stages and tasks."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Generic, TypeVar

from msgspec import Struct

from resource_configs.errors import suggest

_Item = TypeVar("_Item")
NamePattern = tuple[str, ...]
"""The texts between the stars of one name. A star within such a text is only text."""

_FEW_NAMES = 64
"""So many are simply tried one by one."""
_MOST_NAMES_COMPARED = 2000


class Pattern(Struct, frozen=True, gc=False):
    """Stands for tasks by their name, or by the names of their stage and their pipeline too."""

    names: tuple[NamePattern, ...]
    unfilled: str
    """The text as the file has it, with its placeholders."""

    @classmethod
    def parse(cls, text: str) -> "Pattern":
        return cls(tuple(tuple(name.split("*")) for name in text.split("/")), text)

    @property
    def has_star(self) -> bool:
        return any(len(name) > 1 for name in self.names)

    def __str__(self) -> str:
        return "/".join(map("*".join, self.names))


class NoMatch(LookupError):
    """Says which name of a pattern matches nothing, and offers the nearest one."""

    def __init__(self, kind: str, pattern: NamePattern, known: Iterable[str]) -> None:
        name = "*".join(pattern)
        super().__init__(f"there is no {kind} '{name}'. {suggest(name, islice(known, _MOST_NAMES_COMPARED))}")


class Names(Generic[_Item]):
    """Finds items by a name or a pattern, and returns them in their original order."""

    def __init__(self, items: Iterable[tuple[str, _Item]]) -> None:
        self._items = list(items)
        self._positions: dict[str, list[int]] = {}
        for position, (name, _) in enumerate(self._items):
            self._positions.setdefault(name, []).append(position)
        self._sorted: dict[int, list[str]] = {}
        self._text = ""

    @classmethod
    def joined(cls, several: Iterable["Names[_Item]"]) -> "Names[_Item]":
        return cls(item for names in several for item in names._items)

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def matching(self, pattern: NamePattern) -> list[_Item]:
        if len(pattern) == 1:
            return [self._items[position][1] for position in self._positions.get(pattern[0], ())]
        names = (name for name in self._near(pattern) if fits(name, pattern))
        return [self._items[at][1] for at in sorted(at for name in names for at in self._positions[name])]

    def _near(self, pattern: NamePattern) -> Iterable[str]:
        """Returns the names that may match, so that a thousand patterns do not each try a million names."""
        if len(self._positions) <= _FEW_NAMES or not any(pattern):
            return self._positions
        ends = [(way, text[::way]) for way, text in ((1, pattern[0]), (-1, pattern[-1])) if text]
        spans = [(self._span(way, start), way) for way, start in ends]
        span, way = min(spans, key=lambda each: len(each[0])) if spans else (self._span(1, ""), 1)
        if len(span) > _FEW_NAMES and (inner := [text for text in pattern[1:-1] if text]):
            self._text = self._text or "\0".join(["", *self._positions, ""])
            times, rarest = min((self._text.count(text), text) for text in inner)
            if times < len(span):
                return set(self._containing(rarest, times))
        return (name[::way] for name in self._sorted[way][span.start : span.stop])

    def _span(self, way: int, start: str) -> range:
        """Returns where the names that have this start are among the sorted ones. With `way` -1, all read backwards."""
        if way not in self._sorted:
            self._sorted[way] = sorted(name[::way] for name in self._positions)
        names = self._sorted[way]
        return range(bisect_left(names, start), bisect_left(names, start + "\U0010ffff"))

    def _containing(self, text: str, times: int) -> Iterator[str]:
        joined, end = self._text, 0
        for _ in range(times):
            start = joined.find(text, end)
            end = start + len(text)
            yield joined[joined.rfind("\0", 0, start) + 1 : joined.find("\0", start + 1)]


def fits(name: str, pattern: Sequence[str]) -> bool:
    """Returns whether a name matches a pattern that has a star. It never backtracks, however many there are."""
    start, end = len(pattern[0]), len(name) - len(pattern[-1])
    if start > end or not (name.startswith(pattern[0]) and name.endswith(pattern[-1])):
        return False
    for text in pattern[1:-1]:
        if (found := name.find(text, start, end)) < 0:
            return False
        start = found + len(text)
    return True
