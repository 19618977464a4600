"""Holds the values of a sweep in columns, and makes each copy of a model from them.

A model is any nest of structs and tuples. Where one of its texts has `mark(n)`, a copy has its value of column `n`.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import astuple

T = TypeVar("T")

_MARK = re.compile("\0([0-9]+)\0")


def mark(column: int) -> str:
    """Returns what stands for a column in a model's text. No text of a user has a NUL."""
    return f"\0{column}\0"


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


def filler(model: T) -> Callable[[Sequence[str]], T] | None:
    """Returns a function from the columns' values to a copy, or None if the model has no mark.

    The parts without marks are the model's own objects in every copy.
    """
    if isinstance(model, str):
        text = _MARK.sub(r"{\1}", model.replace("{", "{{").replace("}", "}}"))
        return (lambda values: text.format(*values)) if "\0" in model else None  # type: ignore[return-value]
    if not isinstance(model, Struct | tuple):
        return None
    parts: list[Any] = list(astuple(model) if isinstance(model, Struct) else model)
    marked = [(at, fill) for at, part in enumerate(parts) if (fill := filler(part))]
    kind: Any = type(model)

    def make(values: Sequence[str]) -> Any:
        own = parts.copy()
        for at, fill in marked:
            own[at] = fill(values)
        return tuple(own) if kind is tuple else kind(*own)

    return make if marked else None
