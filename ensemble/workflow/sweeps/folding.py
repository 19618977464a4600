"""Makes sweeps of compiled tasks. What differs among them becomes columns."""

from collections.abc import Callable, Collection, Iterable, Sequence
from math import prod
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple, replace

from ensemble.model.sweep import Column, Numbers, mark
from ensemble.model.task import Sweep, SweptTasks, TaskSpec
from ensemble.workflow.after import Wanted
from ensemble.workflow.sweeps.marks import MARK, MarkedAxis, marks_in, with_marks

FEWEST_OF_MANY = 64
"""Where one entry would make many sweeps, smaller ones than this take longer than their tasks listed."""

_NO_TEXTS = frozenset({"base", "action", "role", "exec_scope", "gpu_visibility", "checkpoint_signal"})
"""The fields whose texts are choices, and cannot have marks."""
_FIRST_NEW_COLUMN = 10**9


class _Unlike(Exception):
    """Tasks differ in more than text."""


def fold(
    axes: Sequence[MarkedAxis],
    sizes: Sequence[int],
    needed: Collection[int],
    rows: Callable[[range], list[TaskSpec]],
) -> Sequence[Sweep | TaskSpec]:
    """Returns the copies of a product of axes as one sweep if they can be one, or else as several, or listed.

    `rows` makes a task for each combination of a run of axes, with marks for the other axes and the uid of its
    first copy. The run is as short as it can be, and has the `needed` axes.
    """
    whole = range(len(sizes))
    run = range(min(needed), max(needed) + 1) if needed else range(0)
    while True:
        tasks = rows(run)
        try:
            return [_sweep(tasks, axes, sizes, run)]
        except _Unlike:
            if run == whole:
                return tasks
        if prod(sizes[run.stop :]) < FEWEST_OF_MANY:
            run = whole
        elif run.start:
            run = range(run.stop)
        else:
            return [_sweep([task], axes, sizes, run) for task in tasks]


def of_texts(make: Callable[..., TaskSpec], *columns: Sequence[str]) -> Sweep:
    """Returns the sweep with a copy for each row of some columns. `make` puts a row's texts into a task as they are."""
    own = _Columns()
    model = make(*map(own.common, columns))
    return _sweep([model], [own.axis], [len(columns[0])], range(0))


def stage_tasks(parts: Iterable[Sweep | TaskSpec]) -> tuple[TaskSpec, ...] | SweptTasks:
    """Returns what a stage with these sweeps and tasks holds."""
    kept: tuple[Any, ...] = tuple(parts)
    if Sweep not in map(type, kept):
        return kept
    return SweptTasks(tuple([each if isinstance(each, Sweep) else Sweep(each) for each in kept]))


def _sweep(tasks: Sequence[TaskSpec], axes: Sequence[MarkedAxis], sizes: Sequence[int], run: range) -> Sweep:
    """Returns the sweep in which the tasks make one axis, in place of a run of axes."""
    fixed = _fixed(tasks[0])
    if any(_fixed(task) != fixed for task in tasks):
        raise _Unlike
    own = _Columns()
    model = own.model(tasks)
    kept = list(zip(axes, sizes, strict=True))
    kept[run.start : run.stop] = [(own.axis, len(tasks))] if run else []
    used = {*marks_in(model), *own.file_times.values()}
    numbers: dict[str, int] = {}
    stored: list[tuple[Column, ...]] = []
    for axis, size in kept:
        columns = {each: column for each, column in axis.items() if each in used}
        if columns or size > 1:
            # An axis that nothing uses still counts.
            for each in (columns := columns or {f"unused {len(stored)}": Numbers(0, 1, size)}):
                numbers[each] = len(numbers)
            stored.append(tuple(columns.values()))
    times = tuple((index, numbers[each]) for index, each in own.file_times.items())
    return Sweep(with_marks(model, lambda found: mark(numbers[found[0]])), tuple(stored), times)


def _fixed(task: TaskSpec) -> object:
    """Returns what the copies of a sweep have to agree in, apart from their form."""
    after = task.after and [(e.entries.items, e.at_least) if isinstance(e, Wanted) else e for e in task.after]
    return task.shape, after, task.limit, task.pool, task.colocate, task.python_env, len(task.files)


class _Columns:
    """Finds the model of some tasks, and collects the columns that it takes."""

    def __init__(self) -> None:
        self._marks: dict[tuple[str, ...], str] = {}
        self.file_times: dict[int, str] = {}

    @property
    def axis(self) -> dict[str, Column]:
        return {each: column for column, each in self._marks.items()}

    def model(self, tasks: Sequence[TaskSpec]) -> TaskSpec:
        model: TaskSpec = self.common(tasks, same=("uid", "after", "files"))
        files = []
        for index, versions in enumerate(zip(*(task.files for task in tasks), strict=True)):
            files.append(self.common(versions, same=("modified_ns",)))
            if len(set(times := tuple([str(file.modified_ns) for file in versions]))) > 1:
                self.file_times[index] = self._mark(times)
        return replace(model, files=tuple(files))

    def common(self, parts: Sequence[Any], same: Collection[str] = ()) -> Any:
        """Returns the model of the same part of each task. For the fields `same` it takes the first one's."""
        first = parts[0]
        if first == parts[-1] and parts.count(first) == len(parts):
            return first
        if all(isinstance(each, str) for each in parts):
            return self._text(parts)
        if len(set(map(type, parts))) > 1:
            raise _Unlike
        if isinstance(first, tuple):
            return tuple(map(self.common, _across(parts)))
        if not isinstance(first, Struct):
            raise _Unlike
        fields = []
        for name, own in zip(first.__struct_fields__, _across(list(map(astuple, parts))), strict=True):
            if name in _NO_TEXTS and len(set(own)) > 1:
                raise _Unlike
            fields.append(own[0] if name in same else self.common(own))
        return type(first)(*fields)

    def _text(self, texts: Sequence[str]) -> str:
        if MARK.search("\n".join(texts)):
            pieces = _across(list(map(MARK.split, texts)))
            if any(len(set(marks)) > 1 for marks in pieces[1::2]):
                raise _Unlike
            return "".join(map(self.common, pieces))
        if tuple(texts) in self._marks:
            return self._marks[tuple(texts)]
        start = _common_start(texts)
        end = _common_start([text[len(start) :][::-1] for text in texts])[::-1]
        middle = slice(len(start), -len(end) or None)
        return start + self._mark(tuple([text[middle] for text in texts])) + end

    def _mark(self, column: tuple[str, ...]) -> str:
        return self._marks.setdefault(column, mark(_FIRST_NEW_COLUMN + len(self._marks)))


def _common_start(texts: Sequence[str]) -> str:
    least, most = min(texts), max(texts)
    return next((least[:at] for at, letter in enumerate(least) if letter != most[at]), least)


def _across(rows: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
    if len(set(map(len, rows))) > 1:
        raise _Unlike
    return list(zip(*rows, strict=True))
