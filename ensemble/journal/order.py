"""Gives the order among some of a session's tasks. It looks at no others, so a summary need not load them."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator

from msgspec.structs import replace

from ensemble.journal.members import WholeSweep, objects_of, parts_of, sweep_with
from ensemble.journal.state import SessionState
from ensemble.journal.swept import SweepState
from ensemble.journal.task_state import PipelineState, StageState, TaskState
from ensemble.model.graph import Graph, Groups
from ensemble.model.states import DONE
from ensemble.model.task import PipelineSpec, StageSpec, TaskSpec


def graph_of(tasks: Iterable[TaskState], groups: Groups) -> Graph:
    """Returns the order among just these tasks."""
    by_stage: dict[StageState, list[TaskSpec]] = {}
    for task in tasks:
        by_stage.setdefault(task.stage, []).append(task.spec)

    def stages(pipeline: PipelineState) -> Iterator[StageSpec]:
        return (
            StageSpec(each.spec.uid, tuple(by_stage[each])) for each in pipeline.stages if each in by_stage
        )

    pipelines = dict.fromkeys(stage.pipeline for stage in by_stage)
    specs = [spec for each in by_stage.values() for spec in each]
    uids, named = {spec.uid for spec in specs}, {each.group for spec in specs for each in spec.after}
    among_these = {name: [uid for uid in groups[name] if uid in uids] for name in named if name in groups}
    return Graph((PipelineSpec(each.spec.uid, tuple(stages(each))) for each in pipelines), among_these)


def node_of(sweep: SweepState) -> str:
    """Returns the name of a sweep's rest in a graph."""
    return f"the rest from {sweep.sweep.model.uid}"


def graph_with_rests(
    state: SessionState, tasks: Collection[TaskState], sweeps: Collection[SweepState]
) -> tuple[Graph, list[TaskState]]:
    """Returns the order among these tasks and the rests of these sweeps, and the task of each of its nodes.

    A copy gets an object, and so leaves its rest, if a group has it without all the others.
    """
    if not sweeps:
        return graph_of(tasks, state.groups), list(tasks)
    nodes, rests = dict.fromkeys(tasks), dict.fromkeys(sweeps)
    named = {each.group for task in (*nodes, *(sweep.rest for sweep in rests)) for each in task.spec.after}
    parts = {name: parts_of(name, state) for name in named}
    for uid in (part for each in parts.values() for part in each if isinstance(part, str)):
        if state.state_of_copy(uid) not in (None, DONE) and sweep_with(uid, state) in rests:
            nodes[state.tasks[uid]] = None
    for sweep in (each for each in rests if each.rest.copies):
        nodes[dataclasses.replace(sweep.rest, spec=replace(sweep.rest.spec, uid=node_of(sweep)))] = None
    groups = {name: list(_nodes_in(parts[name])) for name in named if name in state.groups}
    return graph_of(nodes, groups), list(nodes)


def _nodes_in(parts: Iterable[str | WholeSweep]) -> Iterator[str]:
    for part in parts:
        if isinstance(part, str):
            yield part
        else:
            yield node_of(part.sweep)
            yield from (task.spec.uid for task in objects_of(part.sweep))
