"""Gives the page the table of results, in columns."""

import re
from collections import Counter
from collections.abc import Sequence
from math import isfinite
from typing import Any

from ensemble.journal.task_state import TaskState
from ensemble.model.numbers import number_or_text
from ensemble.model.results import Value
from ensemble.session.result_table import ResultTable
from ensemble.text import shorten
from ensemble.views.report.findings.entries import Entries
from ensemble.views.report.wording import one_line

_MOST_CELLS = 2_000_000
_FEWEST_COLUMNS = 20
_LARGEST_EXACT = 2**53
_NAME_OF_A_REPEAT = re.compile(r"seed|^(rep|repeat|replica|replicate|repetition|run|trial|sample)s?$", re.I)


def gather(tasks: Sequence[TaskState], entries: Entries, shared: str) -> dict[str, Any] | None:
    """Returns the columns for those of the workflow's `tasks` that have values or results, if any has."""
    numbers = [
        number
        for number, task in enumerate(tasks)
        if task.spec.values or task.spec.results or task.end.results or task.spec.metadata
    ]
    listed = [tasks[number] for number in numbers]
    table = ResultTable(listed, shared)
    if not (table.input_columns or table.result_columns):
        return None
    room = max(_FEWEST_COLUMNS, _MOST_CELLS // len(listed))
    results = table.result_columns[: max(room // 2, room - len(table.input_columns))]
    inputs = table.input_columns[: room - len(results)]
    wanted = [table.columns.index(name) for name in (*inputs, *results, "seconds")]
    columns = list(zip(*([row[at] for at in wanted] for row in table.written_rows()), strict=True))
    data = {
        "tasks": numbers,
        "inputs": [_input(name, cells) for name, cells in zip(inputs, columns, strict=False)],
        "outputs": [
            {"name": one_line(name), "cells": list(map(_cell, cells))}
            for name, cells in zip((*results, "seconds"), columns[len(inputs) :], strict=True)
        ],
        "columnsLeftOut": len(table.input_columns) + len(table.result_columns) - len(inputs) - len(results),
    }
    # The entry with the most results says the most, and one task alone makes no plot.
    sizes = Counter(entries.of[task] for task in listed if task.end.results) or Counter(
        entries.of[task] for task in listed
    )
    entry, size = sizes.most_common(1)[0]
    return data | {"firstEntry": entry.number if size > 1 else -1}


def _input(name: str, cells: Sequence[Value]) -> dict[str, Any]:
    """Describes a sweep's value or metadata by its different values, in order, and each task's place among them."""
    texts = [None if cell is None else _text(cell) for cell in cells]
    found = [text for text in dict.fromkeys(texts) if text is not None]
    as_numbers = {text: _number(text) for text in found}
    is_numeric = None not in as_numbers.values()
    levels = sorted(found, key=lambda text: as_numbers[text] or 0) if is_numeric else found
    code_of: dict[str | None, int] = {text: code for code, text in enumerate(levels)}
    return {
        "name": one_line(name),
        "levels": [one_line(shorten(text, 200)) for text in levels],
        "numbers": [as_numbers[text] for text in levels] if is_numeric else None,
        "codes": [code_of.get(text, -1) for text in texts],
        "isRepeat": bool(_NAME_OF_A_REPEAT.search(name)),
    }


def _number(text: str) -> float | None:
    """Returns the number at which a value is plotted. That of `007` is 7."""
    number = number_or_text(text.lstrip("0") or "0" if text.isdecimal() else text)
    return None if isinstance(number, str) else number


def _text(cell: Value) -> str:
    return str(cell).lower() if isinstance(cell, bool) else str(cell)


def _cell(value: Value) -> float | str | None:
    """Returns a result as a number, or as text where the page's numbers could not hold it."""
    if value is None or (type(value) is float and isfinite(value)):
        return value
    return value if type(value) is int and abs(value) <= _LARGEST_EXACT else one_line(_text(value))
