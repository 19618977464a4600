"""Walks over the tasks of a stage, and makes only those copies of a sweep that a pass can tell apart."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, product, repeat
from math import prod

from msgspec.structs import replace

from ensemble.exceptions import Refused
from ensemble.model.shape import Shape
from ensemble.model.sweep import Column, Numbers, filler
from ensemble.model.task import PipelineSpec, StageSpec, Sweep, SweptTasks, TaskSpec
from ensemble.workflow.sweeps.folding import fold, stage_tasks
from ensemble.workflow.sweeps.marks import Marks, marked_axes, marks_in

Decisive = Callable[[Sweep], object]
"""Gives the parts of a sweep's model whose values a pass depends on, or `EACH_COPY`."""
EACH_COPY = object()

_FEW_KINDS = 1000
_DIGITS = re.compile("[0-9]+")


def marks_of(sweep: Sweep) -> Marks:
    return Marks(marked_axes(sweep.axes))


def sweeps_of(stage: StageSpec) -> Iterable[Sweep | TaskSpec]:
    """Returns a stage's sweeps, and between them the tasks that are in none."""
    if isinstance(stage.tasks, SweptTasks):
        return [sweep if sweep.axes else sweep.model for sweep in stage.tasks.sweeps]
    return stage.tasks


def models(stage: StageSpec) -> Iterable[tuple[TaskSpec, int]]:
    """Returns a stage's tasks and models, each with the number of its copies. Their texts may have marks."""
    if isinstance(stage.tasks, SweptTasks):
        return [(sweep.model, sweep.size) for sweep in stage.tasks.sweeps]
    return zip(stage.tasks, repeat(1))


def all_models(pipelines: Iterable[PipelineSpec]) -> Iterator[tuple[TaskSpec, int]]:
    return chain.from_iterable(models(stage) for pipeline in pipelines for stage in pipeline.stages)


def shape_counts(tasks: Iterable[tuple[TaskSpec, int]]) -> Counter[Shape]:
    """Returns how many tasks have each shape, given the models with their numbers of copies."""
    counts: Counter[Shape] = Counter()
    for task, copies in tasks:
        counts[task.shape] += copies
    return counts


def differing(stage: StageSpec, decisive: Decisive = lambda sweep: ()) -> Iterator[TaskSpec]:
    """Yields a stage's tasks, without the copies that are sure to equal an earlier one in what is `decisive`."""
    for each in sweeps_of(stage):
        if isinstance(each, TaskSpec):
            yield each
        else:
            yield from differing_copies(each, decisive(each))


def differing_copies(sweep: Sweep, part: object) -> Iterator[TaskSpec]:
    """Yields the first copy with each combination of the rows that a part of the model has marks of."""
    return map(sweep.copy, _positions(sweep, _axes_in(sweep, part)))


def rewritten(stage: StageSpec, change: Callable[[TaskSpec], TaskSpec], decisive: Decisive) -> StageSpec:
    """Returns a stage with all its tasks changed. `change` may get marks in all that is not `decisive`."""
    if not isinstance(stage.tasks, SweptTasks):
        return replace(stage, tasks=tuple(map(change, stage.tasks)))
    parts: list[Sweep | TaskSpec] = []
    for each in sweeps_of(stage):
        parts += [change(each)] if isinstance(each, TaskSpec) else _rewritten(each, change, decisive(each))
    return replace(stage, tasks=stage_tasks(parts))


def _rewritten(
    sweep: Sweep, change: Callable[[TaskSpec], TaskSpec], decisive: object
) -> Sequence[Sweep | TaskSpec]:
    axes, sizes = marked_axes(sweep.axes), [len(axis[0]) for axis in sweep.axes]

    def changed(task: TaskSpec, position: int) -> TaskSpec:
        try:
            return change(task)
        except Refused:
            change(sweep.copy(position))  # Its message has no marks.
            raise

    def rows(run: range) -> list[TaskSpec]:
        if len(run) == len(axes):
            return list(map(change, sweep.copies()))
        fill = filler(sweep.model) or (lambda values: sweep.model)
        choices = [zip(*a.values(), strict=True) if at in run else [tuple(a)] for at, a in enumerate(axes)]
        return [
            changed(replace(fill([*chain(*values)]), uid=sweep.uid(position)), position)
            for values, position in zip(product(*choices), _positions(sweep, run), strict=True)
        ]

    if needed := _axes_in(sweep, EACH_COPY if sweep.file_times else decisive):
        return fold(axes, sizes, needed, rows)
    model = changed(sweep.model, 0)
    return [sweep if model is sweep.model else replace(sweep, model=model)]


