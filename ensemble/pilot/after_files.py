"""Writes the files that `$ENSEMBLE_AFTER` names: tables of the tasks that others come after.

All tasks with the same `after` share one file. Its name follows from its content, so no node can have an older
file of that name in its cache.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from ensemble.journal.listing import Listing, first_index
from ensemble.journal.members import objects_of, parts_of, sweep_with
from ensemble.journal.state import SessionState
from ensemble.journal.swept import SweepState
from ensemble.journal.task_state import TaskState
from ensemble.pilot.writers import Writers
from ensemble.session.directory import Session
from ensemble.session.result_table import ResultTable

_NEEDS_QUOTES = re.compile(r'[,"\r\n]').search


@dataclass(slots=True, eq=False)
class _File:
    groups: tuple[str, ...]
    tasks: Listing
    sources: list[object]
    """The objects that its rows were made from. A change of a task replaces one of them."""
    checked_at: int
    """How many requests had been answered when it was last found to be up to date."""
    path: str = ""
    """Empty until it has been written."""
    waiting: list[Callable[[Exception | None], None]] = field(default_factory=list)


class AfterFiles:
    """Knows the file for each `after`, and has threads write those that are missing or outdated."""

    subject = "the file for $ENSEMBLE_AFTER"

    def __init__(self, session: Session, state: SessionState) -> None:
        self._session, self._state = session, state
        self._files: dict[tuple[str, ...], _File] = {}
        self._written: set[str] = set()
        self._writers = Writers()

    def follow(self, state: SessionState) -> None:
        """Takes the tasks from another state of the same session from now on."""
        self._state, self._files = state, {}

    def path(self, task: TaskState) -> str | None:
        """Returns the task's file: empty if it gets none, and None if that has yet to be written."""
        if not (groups := _groups(task)):
            return ""
        return file.path or None if (file := self._current(groups)) else None

    def is_ready(self, task: TaskState) -> bool:
        """Returns False if the task has to wait for `write`."""
        return self.path(task) is not None

    def write(self, task: TaskState, then: Callable[[Exception | None], None]) -> None:
        """Has the task's file written, and later calls `then` in the loop, with what has gone wrong, if anything."""
        groups = _groups(task)
        if (file := self._current(groups)) is None:
            parts, answered = self._members(groups), self._state.requests_answered
            file = self._files[groups] = _File(groups, Listing(parts), _sources(parts), answered)
            self._writers.submit(partial(self._write, file.tasks), partial(self._on_written, file))
        file.waiting.append(then)

    def _current(self, groups: tuple[str, ...]) -> _File | None:
        # Tasks that have ended change only by a request, so M tasks need not each look at all N.
        if (file := self._files.get(groups)) and file.checked_at != self._state.requests_answered:
            if _sources(self._members(groups)) != file.sources:
                del self._files[groups]
                return None
            file.checked_at = self._state.requests_answered
        return file

    def _members(self, groups: Iterable[str]) -> list[TaskState | SweepState]:
        state = self._state
        parts = [part for group in groups for part in parts_of(group, state)]
        sweeps = {part.sweep for part in parts if not isinstance(part, str)}
        uids = {uid for uid in parts if isinstance(uid, str) and sweep_with(uid, state) not in sweeps}
        found: list[TaskState | SweepState] = [*sweeps, *filter(None, map(state.tasks.get, uids))]
        return sorted(found, key=first_index)

    def _write(self, tasks: Listing) -> str:
        table = ResultTable(tasks, str(self._session.shared))
        rows = table.plain_rows()
        data = "".join([_line(table.columns), *map(_line, rows)]).encode(errors="surrogateescape")
        path = f"{self._session.after_files}/{hashlib.sha256(data).hexdigest()[:20]}.csv"
        if path not in self._written:
            _write_read_only(path, data)
            self._written.add(path)
        return path

    def _on_written(self, file: _File, outcome: str | Exception) -> None:
        if isinstance(outcome, str):
            file.path = outcome
        elif self._files.get(file.groups) is file:
            del self._files[file.groups]
        waiting, file.waiting = file.waiting, []
        for then in waiting:
            then(None if isinstance(outcome, str) else outcome)


def _groups(task: TaskState) -> tuple[str, ...]:
    return tuple(sorted({each.group for each in task.spec.after if not each.implied}))


def _sources(parts: Iterable[TaskState | SweepState]) -> list[object]:
    found: list[object] = []
    for part in parts:
        if isinstance(part, SweepState):  # A copy has to get an object before it can change.
            found += part, *_sources((part.rest, *objects_of(part)))
        else:
            found += part, part.spec, part.stage.pipeline.spec.other_columns, part.end, part.ended
    return found


def _line(cells: Sequence[str]) -> str:
    if not _NEEDS_QUOTES("".join(cells)):
        return ",".join(cells) + "\n"
    # Before Python 3.13, `csv` leaves a lone carriage return unquoted.
    return (
        ",".join(['"{}"'.format(cell.replace('"', '""')) if _NEEDS_QUOTES(cell) else cell for cell in cells])
        + "\n"
    )


def _write_read_only(path: str, data: bytes) -> None:
    """Writes a file that appears whole. It is not synced, since each job writes its own anew."""
    temporary = f"{path}.{os.urandom(4).hex()}"
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        descriptor = os.open(temporary, flags, 0o444)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(temporary, flags, 0o444)
    try:
        with open(descriptor, "wb") as stream:
            stream.write(data)
        os.replace(temporary, path)
    except OSError:
        os.unlink(temporary)
        raise
