"""Decides which tasks count as alike: those of similar stages that run one program in one shape."""

import re
from functools import lru_cache
from typing import NamedTuple

from ensemble.journal.task_state import StageState, TaskState
from ensemble.model.shape import Shape
from ensemble.model.task import TaskSpec

MOST_STAGE_NAMES = 10
"""Among more names than this, stages are no longer told apart by their digits."""
_NUMBER = re.compile(r"\d+")


class TaskKind(NamedTuple):
    stage: str
    program: str
    shape: Shape


def stage_name(stage: StageState, position: int) -> str:
    """Returns a stage's name with `*` for its numbers.

    It is the same for the stages of a sweep's pipelines, and for `cycle-1`, `cycle-2` and so on.
    """
    return _without_numbers(stage.spec.name) or f"stage {position + 1}"


def kind_of(task: TaskState, stage: str) -> TaskKind:
    return TaskKind(stage, program_of(task.spec), task.spec.shape)


def program_of(spec: TaskSpec) -> str:
    return spec.call.function if spec.call else program_in(spec.recipe.programs[0].executable)


@lru_cache(maxsize=4096)
def _without_numbers(name: str) -> str:
    return _NUMBER.sub("*", name)


@lru_cache(maxsize=4096)
def program_in(command: str) -> str:
    """Returns the first word, with the second where that is a script, as in `python fit.py`."""
    first, second, *_ = [*command.split(None, 2)[:2], "", ""]
    return _without_numbers(f"{first} {second}" if re.search(r"\.(py|sh|R|jl|pl)$", second) else first)
