"""Works out the records by which a resumed session takes repaired tasks. Those that are done stay so."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from ensemble.client.incremental.written import WrittenWorkflow
from ensemble.client.job.request import RunRequest
from ensemble.client.results_again import results_again
from ensemble.exceptions import Refused
from ensemble.journal.records import (
    GroupsDefined,
    Notice,
    Record,
    TaskDescribed,
    TaskRevised,
    TasksOutdated,
)
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState
from ensemble.model.graph import Graph
from ensemble.model.states import DONE, PENDING
from ensemble.model.task import TaskSpec
from ensemble.session.directory import Session
from ensemble.text import count
from ensemble.workflow import matching
from ensemble.workflow.compile import Workflow
from ensemble.workflow.references import path_of
from ensemble.workflow.work import without_digests


def new_groups(state: SessionState, groups: Mapping[str, tuple[str, ...]]) -> list[Record]:
    """Returns the record that defines those of the groups which the session does not have, if there are any."""
    new = {name: members for name, members in groups.items() if name not in state.groups}
    return [GroupsDefined(time.time(), new)] if new else []


def repairs(session: Session, tasks: Sequence[tuple[TaskState, TaskSpec]]) -> list[Record]:
    """Returns the records that bring changed tasks up to date.

    `tasks` has each task as it was run and as it is written now. One that is done is kept, with a notice.
    """
    now = time.time()
    changed = [(task, spec) for task, spec in tasks if spec != task.spec]
    records = results_again(session, tasks)
    for task, spec in changed:
        is_same_run = _run(spec) == _run(task.spec)
        if task.state != DONE and not is_same_run:
            records.append(TaskRevised(now, spec))
            continue
        # Results that are kept from another command must not appear under the new one's values.
        labels = spec if is_same_run or (spec.call and _work(spec) == _work(task.spec)) else task.spec
        if (described := _described(now, labels, spec)) != _described(now, task.spec, task.spec):
            records.append(described)
    if kept := [task for task, spec in changed if task.state == DONE and _work(spec) != _work(task.spec)]:
        message = (
            f"{count(len(kept), 'task')}, such as {kept[0].path}, changed after being done. The old results are "
            "kept; for new ones, make an incremental run."
        )
        records.append(Notice(now, message))
    return records


def _described(now: float, labels: TaskSpec, rules: TaskSpec) -> TaskDescribed:
    return TaskDescribed(now, labels.uid, labels.values, labels.other_columns, labels.metadata, rules.results)


def _run(task: TaskSpec) -> TaskSpec:
    """Returns a task without its digests and what only the table of results shows. Those repair nothing.

    Nor is the memory that `retry_memory` has given it a change.
    """
    written = task.written_shape or task.shape
    return msgspec.structs.replace(
        without_digests(task),
        shape=written,
        written_shape=None,
        values=(),
        other_columns=(),
        metadata="",
        results=(),
        files=(),
    )


def _work(task: TaskSpec) -> object:
    """Returns what decides a task's results.

    That leaves out a pickled function, whose bytes can differ from one process to the next.
    """
    return task.recipe, task.inputs, task.call and task.call.arguments


def outdated(before: SessionState, state: SessionState, now: float) -> list[Record]:
    """Returns the records for the tasks that stay done in `state`, although one that they come after is tried again."""
    had_failed = (task.spec.uid for task in before.undone_where(lambda task: not task.cut_off))
    again = [uid for uid in had_failed if (task := state.tasks.get(uid)) and task.state == PENDING]
    later = Graph(state.pipeline_specs(), state.groups).downstream(again) if again else {}
    uids = filter(later.__contains__, state.uids()) if later else ()
    done = [state.tasks[uid] for uid in uids if (state.state_of_copy(uid) or state.tasks[uid].state) == DONE]
    if not done:
        return []
    message = (
        f"{state.tasks[later[done[0].spec.uid]].path} runs again. Tasks after it that are done, such as "
        f"{done[0].path}, do not, so they lack its new results until an incremental run."
    )
    return [TasksOutdated(now, tuple(task.spec.uid for task in done)), Notice(now, message)]


def update(
    session: Session, state: SessionState, written: WrittenWorkflow, file: Path
) -> tuple[RunRequest, list[Record]]:
    """Returns the request of a repaired file, with the session's uids, and the records of its repairs."""
    request = written.request
    if state.revisions:
        matched = matching.match(
            state, request.workflow, written.used, written.compile_with, by_position=True
        )
        request = replace(request, workflow=matched.workflow)
    pairs = _pair_up(state, request.workflow, file)
    return request, [*new_groups(state, request.workflow.groups), *repairs(session, pairs)]


def _pair_up(state: SessionState, workflow: Workflow, file: Path) -> list[tuple[TaskState, TaskSpec]]:
    """Pairs each task of the session with the same task in the updated file. Refuses if their structure differs."""
    written = [(p, s, t) for p in workflow.pipelines for s in p.stages for t in s.tasks]
    known = [task for task in state.tasks.values() if not task.stage.pipeline.spec.submitted]
    for task, parts in zip(known, written, strict=False):
        path = path_of(*parts)
        if (path, parts[2].uid, parts[1].uid) != (task.path, task.spec.uid, task.stage.spec.uid):
            difference = f"{workflow.place(parts[2].uid)}{path} stands where the session has {task.path}"
            break
    else:
        if len(known) == len(written):
            return [(task, parts[2]) for task, parts in zip(known, written, strict=True)]
        difference = f"{file}: it has {len(written):,} tasks, and the session {len(known):,}"
    raise Refused(
        f"{difference}. An update can change tasks, but not add, remove, rename or move them. "
        "For that, use `ensemble run --incremental`."
    )
