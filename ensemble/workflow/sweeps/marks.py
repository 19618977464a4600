"""Tells what holds for a text with marks in all copies, without making them."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, count
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import astuple

from ensemble.model.sweep import Axis, Column, Numbers, mark

T = TypeVar("T")

_WORD = f"v{os.urandom(8).hex()}v"
MARK = re.compile(f"(\0[0-9]+\0|{_WORD}[0-9]+v)")
"""Matches a mark of a model, or the word that stands in for one while an entry is compiled."""
MarkedAxis = Mapping[str, Column]
"""The columns of an axis, by their marks."""

_PLAIN = re.compile(r"[\w./+-]+").fullmatch
is_file_name = re.compile(r"[\w+-][\w.,=@%+ -]*").fullmatch
"""Such a value changes nothing about the form of a path, wherever in it it stands."""


def word_mark(number: int) -> str:
    """Returns a mark that passes for a user's value, which one with NULs would not."""
    return f"{_WORD}{number}v"


def marked_axes(axes: Sequence[Axis]) -> list[dict[str, Column]]:
    numbers = count()
    return [{mark(next(numbers)): column for column in axis} for axis in axes]


def marks_in(part: object) -> Iterator[str]:
    """Yields the marks in a nest of structs, tuples and lists, each as often as it stands there."""
    if isinstance(part, str):
        yield from MARK.findall(part)
    elif isinstance(part, Struct | tuple | list):
        for each in astuple(part) if isinstance(part, Struct) else part:
            if each:
                yield from marks_in(each)


def with_marks(part: T, new: Callable[[re.Match[str]], str]) -> T:
    """Returns a nest of structs and tuples with its marks replaced. What has none stays the same object."""
    made: Any = part
    if isinstance(part, str):
        made = MARK.sub(new, part) if MARK.search(part) else part
    elif isinstance(part, Struct | tuple):
        old = astuple(part) if isinstance(part, Struct) else part
        own = tuple([each and with_marks(each, new) for each in old])
        if any(a is not b for a, b in zip(old, own, strict=True)):
            made = type(part)(*own) if isinstance(part, Struct) else own
    result: T = made
    return result


def samples(column: Column) -> Sequence[str]:
    """Returns all values of a list. Of a range it returns those at which the sign or the length may change."""
    if not isinstance(column, Numbers):
        return column
    largest = max(abs(column.first), abs(column.first + column.size * column.step))
    bounds = [0, *(sign * 10**power for power in range(len(str(largest))) for sign in (1, -1))]
    rows = {(bound - column.first) // column.step + beside for bound in bounds for beside in (-1, 0, 1)}
    return [column[row] for row in sorted({0, column.size - 1, *rows}) if 0 <= row < column.size]


def head(text: str) -> str:
    """Returns what a text begins with in all copies."""
    return MARK.split(text, maxsplit=1)[0]


def may_begin_alike(one: str, other: str) -> bool:
    """Returns whether one of two texts may be the start of the other, whatever their marks stand for."""
    one, other = head(one), head(other)
    return one.startswith(other) or other.startswith(one)


def may_be_alike(one: str, other: str) -> bool:
    """Returns whether two texts may be equal, whatever their marks stand for."""
    ends = sorted((MARK.split(text)[-1] for text in (one, other)), key=len)
    return may_begin_alike(one, other) and ends[1].endswith(ends[0])


class Marks:
    """Answers for texts whose marks stand for the columns of these axes."""

    def __init__(self, axes: Sequence[MarkedAxis]) -> None:
        self._axes = axes
        self.columns = dict(chain.from_iterable(axis.items() for axis in axes))
        self._has_file_names = lru_cache(None)(
            lambda each: all(map(is_file_name, samples(self.columns[each])))
        )

    def has_file_names(self, part: object) -> bool:
        """Returns whether all values of the marks in it are such as `is_file_name` takes."""
        return all(map(self._has_file_names, marks_in(part)))

    def are_words(self, part: object) -> bool:
        """Returns whether all values of the marks in it are words, or parts of them, that need no quotes."""
        return all(all(map(_PLAIN, samples(self.columns[each]))) for each in set(marks_in(part)))

    def pattern(self, text: str) -> re.Pattern[str]:
        """Returns an expression that matches at least the text of each copy."""
        pieces = MARK.split(text)
        pieces[::2] = map(re.escape, pieces[::2])
        pieces[1::2] = ("[-.0-9]+" if isinstance(self.columns[m], Numbers) else ".*" for m in pieces[1::2])
        return re.compile("".join(pieces), re.DOTALL)

    def may_become_equal(self, one: str, other: str) -> bool:
        """Returns whether two different texts may be equal in some copy."""
        if one == other:
            return False
        for text, fixed in ((one, other), (other, one)):
            if not MARK.search(fixed):
                return self.pattern(text).fullmatch(fixed) is not None
        return may_be_alike(one, other)

    def may_exist(self, path: str, names_in: Callable[[str], frozenset[str]]) -> bool:
        """Returns whether in some copy an absolute path may exist up to its first name that has a mark."""
        directory, _, start = head(path).rpartition("/")
        name = path[len(directory) + 1 :].partition("/")[0]
        if self.has_file_names(name):
            return any(map(self.pattern(name).fullmatch, names_in(directory or "/")))
        return not start.strip(".") or any(each.startswith(start) for each in names_in(directory or "/"))

    def is_unique(self, text: str) -> bool:
        """Returns whether a text is sure to be different in each copy."""
        pieces = MARK.split(text)
        used = pieces[1::2]
        for each, following in zip(used[:-1], pieces[2:-1:2], strict=True):
            # Or two rows could give the same, as 1 and 11 do with 11 and 1.
            letters = set("".join(samples(column := self.columns[each])))
            if letters.union("0123456789" if isinstance(column, Numbers) else "").issuperset(following):
                return False
        for axis in self._axes:
            own, size = [axis[each] for each in used if each in axis], len(next(iter(axis.values())))
            if not (size == 1 or any(isinstance(column, Numbers) for column in own)) and (
                len(set(zip(*own, strict=True))) < size
            ):
                return False
        return True


def names_in(directory: str) -> frozenset[str]:
    """Returns the names in a directory. One that cannot be read has none, as has a path with a mark."""
    try:
        return frozenset(os.listdir(directory))
    except (OSError, ValueError):
        return frozenset()
