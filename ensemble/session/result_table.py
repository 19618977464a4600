"""Lays out tasks as the table of results: one row a task, with its sweep values, its metadata and its results."""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache

from ensemble.journal.task_state import TaskState
from ensemble.model.numbers import is_padded, number_or_text
from ensemble.model.results import Value

_FIRST_COLUMNS = ("path", "state", "seconds", "sandbox")


class ResultTable:
    """Holds the columns that some tasks have between them, and makes their rows."""

    def __init__(self, tasks: Iterable[TaskState], shared: str) -> None:
        """It walks the `tasks` now, and again for the rows."""
        self._tasks, self._shared = tasks, shared
        values: dict[str, None] = {}
        metadata: dict[str, object] = {}
        results: dict[str, object] = {}
        self._padded: set[tuple[str, int]] = set()
        """The widths to which zeros pad a sweep's values, by name. Beside 099, 100 is a label too."""
        for task in tasks:
            for name, text in task.table_values:
                values[name] = None
                if text[:1] == "0" and is_padded(text):
                    self._padded.add((name, len(text)))
            metadata |= _flat_metadata(task.spec.metadata)
            if task.spec.results or task.end.results:
                results |= task.result_values
        self._values, self._metadata, self._results = list(values), list(metadata), list(results)
        self.columns = _unique_names({"values.": values, "metadata.": metadata, "results.": results})
        first_result = len(self.columns) - len(results)
        self.input_columns = self.columns[len(_FIRST_COLUMNS) : first_result]
        """Those of sweeps and of metadata."""
        self.result_columns = self.columns[first_result:]

    def rows(self) -> Iterator[list[Value]]:
        """Yields each task's cells, with None for what it does not have."""
        return map(self._typed_row, self._tasks)

    def text_rows(self) -> Iterator[list[tuple[str, bool]]]:
        """Yields each task's cells as text, each with whether it is a number. A sweep's values are as written."""
        start = len(_FIRST_COLUMNS)
        for task in self._tasks:
            cells = [(_as_text(value), isinstance(value, int | float)) for value in self._typed_row(task)]
            written = dict(task.table_values)
            for position, name in enumerate(self._values, start):
                cells[position] = written.get(name, ""), cells[position][1]
            yield cells

    def plain_rows(self) -> Iterator[list[str]]:
        """Yields the text of `text_rows` alone, which spares telling the numbers from the rest."""
        for row in self.written_rows():
            yield [value if isinstance(value, str) else _as_text(value) for value in row]

    def written_rows(self) -> Iterator[list[Value]]:
        """Yields the `rows` with a sweep's values as they are written."""
        return (self._row(task, dict(task.table_values)) for task in self._tasks)

    def _typed_row(self, task: TaskState) -> list[Value]:
        return self._row(task, {name: self._typed(name, text) for name, text in task.table_values})

    def _typed(self, name: str, text: str) -> Value:
        return text if (name, len(text)) in self._padded else _cached_number_or_text(text)

    def _row(self, task: TaskState, values: Mapping[str, Value]) -> list[Value]:
        seconds = task.run_seconds
        return [
            task.path,
            task.state.value,
            None if seconds is None else round(seconds, 3),
            task.sandbox(self._shared),
            *map(values.get, self._values),
            *map(_flat_metadata(task.spec.metadata).get, self._metadata),
            *(map(task.result_values.get, self._results) if self._results else ()),
        ]


_cached_number_or_text = lru_cache(maxsize=4096)(number_or_text)


def _unique_names(names_by_prefix: Mapping[str, Iterable[str]]) -> list[str]:
    columns = dict.fromkeys(_FIRST_COLUMNS)
    for prefix, names in names_by_prefix.items():
        for name in names:
            column = name
            while column in columns:
                column = prefix + column
            columns[column] = None
    return list(columns)


@lru_cache(maxsize=256)
def _flat_metadata(stored: str) -> Mapping[str, Value]:
    return dict(_flat(json.loads(stored), "")) if stored else {}


def _flat(data: Mapping[str, object], prefix: str) -> Iterator[tuple[str, Value]]:
    """Yields the values of nested objects under dotted names, and a list as its JSON."""
    for name, value in data.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        elif value is None or isinstance(value, str | int | float):
            yield prefix + name, value
        else:
            yield prefix + name, json.dumps(value, ensure_ascii=False)


def _as_text(value: Value) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    return "" if value is None else str(value)
