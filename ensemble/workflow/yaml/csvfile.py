"""Reads a table of cases, as people and spreadsheets save it.

Python's `csv` does not say whether a cell was quoted, and that decides whether its blanks count.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from ensemble.text import shorten
from resource_configs.errors import ConfigError
from resource_configs.mistakes import short_repr
from resource_configs.regexes import regex
from resource_configs.textfile import read_text

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_ROWS_TO_HEADER = 100
_MOST_OTHER_COLUMNS = 50
_LONGEST_OTHER_CELL = 200
_LINES_NAMED = 20
_BLANKS = " \t\u00a0"
_DECIMAL_COMMA = regex(r"[+-]?[0-9][0-9. ]*,[0-9]+(?:[eE][+-]?[0-9]+)?")
_NUMBER = regex(r"[+-]?[0-9.][0-9.,]*(?:[eEdD][+-]?[0-9]+)?")
_TOTAL = regex(r"(?:grand |sub)?totals?:?|sum:?|mean:?|average:?", re.IGNORECASE)
_NO_CASE = 'Remove it; or, if it is a case, put "quotes" around its first cell.'


class Table(NamedTuple):
    names: tuple[str, ...]
    """The placeholders that its columns serve."""
    columns: tuple[tuple[str, ...], ...]
    """One for each name, then the rows' lines, and then one for each of the `headings`."""
    others: tuple[str, ...]
    """What the remaining columns would be called."""
    headings: tuple[str, ...]
    """Those of the remaining columns that are kept for the table of results, as they are written."""
    warning: str
    """Empty, unless rows seem to be commented out."""


class _Quoted(str):
    __slots__ = ()


_Row = tuple[int, list[str]]


def read(path: Path, wanted: Collection[str], most_rows: int) -> Table:
    """Reads a CSV file.

    `wanted` are the names of all placeholders. They find the header, and the columns worth keeping.
    """
    text = read_text(path)
    text = re.sub(r"(?m)^```\w*$", "", text) if text.startswith("```") else text  # Copied from Markdown.
    if text.count("\n") > most_rows + _ROWS_TO_HEADER:
        raise ConfigError(f"{path}: the file has over {most_rows:,} lines. Split it into several runs.")
    separator, header_line = _find_header(path, text, wanted)
    rows = (row for row in _rows(path, text, separator) if row[0] >= header_line)
    header = next(rows)[1]
    columns = _columns(f"{path}:{header_line}", header, wanted)
    width, indexes = _width(header), list(columns.values())
    remaining = {str(cell): i for i, cell in enumerate(header) if cell and i not in indexes}
    headings = dict(islice(remaining.items(), _MOST_OTHER_COLUMNS))
    first_rows = list(islice(rows, 10))
    _refuse_units(path, first_rows, width)
    kept, lines, commented = [], [], []
    for line, cells in chain(first_rows, rows):
        if cells == header:
            raise ConfigError(f"{path}:{line}: this repeats the header. Remove the line.")
        is_misshapen = len(cells) != width and (len(cells) < width or any(cells[width:]))
        if _looks_commented(cells):
            if is_misshapen:
                raise ConfigError(
                    f"{path}:{line}: this looks like a comment, and a CSV file has none. Remove it."
                )
            commented.append(line)
        if is_misshapen:
            raise ConfigError(
                f"{path}:{line}: this row has {_width(cells) if len(cells) > width else len(cells)} cell(s), "
                f"and the header in line {header_line} has {width}. Give each column one, separated by "
                f'{_SEPARATORS[separator]}; put "quotes" around a value that has {_SEPARATORS[separator]}.'
            )
        if separator != "," and "," in "".join(cells):
            _refuse_decimal_commas(f"{path}:{line}", [cells[index] for index in indexes])
        kept.append(cells)
        lines.append(str(line))
    if not kept:
        raise ConfigError(
            f"{path}:{header_line}: there are no rows below this header. Add one for each case."
        )
    _refuse_totals(f"{path}:{line}", cells[:width])
    others = tuple(_folded(cell) for index, cell in enumerate(header) if cell and index not in indexes)
    short_headings = tuple(shorten(each, _LONGEST_OTHER_CELL) for each in headings)
    warning = _comment_warning(path, commented) if commented else ""
    used, unused = (
        [tuple(map(str, map(itemgetter(i), kept))) for i in each] for each in (indexes, headings.values())
    )
    return Table(
        tuple(columns), (*used, tuple(lines), *map(_shortened, unused)), others, short_headings, warning
    )


def _shortened(cells: tuple[str, ...]) -> tuple[str, ...]:
    if max(map(len, cells)) <= _LONGEST_OTHER_CELL:
        return cells
    return tuple([shorten(cell, _LONGEST_OTHER_CELL) for cell in cells])


def _looks_commented(cells: Sequence[str]) -> bool:
    return cells[0].startswith("#") and not isinstance(cells[0], _Quoted)


def _comment_warning(path: Path, lines: Sequence[int]) -> str:
    named = ", ".join(map(str, lines[:_LINES_NAMED]))
    if len(lines) > _LINES_NAMED:
        named += f" and {len(lines) - _LINES_NAMED:,} more"
    which = (
        f"lines {named} begin with #, and run" if len(lines) > 1 else f"line {named} begins with #, and runs"
    )
    return (
        f"{path}:{lines[0]}: {which} like any other row, since a CSV file has no comments. Remove what is not to "
        'run; or, if it is a case, put "quotes" around its first cell.'
    )


