"""Gives the table of results: as text, CSV or JSON for `ensemble results`, and as a list for Python."""

import csv
import gc
import io
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from operator import attrgetter

import msgspec

from ensemble.journal.listing import Listing
from ensemble.journal.task_state import TaskState
from ensemble.model.results import Value
from ensemble.session import store
from ensemble.session.directory import Session
from ensemble.session.result_table import ResultTable
from ensemble.text import count, printable, shorten
from ensemble.views import phrases, selection
from ensemble.views.observer import Observer, briefly
from ensemble.views.spreadsheet import text_cell

_ROWS_A_PIECE = 500
_NOTES_SHOWN = 10
_WIDEST_CELL = 60


def results(session: str | os.PathLike[str], task: str | None = None) -> list[dict[str, Value]]:
    """Returns a session's table of results as one flat dict a task, as `pandas.DataFrame` takes it.

    `session` is a path, a name or "last". `task` selects some tasks, as it does for `ensemble results`.
    """
    was_frozen = gc.get_freeze_count()
    try:
        found = store.find(os.fspath(session))
        table = ResultTable(chosen_tasks(found, task), str(found.shared))
        return [dict(zip(table.columns, row, strict=True)) for row in table.rows()]
    finally:
        if not was_frozen:
            # Reading freezes all objects, and those of a notebook have to be collected one day.
            gc.unfreeze()


def chosen_tasks(session: Session, name: str | None) -> Listing:
    """Returns the tasks that `name` selects, or all, in the order of the workflow."""
    if not name:
        return Listing.of_all(Observer(session, packs_copies=True).state)
    tasks = briefly(session, lambda observer: selection.select(observer.state, name))
    return Listing(sorted(tasks, key=attrgetter("index")))


def as_json(table: ResultTable) -> Iterator[bytes]:
    """Yields the JSON in pieces. It has null for a number that is not finite."""
    rows, separator = table.rows(), b""
    yield b"["
    while piece := [dict(zip(table.columns, row, strict=True)) for row in islice(rows, _ROWS_A_PIECE)]:
        yield separator + msgspec.json.encode(piece)[1:-1]
        separator = b","
    yield b"]\n"


def as_csv(table: ResultTable) -> Iterator[bytes]:
    piece, rows = io.StringIO(), table.text_rows()
    writer = csv.writer(piece, lineterminator="\n")
    writer.writerow(map(text_cell, table.columns))
    while piece.tell():
        yield piece.getvalue().encode(errors="backslashreplace")
        piece.seek(0)
        piece.truncate()
        for row in islice(rows, _ROWS_A_PIECE):
            writer.writerow(
                [text.removeprefix("+") if is_number else text_cell(text) for text, is_number in row]
            )


def as_text(table: ResultTable) -> str:
    here = phrases.short_path
    rows = [list(map(_cell, table.columns))]
    for (path, _), (state, _), (seconds, _), (sandbox, _), *others in table.text_rows():
        rows.append(
            [_one_line(path), state, seconds, _one_line(here(sandbox)), *(_cell(text) for text, _ in others)]
        )
    return "\n".join(phrases.table(rows))


def notes(tasks: Iterable[TaskState]) -> list[str]:
    """Returns why values are empty, each reason once."""
    times: Counter[str] = Counter()
    examples: dict[str, TaskState] = {}
    for task in tasks:
        for note in task.result_notes:
            times[note] += 1
            examples.setdefault(note, task)
    lines = []
    for note, number in times.most_common(_NOTES_SHOWN):
        others = f" and {count(number - 1, 'other task')}" if number > 1 else ""
        lines.append(_one_line(f"note: {examples[note].path}{others}: {shorten(note, 300)}."))
    if more := len(times) - len(lines):
        lines.append(f"note: ... and {more:,} more; `ensemble inspect --json` has all.")
    return lines


def _cell(text: str) -> str:
    return shorten(_one_line(text), _WIDEST_CELL)


def _one_line(text: str) -> str:
    return text if text.isprintable() else printable(text).replace("\n", "\\n").replace("\t", "\\t")
