"""Matches an edited workflow with its session, so that each task whose key is known keeps its uid and its sandbox."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from functools import partial
from itertools import count, pairwise
from types import MappingProxyType
from typing import NamedTuple

from msgspec.structs import replace

from ensemble.journal.members import tasks_around
from ensemble.journal.state import SessionState
from ensemble.journal.swept import SweepState
from ensemble.journal.task_state import TaskState
from ensemble.model import copies
from ensemble.model.graph import group_name
from ensemble.model.key import stage_keys, task_keys
from ensemble.model.task import PipelineSpec, StageSpec, Sweep, SweptTasks, TaskSpec
from ensemble.workflow import identity
from ensemble.workflow.compile import Workflow
from ensemble.workflow.session_uids import SessionUids
from ensemble.workflow.task_places import TaskPlaces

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
    settled: Set[str] = frozenset()
    """The copies of sweeps that are done, and the same as in the session. Their specs need not be compared."""
    unstarted: Mapping[str, TaskState] = MappingProxyType({})
    """The copies that are the same too, but have never had an object. Each has the rest that stands for it."""
    new: Set[str] = frozenset()
    """The copies of sweeps that the session does not have."""

    def needs_no_look(self, uid: str) -> bool:
        """Returns whether a task is one of those three kinds of copies."""
        return uid in self.settled or uid in self.unstarted or uid in self.new


class _Keys(NamedTuple):
    """Holds the uids and the keys of a stage's tasks, or of just one pipeline or stage."""

    kind: str
    within: Hashable
    uids: Sequence[str]
    keys: Sequence[Hashable]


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
    by_values = any(sweep.model.values for sweep in _sweeps(stored))
    keys = _positions if by_position else partial(_keys, by_values=by_values)
    known = {(each.kind, each.within): each for each in keys(stored)}
    unused = first_unused(state)
    for rounds_left in reversed(range(_MOST_ROUNDS)):
        uids, uids_used = _assign(keys(workflow.pipelines), known, unused)
        wanted = SessionUids(uids, _earlier_positions(used, uids, state))
        is_same = all(uids[uid] == used.uids.get(uid, uid) for uid in used.asked)
        if is_same and wanted.positions == used.positions:
            break
        used, workflow = wanted, compile_with(wanted)
        if not rounds_left:
            break
    comparable = workflow = _renamed(workflow, uids)
    if used.positions:
        workflow = _renamed(compile_with(SessionUids(uids)), uids)
    same = _same_copies(stored, workflow, comparable)
    settled = same.intersection(state.packed_uids()) if same else same
    unstarted = {uid: each.rest for each in state.rests() for uid in _uids_of_rest(each) if uid in same}
    new = {uid for each in _sweeps(workflow.pipelines) if each.axes for uid in copies.uids_of(each)}
    new.difference_update(state.uids() if new else ())
    return Matched(workflow, TaskPlaces(comparable.pipelines), uids, uids_used, settled, unstarted, new)


def _uids_of_rest(sweep: SweepState) -> Iterator[str]:
    uids = copies.uids_of(sweep.sweep)
    for run in tasks_around(sweep).rest_of(sweep):
        yield from uids[run.start - sweep.start : run.stop - sweep.start]


def _sweeps(pipelines: Iterable[PipelineSpec]) -> Iterator[Sweep]:
    return (sweep for each in pipelines for stage in each.stages for sweep in copies.sweeps_in(stage))


def _same_copies(stored: Sequence[PipelineSpec], workflow: Workflow, comparable: Workflow) -> set[str]:
    found = copies.equal_copies(_sweeps(stored), _sweeps(workflow.pipelines))
    if comparable is not workflow:
        found &= copies.equal_copies(_sweeps(stored), _sweeps(comparable.pipelines))
    # What a task has read of a watched file is known only from its own record.
    for sweep in _sweeps(stored) if found else ():
        if any(file.role in ("named", "depends_on_files") for file in sweep.model.files):
            found.difference_update(copies.uids_of(sweep))
    return found


def _keys(pipelines: Sequence[PipelineSpec], by_values: bool) -> Iterator[_Keys]:
    for pipeline, stage, key in stage_keys(pipelines, by_values):
        if stage is pipeline.stages[0]:
            yield _Keys("pipeline", key.pipeline, [pipeline.uid], [None])
        yield _Keys("stage", key, [stage.uid], [None])
        yield _Keys("task", key, copies.uids_in(stage), task_keys(stage, by_values))