class Kinds:
    """Sorts the copies of a sweep into kinds, within which a part of their model differs only in its digits."""

    def __init__(self, sweep: Sweep, part: object, by_digits_too: bool = False) -> None:
        used = set(marks_in(part))
        self._sweep = sweep
        self._axes: list[list[tuple[int, int]]] = []
        """For each axis and each kind of its rows: how far the first of them moves a position, and their number."""
        stride = sweep.size
        for axis in marked_axes(sweep.axes):
            stride //= (size := len(next(iter(axis.values()))))
            columns = [column for each, column in axis.items() if each in used]
            kinds = (
                zip(range(size), repeat(1)) if by_digits_too and columns else _kinds_of_rows(columns, size)
            )
            self._axes.append([(row * stride, number) for row, number in kinds])

    @property
    def is_large_product(self) -> bool:
        """Returns whether there are many more kinds than `along_the_axes` yields."""
        return prod(map(len, self._axes)) > _FEW_KINDS + sum(map(len, self._axes))

    def __iter__(self) -> Iterator[tuple[TaskSpec, int]]:
        """Yields the first copy of each kind, in their order, with the number of copies of that kind."""
        for kinds in product(*self._axes):
            offsets, numbers = zip(*kinds, strict=True)
            yield self._sweep.copy(sum(offsets)), prod(numbers)

    def along_the_axes(self) -> Iterator[TaskSpec]:
        """Yields those of these copies that differ from the very first in at most one axis."""
        return (self._sweep.copy(offset) for kinds in self._axes for offset, _ in kinds)


def kinds_of_recipes(sweep: Sweep, by_digits_too: bool) -> Kinds:
    """Returns the kinds of a sweep's recipes. It keeps them with the sweep, since each check of commands asks."""
    known: dict[bool, Kinds] = vars(sweep).setdefault("kinds_of_recipes", {})
    if by_digits_too not in known:
        known[by_digits_too] = Kinds(sweep, sweep.model.recipe, by_digits_too)
    return known[by_digits_too]


def _kinds_of_rows(columns: Sequence[Column], size: int) -> Iterable[tuple[int, int]]:
    """Returns the first row of each kind, with the number of such rows."""
    if ranges := [column for column in columns if isinstance(column, Numbers)]:
        if len(ranges) == len(columns):
            starts = sorted({0, *(row for row in map(_change_of_sign, ranges) if 0 < row < size)})
            return [(start, end - start) for start, end in zip(starts, [*starts[1:], size], strict=True)]
    elif not columns:
        return [(0, size)]
    forms = list(zip(*(_DIGITS.sub("0", "\0".join(each)).split("\0") for each in columns), strict=True))
    firsts = dict(zip(reversed(forms), range(size - 1, -1, -1), strict=True))
    return [(firsts[form], number) for form, number in Counter(forms).items()]


def _change_of_sign(numbers: Numbers) -> int:
    """Returns the row, if the range went on both ways, at which its minus sign appears or goes."""
    return -(numbers.first // numbers.step) if numbers.step > 0 else numbers.first // -numbers.step + 1


def _axes_in(sweep: Sweep, decisive: object) -> Collection[int]:
    if decisive is EACH_COPY:
        return range(len(sweep.axes))
    used = set(marks_in(decisive))
    return [at for at, axis in enumerate(marked_axes(sweep.axes)) if not used.isdisjoint(axis)]


def _positions(sweep: Sweep, axes: Collection[int]) -> Iterable[int]:
    """Returns the positions of the copies that are in the first row of all but these axes."""
    stride = sweep.size
    offsets = []
    for at, axis in enumerate(sweep.axes):
        whole, stride = stride, stride // len(axis[0])
        if at in axes:
            offsets.append(range(0, whole, stride))
    return offsets[0] if len(offsets) == 1 else map(sum, product(*offsets))
