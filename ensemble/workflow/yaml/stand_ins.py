"""Stands in for all values of a sweep's column, so that an entry is compiled once for all of them."""

from collections.abc import Callable, Hashable

from msgspec.structs import replace

from ensemble.model.sweep import Column, Numbers
from ensemble.workflow.sweeps.marks import samples, word_mark


class ValuesNeeded(Exception):
    """Says that the entry has to be compiled with each value of an axis."""

    def __init__(self, axis: int) -> None:
        self.axis = axis


class StandIn(str):
    """Is a word that passes for any value of a column. Code that looks into a value has to ask it instead.

    What it is asked must depend on a number only by its sign, its length and its leading zeros, or change
    only once among the numbers that agree in these: a range answers by `samples`.
    """

    column: Column
    axis: int
    known: dict[str, "StandIn"]
    """All stand-ins of its sweep, by their words."""
    _derived: dict[Hashable, "StandIn"]

    def __new__(cls, column: Column, axis: int, known: dict[str, "StandIn"]) -> "StandIn":
        made = super().__new__(cls, word_mark(len(known)))
        made.column, made.axis, made.known, made._derived = column, axis, known, {}
        known[made] = made
        return made

    def require(self, holds: Callable[[str], object], key: Hashable = None) -> None:
        """Raises `ValuesNeeded` unless something holds for all its values. `key` says what, if not the function."""
        if (key := key or holds) not in self._derived:
            if not all(map(holds, dict.fromkeys(samples(self.column)))):
                raise ValuesNeeded(self.axis)
            self._derived[key] = self

    def mapped(self, change: Callable[[str], str], key: Hashable = None) -> "StandIn":
        """Returns the stand-in for its changed values. `key` says which change that is, if not the function."""
        if (key := key or change) not in self._derived:
            column = _changed(self.column, change)
            alike = (each for each in self.known.values() if each.axis == self.axis and each.column == column)
            self._derived[key] = next(alike, None) or StandIn(column, self.axis, self.known)
        return self._derived[key]


def _changed(column: Column, change: Callable[[str], str]) -> Column:
    if isinstance(column, Numbers):
        values = samples(column)
        changed = list(map(change, values))
        for candidate in (column, replace(column, width=1)):
            if changed == samples(candidate):
                return candidate
        return tuple(map(change, column))
    new = {value: change(value) for value in dict.fromkeys(column)}  # A table repeats many of its values.
    return tuple(map(new.__getitem__, column))
