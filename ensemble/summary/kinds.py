"""Decides which tasks count as alike: those of similar stages that run one program in one shape."""

from typing import NamedTuple

from ensemble.journal.task_state import StageState, TaskState
from ensemble.model.program import program_in, without_numbers
from ensemble.model.shape import Shape
from ensemble.model.task import TaskSpec

MOST_STAGE_NAMES = 10
"""Among more names than this, stages are no longer told apart by their digits."""


class TaskKind(NamedTuple):
    stage: str
    program: str
    shape: Shape


def stage_name(stage: StageState, position: int) -> str:
    """Returns a stage's name with `*` for its numbers.

    It is the same for the stages of a sweep's pipelines, and for `cycle-1`, `cycle-2` and so on.
    """
    return without_numbers(stage.spec.name) or f"stage {position + 1}"


def kind_of(task: TaskState, stage: str) -> TaskKind:
    return TaskKind(stage, program_of(task.spec), task.spec_as_run.shape)


def program_of(spec: TaskSpec) -> str:
    return spec.call.function if spec.call else program_in(spec.recipe.programs[0].executable)
