"""Sums up how a run went: its counts, its failures grouped by cause, and the next command to type."""

import os
from itertools import islice
from shlex import quote
from typing import NamedTuple

from ensemble import terminal
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState
from ensemble.model.cause import Cause
from ensemble.model.states import CANCELED, FAILED
from ensemble.session import store
from ensemble.session.directory import Session
from ensemble.summary.census import Census
from ensemble.summary.kinds import program_of
from ensemble.text import count, duration, printable, shorten
from ensemble.views import outputs, phrases
from ensemble.views.outputs import Output
from resource_configs.regexes import regex

OUTPUTS_READ = 50
"""The user waits for these at the end of each run."""

_GROUPS_SHOWN = 8
_TRACES_SHOWN = 3
_TOLD_BY_THE_KIND = ("skipped", "timeout", "stalled")
_LACKS_A_FILE = regex(r"No such file or directory|No module named")
_ONLY_NAMED_FILES = (
    "With --on, only the files that the workflow names are sent. "
    "List those that a program opens or imports by itself under `depends_on_files`."
)


class _Part(NamedTuple):
    """Holds tasks that are listed together, with the output of the first."""

    tasks: list[TaskState]
    output: Output | None
    is_unread: bool
    """Whether an exit status is all that they are known to share."""


def render(session: Session, state: SessionState) -> str:
    took = f" in {duration(state.ended - state.started)}" if state.ended and state.started else ""
    # Between two runs on one allocation, the session is still open.
    outcome = state.state if state.ended else "So far"
    lines = [f"{outcome}: {phrases.counts(state, took)}."]
    if state.cause:
        lines.append(f"Cause: {phrases.cause(state.cause)}")
    return printable("\n".join([*lines, *failures(session, state), next_command(session, Census(state))]))


def alike(state: SessionState) -> list[list[TaskState]]:
    """Returns the tasks that have a cause of their own, in groups: the failed first, and the largest first."""
    groups: dict[tuple[object, ...], list[TaskState]] = {}
    for task in state.undone_where(
        lambda task: task.state == FAILED or task.cause not in (None, state.cause)
    ):
        if task.cause:
            groups.setdefault((task.state, gist(task, task.cause), task.exit_code), []).append(task)
    return sorted(groups.values(), key=lambda tasks: (tasks[0].state == CANCELED, -len(tasks)))


def failures(session: Session, state: SessionState) -> list[str]:
    ordered = _by_output(session, alike(state))
    lines = []
    broken = [pipeline for pipeline in state.pipelines.values() if pipeline.cause]
    for pipeline in broken[:_TRACES_SHOWN]:
        assert pipeline.cause is not None
        headline, trace = pipeline.cause.message, pipeline.cause.details.splitlines()
        lines += [f"  FAILED pipeline {pipeline.name}: {headline}", *(f"    | {line}" for line in trace)]
    if len(broken) > _TRACES_SHOWN:
        lines.append(f"  and {count(len(broken) - _TRACES_SHOWN, 'more pipeline')}; `inspect --json` has all")
    for (first, *others), said, is_unread in ordered[:_GROUPS_SHOWN]:
        assert first.cause is not None
        names = ", ".join(task.path for task in others[:3]) + (", ..." if len(others) > 3 else "")
        why = f"[{first.cause.kind}] it was cut off" if first.cut_off else phrases.cause(first.cause)
        lines.append(f"  {first.state} {first.path}: {why}")
        if said:
            lines += [f"    | {shorten(line, 200)}" for line in _last_words(said, first.cause)]
        if others:
            how = "with this status, whose output was not read" if is_unread else "alike"
            lines.append(f"    and {count(len(others), 'more task')} {how}: {names}")
    if rest := sum(len(part.tasks) for part in ordered[_GROUPS_SHOWN:]):
        lines.append(f"  and {count(rest, 'task')} with other causes")
    if terminal.is_relayed() and any(map(_LACKS_A_FILE.search, lines)):
        lines.append(_ONLY_NAMED_FILES)
    return lines


