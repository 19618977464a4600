"""Holds the values of a sweep in columns, and makes each copy of a model from them.

A model is any nest of structs and tuples. Where one of its texts has `mark(n)`, a copy has its value of column `n`.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from types import CodeType
from typing import Any, TypeVar, cast

from msgspec import Struct
from msgspec.structs import astuple, replace

T = TypeVar("T")

_MARK = re.compile("\0([0-9]+)\0")


def mark(column: int) -> str:
    """Returns what stands for a column in a model's text. No text of a user has a NUL."""
    return f"\0{column}\0"


def has_mark(text: str) -> bool:
    return "\0" in text


class Numbers(Struct, frozen=True, omit_defaults=True, gc=False):
    """Is a column of evenly spaced numbers, which are counted in units of their last decimal place."""

    first: int
    step: int
    size: int
    width: int = 1
    """The fewest digits before the point."""
    places: int = 0

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[str]:
        if not self.places and self.first >= 0 and self.step > 0:
            return map(
                f"%0{self.width}d".__mod__, range(self.first, self.first + self.size * self.step, self.step)
            )
        return map(self.__getitem__, range(self.size))

    def __getitem__(self, row: int) -> str:
        if not 0 <= row < self.size:
            raise IndexError(row)
        number = self.first + row * self.step
        digits = str(abs(number)).zfill(self.width + self.places)
        if self.places:
            digits = f"{digits[: -self.places]}.{digits[-self.places :]}"
        return f"-{digits}" if number < 0 else digits


Column = tuple[str, ...] | Numbers
Axis = tuple[Column, ...]
"""Equally long columns, whose values change together. Columns are numbered through all axes."""


def values_at(axes: Sequence[Axis], position: int) -> list[str]:
    """Returns one copy's value of each column. The copies are the axes' product, and the last changes fastest."""
    values: list[str] = []
    for axis in reversed(axes):
        position, row = divmod(position, len(axis[0]))
        values[:0] = [column[row] for column in axis]
    return values


class WholeNumber(Struct, frozen=True, gc=False):
    """Stands in a model for a column's value as an integer. A stored model has none."""

    column: int


def filler(model: T) -> Callable[[Sequence[str]], T] | None:
    """Returns a function from the columns' values to a copy, or None if the model has no mark.

    The parts without marks are the model's own objects in every copy.
    """
    code = _Code()
    if (copy := code.expression(model)) is None:
        return None
    return code.function("values", [f"v{column} = values[{column}]" for column in code.columns], copy)


def copier(model: T, axes: Sequence[Axis], counter: tuple[str, int, int]) -> Callable[[int], T]:
    """Returns a function from a position to that copy of a model, which must have a mark.

    One more column, after those of the axes, counts the copies. `counter` is its prefix, first number and digits.
    """
    code = _Code()
    copy = code.expression(model)
    assert copy is not None, "the model has a mark"
    number = sum(map(len, axes))
    prefix, first, digits = map(code.name, counter)
    lines = [f"v{number} = {prefix} + str({first} + position).zfill({digits})"]
    for axis in reversed(axes):
        number -= len(axis)
        lines.append(f"position, row = divmod(position, {code.name(len(axis[0]))})")
        lines += (f"v{n} = {code.cell(each)}" for n, each in enumerate(axis, number) if n in code.columns)
    return code.function("position", lines, copy)


class _Code:
    """Writes a function that builds a copy in one expression, which is several times as quick as a walk.

    No text or number of the model is in the source: it has only names for them. So models of one form share it.
    """

    def __init__(self) -> None:
        self.columns: dict[int, None] = {}
        """Those that the expressions use, each as `vN`."""
        self._names: dict[str, object] = {"replace": replace}

    def name(self, constant: object) -> str:
        self._names[name := f"c{len(self._names)}"] = constant
        return name

    def expression(self, part: object) -> str | None:
        """Returns the source for a copy of a part of the model, or None if that has no mark."""
        if isinstance(part, str):
            return self._text(part) if has_mark(part) else None
        if isinstance(part, WholeNumber):
            return f"int({self._text(mark(part.column))})"
        if isinstance(part, Struct):
            fields = zip(part.__struct_fields__, map(self.expression, astuple(part)), strict=True)
            changed = ", ".join([f"{field}={source}" for field, source in fields if source])
            return f"replace({self.name(part)}, {changed})" if changed else None
        if not (isinstance(part, tuple) and any(sources := list(map(self.expression, part)))):
            return None
        items: list[str] = []
        for source, run in groupby(zip(sources, part, strict=True), key=lambda pair: pair[0]):
            same = tuple(item for _, item in run)
            items += [source] * len(same) if source else [f"*{self.name(same)}"]
        return f"({', '.join(items)},)"

    def _text(self, text: str) -> str:
        names = []
        for at, piece in enumerate(_MARK.split(text)):
            if at % 2:
                self.columns[int(piece)] = None
                names.append(f"v{int(piece)}")
            elif piece:
                names.append(self.name(piece))
        return names[0] if len(names) == 1 else "f'{" + "}{".join(names) + "}'"

    def cell(self, column: Column) -> str:
        """Returns the source for a column's value in `row`."""
        if isinstance(column, Numbers) and not column.places:
            first, step, width = map(self.name, (column.first, column.step, column.width))
            if column.width == 1:
                return f"str({first} + row * {step})"
            if column.first >= 0 and column.step > 0:
                return f"str({first} + row * {step}).zfill({width})"
        return f"{self.name(column)}[row]"

    def function(self, argument: str, lines: Sequence[str], result: str) -> Callable[[Any], Any]:
        exec(_compiled("\n    ".join([f"def copy({argument}):", *lines, f"return {result}"])), self._names)
        return cast(Callable[[Any], Any], self._names.pop("copy"))


@lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<sweep>", "exec")
