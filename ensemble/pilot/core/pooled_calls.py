"""Says which Python calls can run in a pooled process, and how such a process is started."""

import re
import shlex
from functools import lru_cache

from ensemble.launching.task_launch import NAMES_FOR_THE_RUNNER, needs_port
from ensemble.model.task import TaskSpec
from launch_methods import environment
from launch_methods.base import BASH
from launch_methods.recipe import Recipe, Word
from launch_methods.shell import export

# The wrapper has something to say about these.
_SPECIAL_VARIABLE = re.compile(environment.GPU_SETTINGS)
_OF_THE_TASK = re.compile(r"\$\{?(ENSEMBLE_(?!SHARED)|RP_|SHARED|PWD)")
"""Tells a pooled process which variables to set for each call."""


def fits(task: TaskSpec) -> bool:
    """Returns whether a call can run in a pooled process, which has no wrapper."""
    plain = not (needs_port(task) or task.stall_timeout or task.stdout or task.stderr)
    return plain and _needs_no_wrapper(task.recipe)


def command(recipe: Recipe, session: str) -> tuple[list[str], dict[str, str]]:
    """Returns the command that starts a pooled process, and its variables.

    The task's own variables may name others, and do not belong where `ps` shows them.
    """
    program = recipe.programs[0]
    argv = [*shlex.split(program.executable), "-u", f"{session}/functions/runner", "warm"]
    if not (variables := recipe.environment + program.environment):
        return argv, NAMES_FOR_THE_RUNNER
    shell = [BASH, "-c", 'eval "$ENSEMBLE_EXPORTS"; unset ENSEMBLE_EXPORTS; exec "$@"', "rank.sh"]
    return [*shell, *argv], {
        **NAMES_FOR_THE_RUNNER,
        "ENSEMBLE_EXPORTS": "\n".join(export(*pair) for pair in variables),
    }


@lru_cache(maxsize=256)
def _needs_no_wrapper(recipe: Recipe) -> bool:
    return not recipe.needs_wrapper and not any(
        _SPECIAL_VARIABLE.fullmatch(name) or _OF_THE_TASK.search(_expandable(value))
        for name, value in recipe.environment + recipe.programs[0].environment
    )


def _expandable(word: Word) -> str:
    return word if isinstance(word, str) else " ".join(part.text for part in word if not part.literal)
