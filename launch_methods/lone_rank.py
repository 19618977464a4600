"""Renders the script of a task of one rank, which its node's worker has pinned and given its variables already.

What is left for bash is the user's own text, and the checks around it. The script is made of parts, so that
each is rendered, and sent to a worker, only when it differs from the last task's. In their order, they are:

1. `Script.frame`;
2. the worker's own lines, which set `_ens_node`, `_ens_devices` and `_ens_is_pinned`, and by which a user can
   run the script again;
3. `Script.steps`;
4. `after_steps`, which depends on the slot;
5. `Script.command`.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from launch_methods import (
    barrier,
    checkpoint,
    command,
    interception,
    mpich,
    options,
    placement,
    preemption,
    steps,
    wrapper,
)
from launch_methods.base import Site
from launch_methods.fork import Fork
from launch_methods.layout import NodeRun, Slot
from launch_methods.recipe import ForRank, Recipe, Word
from resource_configs.idlist import format_ids


class Script(NamedTuple):
    frame: str
    steps: str
    command: str
    has_more_to_do: bool
    """Whether more than the command can decide its exit status. If not, the command may have replaced the shell."""
    ignores_term: bool


def script(recipe: Recipe, site: Site, report: str) -> Script:
    """Returns the parts that do not depend on the task's name or place. Failures go to the file `report`."""
    program = recipe.programs[0]
    is_watched, ignores_term = interception.is_wanted(recipe), preemption.ignores_term(recipe, site)
    has_more_to_do = is_watched or bool(recipe.post_exec or recipe.checkpoint_signal)
    lines = command.lines(program, recipe.prefix, ignores_term, may_exec=not has_more_to_do)
    if has_more_to_do:
        lines = checkpoint.around(recipe, interception.around_command(recipe, lines))
    return Script(
        _frame(
            report, site.origin, recipe.post_exec, is_watched, bool(recipe.checkpoint_signal), ignores_term
        ),
        _steps(recipe.environment + program.environment, recipe.pre_exec, is_watched),
        _text(["# The command.", *lines, *steps.AFTER_COMMAND]),
        has_more_to_do,
        ignores_term,
    )


def after_steps(recipe: Recipe, site: Site, node: str, slot: Slot) -> str:
    """Returns the lines that give the rank its GPUs and CPUs back, whatever `environment` and `pre_exec` have done."""
    lines = wrapper.restore_gpus(recipe, site, node)
    if site.settings.pin:
        bind = wrapper.BIND_OPENMP if recipe.openmp else ":"
        lines += [f"_ens_mask={format_ids(slot.cpus)}", f"if ((_ens_is_pinned)) && _ens_pin; then {bind}; fi"]
    return _text([*lines, *mpich.nic_policy(Fork(), [NodeRun((node,), (slot,))], site)])


@lru_cache(maxsize=64)
def _frame(
    report: str,
    origin: str,
    post_exec: tuple[str | ForRank, ...],
    is_watched: bool,
    has_checkpoint: bool,
    ignores_term: bool,
) -> str:
    return _text(
        [
            options.RESET,
            "_ens_rank=0",
            *steps.frame(report, is_watched, steps.entries("post_exec", post_exec, is_watched)),
            *([preemption.IGNORE_TERM] if ignores_term else []),
            *([checkpoint.FUNCTIONS] if has_checkpoint else []),
            *barrier.ALONE,
            *command.functions(origin),
            # Plain entries cannot move the shell to other CPUs.
            *([placement.READ_MASK, placement.PIN] if is_watched else ["_ens_pin() { :; }"]),
        ]
    )


@lru_cache(maxsize=256)
def _steps(
    variables: tuple[tuple[str, Word], ...], pre_exec: tuple[str | ForRank, ...], is_watched: bool
) -> str:
    return _text(
        [*steps.SET_SHARED, *steps.exports(variables), *steps.entries("pre_exec", pre_exec, is_watched)]
    )


def _text(lines: Iterable[str]) -> str:
    return "\n".join(lines) + "\n\n"
