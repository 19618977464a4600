"""Gives each task a key, by which it is known again in an edited workflow.

A uid cannot do that: uids count the tasks, so one that is inserted changes those of all later ones. Keys are
derived from the workflow, and never stored.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from ensemble.model import copies
from ensemble.model.task import PipelineSpec, PythonCall, StageSpec, SweptTasks, TaskSpec, Values

_Label = TypeVar("_Label", bound=Hashable)
_Described = tuple[PythonCall | None, tuple[Hashable, ...], Values]


class StageKey(NamedTuple):
    """Identifies a stage. With a key from `task_keys`, it identifies a task."""

    pipeline: tuple[Hashable, int]
    """Its name, with its sweep's values if that is not enough; and how many before it are the same in these."""
    stage: tuple[str, int]
    """Its name, and how many before it in its pipeline have that name."""


def stage_keys(
    pipelines: Iterable[PipelineSpec], by_values: bool = True
) -> Iterator[tuple[PipelineSpec, StageSpec, StageKey]]:
    """Yields a workflow's stages with their keys. No two are equal.

    Format 1 has not stored the values of sweeps, so keys for such a session are not made `by_values`.
    """
    pipelines = list(pipelines)
    for pipeline, first in zip(pipelines, numbered(_pipeline_labels(pipelines, by_values)), strict=True):
        for stage, second in zip(
            pipeline.stages, numbered(each.name for each in pipeline.stages), strict=True
        ):
            yield pipeline, stage, StageKey(first, second)


def task_keys(stage: StageSpec, by_values: bool = True) -> Sequence[Hashable]:
    """Returns what tells each of a stage's tasks from the others.

    That is its name, if no other has it. Or else it is its label, and the number of equal ones before it.
    """
    names = _names(stage)
    if "" not in names and len(set(names)) == len(names):
        return names
    labels = numbered(task_labels(stage, by_values))
    return [name if rest is None else (name, rest, number) for (name, rest), number in labels]


def numbered(labels: Iterable[_Label]) -> Iterator[tuple[_Label, int]]:
    """Yields each label with the number of equal ones before it."""
    seen: Counter[_Label] = Counter()
    for label in labels:
        yield label, seen[label]
        seen[label] += 1


def _pipeline_labels(pipelines: list[PipelineSpec], by_values: bool) -> Iterator[Hashable]:
    uses = Counter(pipeline.name for pipeline in pipelines)
    for pipeline in pipelines:
        if pipeline.services:
            yield None
        elif by_values and pipeline.values and not (pipeline.name and uses[pipeline.name] == 1):
            yield pipeline.name, frozenset(pipeline.values)
        else:
            yield pipeline.name


def task_labels(stage: StageSpec, by_values: bool) -> Iterator[tuple[str, Hashable]]:
    """Yields the name of each of a stage's tasks, and what it runs if the name is not enough."""
    names = _names(stage)
    uses = Counter(names)
    for name, (call, programs, values) in zip(names, _descriptions(stage), strict=True):
        if name and uses[name] == 1:
            yield name, None
        else:
            # Of a call it has only the arguments, so that an edit of the function is a change of the same task.
            # Groups of ranks that run the same differ only in their resources.
            command = (call.given or call.arguments) if call else tuple(dict.fromkeys(programs))
            yield name, (command, frozenset(values) if by_values and values else None)


def _names(stage: StageSpec) -> list[str]:
    if stage.by_line:
        return [""] * len(stage.tasks)
    if isinstance(stage.tasks, SweptTasks):
        return [name for sweep in stage.tasks.sweeps for name in copies.parts(sweep, sweep.model.name)]
    return [task.name for task in stage.tasks]


def _descriptions(stage: StageSpec) -> Iterator[_Described]:
    if isinstance(stage.tasks, SweptTasks):
        return (each for sweep in stage.tasks.sweeps for each in copies.parts(sweep, _described(sweep.model)))
    return map(_described, stage.tasks)


def _described(task: TaskSpec) -> _Described:
    """Returns what a task runs and its sweep's values, without the resources that it asks for."""
    programs = tuple((program.executable, program.arguments) for program in task.recipe.programs)
    return task.call, programs, task.values
