"""Renders the script of a task of one rank, which its node's worker has pinned and given its variables already.

What is left for bash is the user's own text, and the checks around it. The script is made of parts, so that
each is rendered, and sent to a worker, only when it differs from the last task's. In their order, they are:

1. the worker's own lines, by which a user can run the script again. They set `_ens_node`, `_ens_devices`, and
   `_ens_mask`, which is empty if the rank is not pinned;
2. `Script.frame`;
3. `Script.steps`;
4. `after_steps`, which depends on the slot;
5. `Script.command`.
"""

from collections.abc import Iterable
from functools import cache, lru_cache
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
from launch_methods.recipe import ForRank, Recipe, Word, texts_of
from launch_methods.report import FAILURE_MARK, OWN_PREFIX
from launch_methods.shell import quote

Variables = tuple[tuple[str, Word], ...]

RESET = "\n".join([options.RESET, options.LEAVE_POSIX_MODE, "_ens_leave_posix_mode", ""])
"""What the worker begins a script with, unless it knows that bash has started with its default options."""

# The wrapper's functions would add a fifth to the time that bash takes to start. A trap's text is parsed only
# if it runs. Even a plain entry may call an inherited function that says `exit 0`.
_SHORT_FRAME = r"""_ens_note() { # KIND STATUS DETAIL
    printf '%s\t0\t%s\t%s\t%s\n' "$1" "$_ens_node" "$2" "${3//[$'\t\n']/ }" >>"$_ens_report"
}
_ens_remark() { _ens_note "$1" 0 "$2"; }
rp_sync_ranks() { :; }
trap '_ens_code=$?
    [[ $_ens_step$_ens_code != pre_exec0 ]] || { _ens_code=1; _ens_note cut_short 0 ""; }
    [[ -z $_ens_step || $_ens_code == 0 ]] || {
        echo "@PREFIX@rank 0 on $_ens_node: $_ens_step @FAILED@ $_ens_code" >&2
        _ens_note "$_ens_step" "$_ens_code" "$_ens_detail"
    }
    exit "$_ens_code"' EXIT""".replace("@PREFIX@", OWN_PREFIX).replace("@FAILED@", FAILURE_MARK)

# A shell that is replaced cannot report the command's failure, so it tells the worker beforehand: that the exit status
# will be the command's, and whether PATH has changed. Behind the short frame, the worker knows the former.
_NOTE_REPLACEMENT = '_ens_note replaced 0 "$_ens_detail"'
_EXEC_IF_PLAIN = f"{{ [[ -z $_ens_detail ]] || {_NOTE_REPLACEMENT}; }}"
_EXEC_IF_WATCHED = f"{interception.LEFT_NOTHING} && {_NOTE_REPLACEMENT}"


class Script(NamedTuple):
    frame: str
    steps: str
    command: str
    has_more_to_do: bool = False
    """Whether more than the command can decide its exit status, unless the report says that it has been `replaced`."""
    ignores_term: bool = False


def script(recipe: Recipe, site: Site, report: str) -> Script:
    """Returns the parts that do not depend on the task's name or place. Failures go to the file `report`."""
    program = recipe.programs[0]
    variables = recipe.environment + program.environment
    is_watched = interception.is_wanted(recipe)
    command_is_last = not (
        recipe.post_exec or recipe.checkpoint_signal or interception.command_needs_it(recipe)
    )
    if command_is_last and not is_watched and (plain_steps := _plain_steps(variables, recipe.pre_exec)):
        lines = command.lines(program, recipe.prefix, exec_if=_EXEC_IF_PLAIN)
        return Script(_short_frame(report, site.origin), plain_steps, _text([*lines, 'exit "$_ens_code"']))
    ignores_term = preemption.ignores_term(recipe, site)
    exec_if = _EXEC_IF_WATCHED if command_is_last and is_watched else ""
    lines = interception.around_command(recipe, command.lines(program, recipe.prefix, ignores_term, exec_if))
    return Script(
        _frame(
            report, site.origin, recipe.post_exec, is_watched, bool(recipe.checkpoint_signal), ignores_term
        ),
        _steps(variables, recipe.pre_exec, is_watched),
        _text([*checkpoint.around(recipe, lines), *steps.AFTER_COMMAND]),
        has_more_to_do=True,
        ignores_term=ignores_term,
    )


def after_steps(recipe: Recipe, site: Site, node: str, slot: Slot) -> str:
    """Returns the lines that set what the placement decides, whatever `environment` and `pre_exec` have done."""
    lines = wrapper.restore_gpus(recipe, site, node)
    if recipe.openmp:
        lines.append(f"[[ -z $_ens_mask ]] || {wrapper.BIND_OPENMP}")
    return _text([*lines, *mpich.nic_policy(Fork(), [NodeRun((node,), (slot,))], site)])


@cache
def _short_frame(report: str, origin: str) -> str:
    """Returns the frame for a command with no more than `_plain_steps` before it, and nothing after it."""
    return _text(
        [f"_ens_report={quote(report)} _ens_step=", _SHORT_FRAME, steps.ON_SIGNAL, *command.functions(origin)]
    )


@lru_cache(maxsize=256)
def _plain_steps(variables: Variables, pre_exec: tuple[str | ForRank, ...]) -> str | None:
    """Returns the lines for entries that need no watching, or None if they need the whole frame all the same."""
    if any(isinstance(entry, ForRank) for entry in pre_exec) or "POSIXLY_CORRECT" in dict(variables):
        return None
    entries = (
        f'_ens_step=pre_exec _ens_detail={quote(text)}; eval "$_ens_detail" || exit'
        for text in texts_of(pre_exec)
    )
    return _text([steps.SET_SHARED, *steps.exports(variables), *entries])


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
            "_ens_rank=0",
            *steps.frame(report, is_watched, steps.entries("post_exec", post_exec, is_watched)),
            *([preemption.IGNORE_TERM] if ignores_term else []),
            *([checkpoint.FUNCTIONS] if has_checkpoint else []),
            *barrier.ALONE,
            *command.functions(origin),
            placement.READ_MASK,
            placement.PIN,
        ]
    )


@lru_cache(maxsize=256)
def _steps(variables: Variables, pre_exec: tuple[str | ForRank, ...], is_watched: bool) -> str:
    lines = [steps.SET_SHARED, *steps.exports(variables), *steps.entries("pre_exec", pre_exec, is_watched)]
    if not interception.are_plain(pre_exec):  # It may have moved the shell to other CPUs.
        lines.append("[[ -z $_ens_mask ]] || _ens_pin || _ens_mask=")
    return _text(lines)


def _text(lines: Iterable[str]) -> str:
    return "\n".join(lines) + "\n\n"