def _refuse_units(path: Path, rows: Sequence[_Row], width: int) -> None:
    if len(rows) < 2 or any(len(cells) < width for _, cells in rows):
        return
    (line, first), *others = rows
    if any(isinstance(cell, _Quoted) or _NUMBER.fullmatch(cell) for cell in first):
        return
    above_numbers = [
        first[i] for i in range(width) if first[i] and all(_NUMBER.fullmatch(row[i]) for _, row in others)
    ]
    # One word above numbers may well be a case, such as `auto`; a gap or brackets beside it say otherwise.
    if len(above_numbers) > 1 or any(cell[0] in "[(" or not first[0] for cell in above_numbers):
        raise ConfigError(f"{path}:{line}: this looks like a row of units. {_NO_CASE}")


def _refuse_totals(place: str, last: Sequence[str]) -> None:
    label = next(filter(None, last), "")
    if (
        _TOTAL.fullmatch(label)
        and not isinstance(label, _Quoted)
        and (not all(last) or label.lower() == "total")
    ):
        raise ConfigError(f"{place}: this looks like a row of totals. {_NO_CASE}")


def _refuse_decimal_commas(place: str, values: Sequence[str]) -> None:
    for value in values:
        if "," in value and not isinstance(value, _Quoted) and _DECIMAL_COMMA.fullmatch(value):
            raise ConfigError(
                f"{place}: {value} looks like a number with a decimal comma, which few programs read. "
                f'Write it with a point, or as "{value}" to keep the comma.'
            )


def _folded(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def _width(cells: Sequence[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)


def _find_header(path: Path, text: str, wanted: Collection[str]) -> tuple[str, int]:
    """Returns the separator and the header's line.

    The header is the first row that names the most placeholders; failing that, the first that is as wide as
    most are.
    """
    folded = {_folded(name) for name in wanted}
    candidates = []
    for separator in _SEPARATORS:
        rows: list[_Row] = []
        with suppress(ConfigError):  # With the wrong separator, quotes seem misplaced.
            rows.extend(islice(_rows(path, text, separator), _ROWS_TO_HEADER))
        for index, (line, cells) in enumerate(rows):
            named = len(folded & {_folded(cell) for cell in cells})
            below = [len(other) for _, other in rows[index + 1 : index + 6]]
            fits = below.count(len(cells)) * 2 > len(below)
            # NumPy writes a header behind `#`, but above another header such a line is an old one.
            is_current = named > 0 and not _looks_commented(cells)
            candidates.append(((named, fits, is_current, len(cells) > 1, all(cells), -line), separator, line))
    if not candidates:
        next(_rows(path, text, ","), None)
        raise ConfigError(f"{path}: the file is empty. Give it a header, and a row for each case.")
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _columns(place: str, header: Sequence[str], wanted: Collection[str]) -> dict[str, int]:
    """Returns the index of each placeholder's column.

    Letter case and punctuation count only between columns, or placeholders, that differ in nothing else.
    """
    loose: dict[str, list[int]] = {}
    for index, cell in enumerate(header):
        if cell not in wanted:
            loose.setdefault(_folded(cell), []).append(index)
    columns = {}
    for name in sorted(wanted):
        found = [i for i, cell in enumerate(header) if cell == name] or loose.get(_folded(name), [])
        if len(found) > 1:
            raise ConfigError(
                f"{place}: columns {found[0] + 1} and {found[1] + 1} both go by the name '{name}'. Rename one."
            )
        if found:
            columns[name] = found[0]
    return dict(sorted(columns.items(), key=lambda column: column[1]))


def _rows(path: Path, text: str, separator: str) -> Iterator[_Row]:
    """Yields the rows that are not blank, each with the line that it starts in."""
    blanks = _BLANKS.replace(separator, "")
    mark = re.escape(separator)
    cell = re.compile(
        rf'[{blanks}]*(?:"([^"]*(?:""[^"]*)*)"[{blanks}]*|([^"{blanks}{mark}\n][^{mark}\n]*|))({mark}|\n|\Z)'
    )
    at, line = 0, 1
    while at < len(text):
        start, end = at, text.find("\n", at)
        whole = text[at:] if end < 0 else text[at:end]
        if '"' not in whole:
            at, line = at + len(whole) + 1, line + 1
            if any(cells := [each.strip(blanks) for each in whole.split(separator)]):
                yield line - 1, cells
            continue
        cells, ending = [], separator
        while ending == separator:
            if not (found := cell.match(text, at)):
                raise ConfigError(
                    f"{path}:{line}: the quotes in {short_repr(whole)} do not pair up. Put them around a "
                    'whole cell, and write "" for one inside it.'
                )
            quoted, bare, ending = found.groups()
            cells.append(bare.rstrip(blanks) if quoted is None else _Quoted(quoted.replace('""', '"')))
            at = found.end()
        if any(cells) or (len(cells) == 1 and isinstance(cells[0], _Quoted)):
            yield line, cells
        line += text.count("\n", start, at)
