"""Gives each task a key, by which it is known again in an edited workflow.

A uid cannot do that: uids count the tasks, so one that is inserted changes those of all later ones. Keys are
derived from the workflow, and never stored.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from ensemble.model.task import PipelineSpec, StageSpec, TaskSpec

_Label = TypeVar("_Label", bound=Hashable)


class TaskKey(NamedTuple):
    """Identifies a task by its path, and by what it runs where its name does not tell it from its neighbours."""

    pipeline: tuple[str | None, int]
    """Its name, and how many before it have that name. The name is empty if it has none, and None for the services."""
    stage: tuple[str, int]
    """Likewise, within its pipeline."""
    name: str
    command: Hashable = None
    """None for a task with a name that no other in its stage has."""
    number: int = 0
    """How many tasks before it in its stage are the same in all of the above."""


def task_keys(pipelines: Iterable[PipelineSpec]) -> dict[str, TaskKey]:
    """Returns the keys of a workflow's tasks, by uid. No two are equal."""
    pipelines = list(pipelines)
    keys: dict[str, TaskKey] = {}
    names = (None if pipeline.services else pipeline.name for pipeline in pipelines)
    for pipeline, pipeline_part in zip(pipelines, _numbered(names), strict=True):
        stage_parts = _numbered(stage.name for stage in pipeline.stages)
        for stage, stage_part in zip(pipeline.stages, stage_parts, strict=True):
            for task, ((name, command), number) in zip(stage.tasks, _numbered(_labels(stage)), strict=True):
                keys[task.uid] = TaskKey(pipeline_part, stage_part, name, command, number)
    return keys


def _numbered(labels: Iterable[_Label]) -> Iterator[tuple[_Label, int]]:
    """Yields each label with the number of equal ones before it."""
    seen: Counter[_Label] = Counter()
    for label in labels:
        yield label, seen[label]
        seen[label] += 1


def _labels(stage: StageSpec) -> Iterator[tuple[str, Hashable]]:
    """Yields the name of each of a stage's tasks, and its command if the name is not enough."""
    uses = Counter(task.name for task in stage.tasks)
    for task in stage.tasks:
        name = "" if stage.by_line else task.name
        yield name, None if name and uses[name] == 1 else _command(task)


def _command(task: TaskSpec) -> Hashable:
    """Returns what a task runs, without the resources that it asks for.

    Of a Python call it has only the arguments: a pickled function's bytes can differ from one process to the next.
    """
    if task.call:
        return task.call.arguments
    # Groups of ranks that run the same differ only in their resources.
    return tuple(dict.fromkeys((program.executable, program.arguments) for program in task.recipe.programs))
