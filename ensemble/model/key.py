"""Gives each task a key, by which it is known again in an edited workflow.

A uid cannot do that: uids count the tasks, so one that is inserted changes those of all later ones. Keys are
derived from the workflow, and never stored.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import TypeVar

from msgspec import Struct

from ensemble.model.task import PipelineSpec, StageSpec, TaskSpec

_Label = TypeVar("_Label", bound=Hashable)


class TaskKey(Struct, frozen=True, gc=False):
    """Identifies a task by its path, and by what it runs where its name does not tell it from its neighbours."""

    pipeline: tuple[Hashable, int]
    """Its name, with its sweep's values if that is not enough; and how many before it are the same in these."""
    stage: tuple[str, int]
    """Its name, and how many before it in its pipeline have that name."""
    name: str
    command: Hashable = None
    """With its sweep's values. None for a task with a name that no other in its stage has."""
    number: int = 0
    """How many tasks before it in its stage are the same in all of the above."""


def task_keys(pipelines: Iterable[PipelineSpec], by_values: bool = True) -> dict[str, TaskKey]:
    """Returns the keys of a workflow's tasks, by uid. No two are equal.

    Format 1 has not stored the values of sweeps, so keys for such a session are not made `by_values`.
    """
    pipelines = list(pipelines)
    keys: dict[str, TaskKey] = {}
    for pipeline, pipeline_part in zip(
        pipelines, numbered(_pipeline_labels(pipelines, by_values)), strict=True
    ):
        stage_parts = numbered(stage.name for stage in pipeline.stages)
        for stage, stage_part in zip(pipeline.stages, stage_parts, strict=True):
            if _has_distinct_names(stage):
                keys |= {task.uid: TaskKey(pipeline_part, stage_part, task.name) for task in stage.tasks}
                continue
            labels = numbered(task_labels(stage, by_values))
            for task, ((name, command), number) in zip(stage.tasks, labels, strict=True):
                keys[task.uid] = TaskKey(pipeline_part, stage_part, name, command, number)
    return keys


def _has_distinct_names(stage: StageSpec) -> bool:
    names = {task.name for task in stage.tasks}
    return len(names) == len(stage.tasks) and "" not in names and not stage.by_line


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
    uses = Counter(task.name for task in stage.tasks)
    for task in stage.tasks:
        name = "" if stage.by_line else task.name
        if name and uses[name] == 1:
            yield name, None
        else:
            yield name, (_command(task), frozenset(task.values) if by_values and task.values else None)


def _command(task: TaskSpec) -> Hashable:
    """Returns what a task runs, without the resources that it asks for.

    Of a Python call it has only the arguments, so that an edit of the function is a change of the same task.
    """
    if task.call:
        return task.call.given or task.call.arguments
    # Groups of ranks that run the same differ only in their resources.
    return tuple(dict.fromkeys((program.executable, program.arguments) for program in task.recipe.programs))
