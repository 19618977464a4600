"""Expands a `sweep` to the values of each copy. Its size is known before any of them is made."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from fractions import Fraction
from functools import cache, partial
from itertools import chain, product
from math import floor, prod
from os.path import exists, expanduser, isdir
from pathlib import Path
from typing import Any, NamedTuple

from ensemble.model.sweep import Column, Numbers
from ensemble.model.task import Values
from ensemble.workflow import lookups
from ensemble.workflow.yaml import csvfile, globs
from ensemble.workflow.yaml.placeholders import HERE, NAME, Problem
from ensemble.workflow.yaml.template import Copy, Template
from resource_configs.errors import suggest
from resource_configs.mistakes import Location, short_repr
from resource_configs.validation import check_shell_text

MAX_TASKS = 10_000_000

_NUMBER = re.compile(r"[+-]?([0-9]{1,30})(?:\.([0-9]{1,30}))?")
_COLUMN = "\0"
"""Parts a file from a heading, in the name of a column that no placeholder uses."""
_RANGE = "{from: 1, to: 10, step: 1}"


class _Axis(NamedTuple):
    """Names that change together."""

    names: tuple[str, ...]
    size: int
    columns: tuple[Column, ...]
    at: Location
    offered: tuple[str, ...] = ()

    def rows(self) -> Iterator[tuple[str, ...]]:
        return zip(*self.columns, strict=True)


class Sweep:
    """Holds the axes of a sweep, whose product gives the values of its copies."""

    def __init__(self, axes: list[_Axis]) -> None:
        self.axes = axes
        self.names = [name for axis in axes for name in axis.names]
        self.size = prod(axis.size for axis in axes)
        self.offered = [name for axis in axes for name in axis.offered]
        self._placeholders = list(filter(NAME.fullmatch, self.names))
        self._headings = [(name, name.partition(_COLUMN)[2]) for name in self.names if _COLUMN in name]

    def own_values(self, copy: Copy) -> Values:
        """Returns the values that this sweep has given to a copy."""
        return tuple([(name, copy.values[name]) for name in self._placeholders])

    def other_columns(self, copy: Copy) -> Values:
        """Returns the cells of a copy's CSV rows that no placeholder uses, by their headings."""
        return tuple([(heading, copy.values[name]) for name, heading in self._headings])

    def copies(self, outer: Mapping[str, str]) -> Iterable[Mapping[str, str]]:
        """Returns the values of each copy. The last name changes fastest."""
        if not self.axes:
            return (outer,)
        rows = product(*(axis.rows() for axis in self.axes))
        return (dict(zip(self.names, chain(*row), strict=True), **outer) for row in rows)

    def first(self, outer: Copy) -> Copy:
        """Returns the first copy, without listing each axis as `product` would."""
        row = (column[0] for axis in self.axes for column in axis.columns)
        return Copy(dict(zip(self.names, row, strict=True), **outer.values), [*outer.offered, *self.offered])


ONCE = Sweep([])


def describe(values: Mapping[str, str], apart_from: Collection[str]) -> str:
    """Says which copy has these values, for a message."""
    own = {name: value for name, value in values.items() if name not in apart_from and _COLUMN not in name}
    lines = [name + line for name, line in own.items() if not NAME.fullmatch(name)]
    pairs = [f"{name}={short_repr(value)}" for name, value in own.items() if NAME.fullmatch(name)]
    return ", ".join([*lines, *pairs[:6]])


class Tables:
    """Reads each CSV file once, and knows which placeholders stand for the user's files."""

    def __init__(self, directory: Path, wanted: Callable[[], Collection[str]], path_names: set[str]) -> None:
        self.directory = directory
        self.path_names = path_names
        """`here`, the variables that begin with it, and the names of the globs that have been read so far."""
        self._wanted = cache(wanted)
        self._tables: dict[Path, csvfile.Table] = {}

    def read(self, path: Path) -> csvfile.Table:
        if path not in self._tables:
            self._tables[path] = csvfile.read(path, self._wanted(), MAX_TASKS)
        return self._tables[path]

    def warnings(self) -> list[str]:
        """Returns the warnings about the files that have been read."""
        return [table.warning for table in self._tables.values() if table.warning]


