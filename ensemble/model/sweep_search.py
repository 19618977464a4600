"""Finds the copies of a sweep in which a text with marks becomes a given one, without making each copy."""

import re
from collections.abc import Iterator, Sequence
from itertools import count, product

from ensemble.model.sweep import Axis, Column, Numbers, filler, mark, values_at

_LONGEST_NUMBER = 62


def positions_with(axes: Sequence[Axis], marked: str, text: str) -> Iterator[int]:
    """Yields the positions of those copies, in order."""
    numbers, choices = count(), list[Sequence[int]]()
    for axis in axes:
        used = [column for column in axis if mark(next(numbers)) in marked]
        choices.append(_rows_within(used[0], text) if used else range(len(axis[0])))
    fill = filler(marked)
    if fill is None and marked != text:
        return
    for rows in product(*choices):
        position = 0
        for axis, row in zip(axes, rows, strict=True):
            position = position * len(axis[0]) + row
        if fill is None or fill(values_at(axes, position)) == text:
            yield position


def _rows_within(column: Column, text: str) -> list[int]:
    """Returns the rows whose value is a part of the text."""
    if not isinstance(column, Numbers):
        return [row for row, value in enumerate(column) if value in text]
    rows = set()
    for run in re.findall(r"-?[0-9.]+", text):
        for start in range(len(run)):
            for end in range(start + 1, min(len(run), start + _LONGEST_NUMBER) + 1):
                if (digits := run[start:end].replace(".", "")).strip("-"):
                    rows.add((int(digits) - column.first) // column.step)
    return sorted(row for row in rows if 0 <= row < column.size and column[row] in text)
