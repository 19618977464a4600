"""Matches an edited workflow with its session, so that each task whose key is known keeps its uid and its sandbox."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from ensemble.journal.state import SessionState
from ensemble.model.graph import group_name
from ensemble.model.key import task_keys
from ensemble.model.task import PipelineSpec, TaskSpec
from ensemble.workflow import identity
from ensemble.workflow.compile import Workflow
from ensemble.workflow.session_uids import SessionUids

_MOST_ROUNDS = 8
"""Each round can match unnamed tasks that refer to those of the round before. Any that are left count as new."""


class Matched(NamedTuple):
    """Holds a workflow with its session's uids."""

    workflow: Workflow
    comparable: Mapping[str, TaskSpec]
    """By uid, each task as it would be if the workflow's entries were still in the session's order."""
    uids: Mapping[str, str]
    """The session's uid for each one that the workflow was compiled with."""
    uids_used: dict[str, int]
    """For each kind, the number of the next uid that the session has never had."""


def match(
    state: SessionState,
    workflow: Workflow,
    used: SessionUids,
    compile_with: Callable[[SessionUids], Workflow],
    by_position: bool = False,
) -> Matched:
    """Returns the `workflow`, which was compiled with `used`, as it has to be in the session.

    It is compiled again if it has the path of a sandbox whose uid changes. That can change the key of an unnamed task.
    `by_position` goes by the order alone, for a workflow that has only been repaired.
    """
    stored = [pipeline for pipeline in state.pipeline_specs() if not pipeline.submitted]
    by_values = any(task.values for task in _tasks(stored))
    keys = _positions if by_position else partial(_keys, by_values=by_values)
    known = {key: uid for _, uid, key in keys(stored)}
    unused = first_unused(state)
    for rounds_left in reversed(range(_MOST_ROUNDS)):
        uids, uids_used = _assign(keys(workflow.pipelines), known, unused)
        wanted = SessionUids(uids, _earlier_positions(workflow, used, uids, state))
        is_same = all(uids[uid] == used.uids.get(uid, uid) for uid in used.asked)
        if is_same and wanted.positions == used.positions:
            break
        used, workflow = wanted, compile_with(wanted)
        if not rounds_left:
            break
    comparable = workflow = _renamed(workflow, uids)
    if used.positions:
        workflow = _renamed(compile_with(SessionUids(uids)), uids)
    return Matched(workflow, {task.uid: task for task in _tasks(comparable.pipelines)}, uids, uids_used)


def _tasks(pipelines: Iterable[PipelineSpec]) -> Iterator[TaskSpec]:
    return (task for pipeline in pipelines for stage in pipeline.stages for task in stage.tasks)


def _keys(pipelines: Sequence[PipelineSpec], by_values: bool) -> Iterator[tuple[str, str, Hashable]]:
    """Yields the kind, the uid and the key of each pipeline, stage and task."""
    keys = task_keys(pipelines, by_values)
    for pipeline in pipelines:
        for position, stage in enumerate(pipeline.stages):
            first = keys[stage.tasks[0].uid]
            if not position:
                yield "pipeline", pipeline.uid, (first.pipeline,)
            yield "stage", stage.uid, (first.pipeline, first.stage)
            yield from (("task", task.uid, keys[task.uid]) for task in stage.tasks)


def _positions(pipelines: Sequence[PipelineSpec]) -> Iterator[tuple[str, str, Hashable]]:
    """Yields as `_keys` does, with positions for keys."""
    for first, pipeline in enumerate(pipelines):
        yield "pipeline", pipeline.uid, (first,)
        for second, stage in enumerate(pipeline.stages):
            yield "stage", stage.uid, (first, second)
            yield from (("task", task.uid, (first, second, third)) for third, task in enumerate(stage.tasks))


def first_unused(state: SessionState) -> dict[str, int]:
    """Returns for each kind of uid the first number that the session has never had."""
    stages = (stage.spec.uid for pipeline in state.pipelines.values() for stage in pipeline.stages)
    return identity.numbers_past((*state.pipelines, *stages, *state.tasks), state.uids_used)


def _assign(
    keys: Iterable[tuple[str, str, Hashable]], known: Mapping[Hashable, str], unused: Mapping[str, int]
) -> tuple[dict[str, str], dict[str, int]]:
    """Returns the session's uid for each of the workflow's, and the numbers that are unused after that."""
    uids, numbers = {}, dict(unused)
    for kind, uid, key in keys:
        if key in known:
            uids[uid] = known[key]
        elif identity.is_counted(kind, uid):
            uids[uid] = identity.uid(kind, numbers[kind])
            numbers[kind] += 1
        else:  # The script has chosen it.
            uids[uid] = uid
    return uids, numbers


def _earlier_positions(
    workflow: Workflow, used: SessionUids, uids: Mapping[str, str], state: SessionState
) -> dict[str, int]:
    """Returns the session's order of the tasks that others refer to, or nothing if the workflow has kept that."""
    named = (task.uid for task in _tasks(workflow.pipelines) if task.uid in used.asked) if used.asked else ()
    positions = {uid: task.index for uid in named if (task := state.tasks.get(uids[uid]))}
    return positions if any(first > second for first, second in pairwise(positions.values())) else {}


def _renamed(workflow: Workflow, uids: Mapping[str, str]) -> Workflow:
    if all(old == new for old, new in uids.items()):
        return workflow
    members = {name: tuple(uids[uid] for uid in group) for name, group in workflow.groups.items()}
    names = {**uids, **{name: group_name(group) for name, group in members.items()}}
    pipelines = [
        replace(
            pipeline,
            uid=uids[pipeline.uid],
            stages=tuple(
                replace(stage, uid=uids[stage.uid], tasks=tuple(_renamed_task(t, names) for t in stage.tasks))
                for stage in pipeline.stages
            ),
        )
        for pipeline in workflow.pipelines
    ]
    compiled_as, place = {new: old for old, new in uids.items()}, workflow.place
    return dataclasses.replace(
        workflow,
        pipelines=pipelines,
        groups={names[name]: group for name, group in members.items()},
        suspended=[uids[uid] for uid in workflow.suspended],
        place=lambda uid: place(compiled_as[uid]) if uid in compiled_as else "",
    )


def _renamed_task(task: TaskSpec, names: Mapping[str, str]) -> TaskSpec:
    if task.after:
        task = replace(task, after=tuple(replace(each, group=names[each.group]) for each in task.after))
    if task.annotations:
        inputs, outputs, producers = task.annotations
        sides = (entry.partition(":") for entry in inputs)
        inputs = tuple((names[uid] if uid in producers else uid) + colon + file for uid, colon, file in sides)
        task = replace(task, annotations=(inputs, outputs, tuple(names[uid] for uid in producers)))
    return replace(task, uid=names[task.uid], colocate=names.get(task.colocate, task.colocate))