def gist(task: TaskState, cause: Cause) -> tuple[str, ...]:
    """Returns the key by which the causes of tasks, or of their attempts, are grouped."""
    if cause.kind in _TOLD_BY_THE_KIND:
        return (cause.kind,)
    return (
        cause.kind,
        cause.topic or cause.message,
        program_of(task.spec) if cause.kind == "not_found" else "",
    )


def _by_output(session: Session, groups: list[list[TaskState]]) -> list[_Part]:
    """Returns the groups, split by what a sample of their tasks has printed, in the order in which to show them."""
    wanted = (
        tasks if outputs.is_only_a_status(tasks[0].cause) else tasks[:1]
        for tasks in groups
        if _has_output(tasks[0])
    )
    read = {
        task: outputs.read(session, task, task.all_attempts[-1])
        for task in outputs.sample(wanted, OUTPUTS_READ)
    }
    parts = [
        _Part(
            tasks,
            said,
            is_unread=not said and _has_output(tasks[0]) and outputs.is_only_a_status(tasks[0].cause),
        )
        for group in groups
        for tasks, said in outputs.split(group, lambda task: (task, task.cause, read.get(task)))
    ]
    return sorted(parts, key=lambda part: (part.tasks[0].state == CANCELED, part.is_unread, -len(part.tasks)))


def _has_output(task: TaskState) -> bool:
    is_staging = task.cause is not None and task.cause.kind == "staging"
    return task.state == FAILED and task.attempts > 0 and not (is_staging or task.cut_off)


def _last_words(said: Output, cause: Cause) -> list[str]:
    """Returns the last lines of stderr, or else of stdout, where LAMMPS and many Fortran programs complain.

    The line by which the task was grouped comes first, if it is not among them.
    """
    lines = said.streams[0][1].splitlines()[-3:] if said.streams else []
    error = said.error_line if outputs.is_only_a_status(cause) else ""
    return [error, *lines] if error and error not in map(str.strip, lines) else lines


def next_command(session: Session, census: Census) -> str:
    """Returns the lines that tell the user how to go on, and what to inspect."""
    failed = census.first_task(lambda each: each.state == FAILED) if census.state.counts[FAILED] else None
    argument = ""
    if failed:
        unique = len(list(islice(census.state.tasks_at(failed.path), 2))) == 1
        plain = failed.path.isprintable() and not failed.path.startswith("-")
        argument = " " + quote(failed.path if unique and plain else failed.spec.uid)
    lines = [f"Next: {phrases.command('inspect', session)}{argument}"]
    if advice := _how_to_go_on(session, census):
        lines.insert(0, advice)
    return "\n".join(lines)


def _how_to_go_on(session: Session, census: Census) -> str | None:
    state = census.state
    skipped = state.cause is not None and state.cause.kind == "skipped"
    stopped = not skipped and (state.counts[FAILED] or state.counts[CANCELED])
    cut_off = stopped and census.first_task(lambda each: each.cut_off)
    if not (cut_off or (state.ended and state.counts[FAILED])) or session.config().ends_with_client:
        return None
    if not os.access(session.directory, os.W_OK) and (owner := store.other_owner(session.directory)):
        return f"Only {owner} can resume it."
    by_script = any(stage.spec.callback for alike in census.alike for stage in alike.example.stages)
    command = phrases.command("resume", session)
    if cut_off:
        how = f"AppManager(resume={session.name!r})" if by_script else command
        return f"To continue where it stopped: {how}"
    if session.config().incremental:
        return "To run what failed again: fix it, and run the workflow again. Finished, unchanged tasks are kept."
    if state.revisions:
        return "To run what failed again: fix it, and make another incremental run"
    if by_script or session.config().adaptive or session.config().sid:  # Only a script gives a sid.
        return f"To run what failed again, once it is fixed: AppManager(resume={session.name!r}, retry_failed=True)"
    if any(stage.spec.by_line for alike in census.alike for stage in alike.example.stages):
        return f"To run what failed again: {command} --retry-failed, or if you edit the list, run it with --incremental"
    return f"To run what failed again: {command} --retry-failed, with --update FILE if you edit the YAML"