class SweepTemplate:
    """Holds a sweep as it is written, and resolves it for the values around it.

    A file's name, a glob and a range's bounds may have placeholders. Listed values are only text.
    """

    def __init__(self, data: object, at: Location, tables: Tables) -> None:
        self.at = at
        self.names: set[str] = set()
        """The placeholders that it depends on."""
        self._tables = tables
        self._known: dict[tuple[str | None, ...], Sweep] = {}
        if not isinstance(data, dict) or not data:
            raise Problem(at, "expected names with their values, as in `sweep: {seed: [1, 2, 3]}`.")
        self._axes = [self._axis(name, value, (*at, name)) for name, value in data.items()]

    def resolve(self, outer: Copy) -> Sweep:
        key = tuple(map(outer.values.get, self.names))
        if key not in self._known:
            axes = [make(outer) for make in self._axes]
            taken = set(outer.values)
            for axis in axes:
                for name in filter(NAME.fullmatch, axis.names):
                    if name in taken:
                        message = (
                            f"'{name}' has a value already, from `variables` or a sweep. Rename one of them."
                        )
                        raise Problem(axis.at, message)
                    taken.add(name)
            self._known[key] = Sweep(axes)
        return self._known[key]

    def _axis(self, name: str, data: object, at: Location) -> Callable[[Copy], _Axis]:
        if name == "file" and isinstance(data, str):
            return partial(self._table, self._template(data, at), at)
        if name == "zip" and isinstance(data, dict) and data:
            return partial(_zipped, [self._values(key, item, (*at, key)) for key, item in data.items()], at)
        return self._values(name, data, at)

    def _values(self, name: str, data: object, at: Location) -> Callable[[Copy], _Axis]:
        check_name(name, at)
        if isinstance(data, dict) and "glob" in data:
            for key in data.keys() - {"glob"}:
                raise Problem((*at, key), "this cannot stand beside `glob`. Remove it.")
            pattern = Template(check_value(data["glob"], at := (*at, "glob")), at, "glob")
            self.names |= pattern.names
            self._tables.path_names.add(name)
            return partial(_files, name, pattern, at)
        if isinstance(data, dict):
            for key in [key for key in data if key not in ("from", "to", "step")]:
                advice = "Names side by side in a sweep make a product." if name == "product" else ""
                advice = (
                    advice
                    or f"A range is {_RANGE}, and files are {{glob: '*.cif'}}; other values go in a list."
                )
                raise Problem((*at, key), f"unknown key. {advice}")
            return partial(_range, name, self._template({"step": "1"} | data, at), at)
        if not isinstance(data, list) or not data:
            raise Problem(at, f"expected a list of values, such as [1, 2, 3], or a range, such as {_RANGE}.")
        values = tuple([check_value(value, (*at, index)) for index, value in enumerate(data)])
        return lambda outer: _Axis((name,), len(values), (values,), at)

    def _template(self, data: object, at: Location) -> Template:
        template = Template(data, at)
        self.names |= template.names
        return template

    def _table(self, name: Template, at: Location, outer: Copy) -> _Axis:
        written = str(self._tables.directory / expanduser(name.fill(outer)))
        lookups.current.note_table(written)
        path = Path(lookups.current.readable(written))
        if not exists(path) or isdir(path):
            nearby = [each.name for each in path.parent.glob("*.[ct]sv")] if isdir(path.parent) else []
            advice = suggest(path.name, nearby) if nearby else "Give its path from this file's directory."
            raise Problem(at, f"there is no file {path}. {advice}")
        table = self._tables.read(path)
        # The row's line and its other cells go along under names that no placeholder can have.
        names = (*table.names, f"{path}:", *(f"{path}{_COLUMN}{heading}" for heading in table.headings))
        return _Axis(names, len(table.columns[0]), table.columns, at, table.others)


def check_name(name: str, at: Location) -> None:
    if not NAME.fullmatch(name):
        raise Problem(
            at, f"{name!r} cannot name a placeholder. Use letters, digits, _ and -, and a letter first."
        )


def check_value(value: object, at: Location) -> str:
    if value is None:
        raise Problem(at, "there is no value here. Give one, or write '' for empty text.")
    if not isinstance(value, str):
        raise Problem(at, f"expected one value, not {short_repr(value)}. If that is text, put it in quotes.")
    try:
        return check_shell_text(value)
    except ValueError as error:
        raise Problem(at, f"{error}.") from None


def _zipped(members: list[Callable[[Copy], _Axis]], at: Location, outer: Copy) -> _Axis:
    first, *others = axes = [make(outer) for make in members]
    for axis in others:
        if axis.size != first.size:
            message = f"it has {axis.size:,} value(s), and '{first.names[0]}' has {first.size:,}."
            raise Problem(axis.at, f"{message} Lists under `zip` must be equally long.")
    names, columns = tuple(axis.names[0] for axis in axes), tuple(axis.columns[0] for axis in axes)
    return _Axis(names, first.size, columns, at)


def _files(name: str, pattern: Template, at: Location, outer: Copy) -> _Axis:
    found = tuple(
        [check_value(path, at) for path in globs.matches(pattern.fill(outer), outer.values[HERE], at)]
    )
    return _Axis((name,), len(found), (found,), at)


def _range(name: str, template: Template, at: Location, outer: Copy) -> _Axis:
    given: dict[str, Any] = template.fill(outer)
    start, _, stride = (_number(given.get(key), (*at, key)) for key in ("from", "to", "step"))
    # In whole units of the last decimal place, so that 0.1 + 0.2 is 0.3.
    places = max(len(start[2] or ""), len(stride[2] or ""))
    first, last, step = (Fraction(given[key].strip()) * 10**places for key in ("from", "to", "step"))
    if step == 0 or (size := floor((last - first) / step) + 1) < 1:
        message = f"steps of {given['step']} do not lead from {given['from']} to {given['to']}."
        raise Problem(at, f"{message} Change `step`; it is negative for a falling range.")
    width = len(start[1]) if start[1].startswith("0") else 1
    return _Axis((name,), size, (Numbers(int(first), int(step), size, width, places),), at)


def _number(text: object, at: Location) -> re.Match[str]:
    if text is None:
        raise Problem(at, f"a range needs this key, as in {_RANGE}.")
    if not (found := isinstance(text, str) and _NUMBER.fullmatch(text.strip())):
        raise Problem(at, f"expected a number, such as 10 or 0.25, not {short_repr(text)}.")
    return found
