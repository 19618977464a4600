"""Lays a graph out in columns, so that arrows run to the right and pass between the boxes."""

from collections.abc import Mapping, Sequence
from statistics import mean
from typing import NamedTuple

WIDTH, HEIGHT = 204, 94
_ACROSS, _BETWEEN, _LANE = 34, 12, 8

Point = tuple[float, float]
_Item = tuple[int, int]
"""A box or a lane for the arrows that leave it, by the box's number and the column."""


class Layout(NamedTuple):
    corners: dict[int, Point]
    """The top left corner of each box."""
    arrows: list[list[Point]]
    """Each leads from a box to a later one. It bends between its first two points, runs straight, and so on."""
    width: float
    height: float


def lay_out(after: Mapping[int, Sequence[int]]) -> Layout:
    """Places the boxes, of which each comes `after` some. An arrow that would close a cycle is left out."""
    column_of = _columns(after)
    edges = [(first, then) for then in after for first in after[then] if column_of[first] < column_of[then]]
    sources: dict[_Item, list[_Item]] = {(box, column_of[box]): [] for box in after}
    for first, then in edges:
        for column in range(column_of[first] + 1, column_of[then]):
            sources[first, column] = [(first, column - 1)]
        sources[then, column_of[then]].append((first, column_of[then] - 1))
    middles: dict[_Item, float] = {}
    columns, height = max(column_of.values()) + 1, 0.0
    for column in range(columns):
        wanted = {
            item: mean(middles[each] for each in before) if before else 0
            for item, before in sources.items()
            if item[1] == column
        }
        top = 0.0
        for item in sorted(wanted, key=lambda item: (wanted[item], column_of[item[0]] != column)):
            size = HEIGHT if column_of[item[0]] == column else _LANE
            middles[item] = top + size / 2
            top += size + _BETWEEN
        height = max(height, top - _BETWEEN)

    def left(column: int) -> float:
        return column * (WIDTH + _ACROSS)

    arrows = []
    for first, then in edges:
        points = [(left(column_of[first]) + WIDTH, middles[first, column_of[first]])]
        for column in range(column_of[first] + 1, column_of[then]):
            points += (left(column), middles[first, column]), (left(column) + WIDTH, middles[first, column])
        arrows.append([*points, (left(column_of[then]), middles[then, column_of[then]])])
    corners = {box: (left(column), middles[box, column] - HEIGHT / 2) for box, column in column_of.items()}
    return Layout(corners, arrows, left(columns) - _ACROSS, height)


def _columns(after: Mapping[int, Sequence[int]]) -> dict[int, int]:
    columns: dict[int, int] = {}
    while left := [box for box in after if box not in columns]:
        free = (box for box in left if all(each in columns or each == box for each in after[box]))
        box = next(free, left[0])
        columns[box] = 1 + max((columns[each] for each in after[box] if each in columns), default=-1)
    return columns