def _positions(pipelines: Sequence[PipelineSpec]) -> Iterator[_Keys]:
    """Yields as `_keys` does, with positions for keys."""
    for first, pipeline in enumerate(pipelines):
        yield _Keys("pipeline", first, [pipeline.uid], [None])
        for second, stage in enumerate(pipeline.stages):
            yield _Keys("stage", (first, second), [stage.uid], [None])
            yield _Keys("task", (first, second), copies.uids_in(stage), range(len(stage.tasks)))


def first_unused(state: SessionState) -> dict[str, int]:
    """Returns for each kind of uid the first number that the session has never had."""
    stages = (stage.spec.uid for pipeline in state.pipelines.values() for stage in pipeline.stages)
    tasks = (task.spec.uid for task in state.in_memory())
    last_copies = (f"{place.prefix}{place.number + place.size - 1}" for place in state.sweeps)
    return identity.numbers_past((*state.pipelines, *stages, *tasks, *last_copies), state.uids_used)


def _assign(
    keys: Iterable[_Keys], known: Mapping[tuple[str, Hashable], _Keys], unused: Mapping[str, int]
) -> tuple[dict[str, str], dict[str, int]]:
    """Returns the session's uid for each of the workflow's, and the numbers that are unused after that."""
    uids: dict[str, str] = {}
    numbers = dict(unused)
    for kind, within, own, own_keys in keys:
        before = known.get((kind, within))
        if before and before.keys == own_keys:
            uids.update(zip(own, before.uids, strict=True))
            continue
        by_key = dict(zip(before.keys, before.uids, strict=True)) if before else {}
        for uid, key in zip(own, own_keys, strict=True):
            if key in by_key:
                uids[uid] = by_key[key]
            elif identity.is_counted(kind, uid):
                uids[uid] = identity.uid(kind, numbers[kind])
                numbers[kind] += 1
            else:  # The script has chosen it.
                uids[uid] = uid
    return uids, numbers


def _earlier_positions(used: SessionUids, uids: Mapping[str, str], state: SessionState) -> dict[str, int]:
    """Returns the session's order of the tasks that others refer to, or nothing if the workflow has kept that.

    `uids` is in the workflow's order.
    """
    if not used.asked:
        return {}
    before = dict(zip(state.uids(), count()))
    positions = {uid: before[new] for uid, new in uids.items() if uid in used.asked and new in before}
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
                replace(stage, uid=uids[stage.uid], tasks=_renamed_tasks(stage, names))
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


def _renamed_tasks(stage: StageSpec, names: Mapping[str, str]) -> tuple[TaskSpec, ...] | SweptTasks:
    if isinstance(stage.tasks, SweptTasks):
        return SweptTasks(tuple(part for each in stage.tasks.sweeps for part in _renamed_sweep(each, names)))
    return tuple(_renamed_task(task, names) for task in stage.tasks)


def _renamed_sweep(sweep: Sweep, names: Mapping[str, str]) -> Iterator[Sweep]:
    """Yields the sweep with its new uids, cut wherever those do not count on."""
    uids = [names[uid] for uid in copies.uids_of(sweep)]
    renamed = replace(sweep, model=replace(_renamed_task(sweep.model, names), uid=sweep.model.uid))
    start = 0
    while start < len(uids):
        stop = start + _length_of_run(uids, start)
        yield from copies.cut(renamed, start, stop, uids[start])
        start = stop


def _length_of_run(uids: Sequence[str], start: int) -> int:
    """Returns how many of the uids count on from the one at `start`, with that one."""
    first, most = uids[start], len(uids) - start
    if not (identity.is_counted("task", first) and first.isascii()):
        return 1
    return next((at for at, uid in enumerate(copies.each_uid(first, most)) if uids[start + at] != uid), most)


def _renamed_task(task: TaskSpec, names: Mapping[str, str]) -> TaskSpec:
    if task.after:
        task = replace(task, after=tuple(replace(each, group=names[each.group]) for each in task.after))
    if task.annotations:
        inputs, outputs, producers = task.annotations
        sides = (entry.partition(":") for entry in inputs)
        inputs = tuple((names[uid] if uid in producers else uid) + colon + file for uid, colon, file in sides)
        task = replace(task, annotations=(inputs, outputs, tuple(names[uid] for uid in producers)))
    return replace(task, uid=names[task.uid], colocate=names.get(task.colocate, task.colocate))
