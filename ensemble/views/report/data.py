"""Gathers what the page's scripts draw from.

It is in columns, and what repeats is stored once and referred to by number.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, Generic, TypeVar, get_args

from ensemble.journal.task_state import TaskState
from ensemble.model.cause import Cause
from ensemble.model.shape import WHOLE_GPU, Shape
from ensemble.model.states import FAILED
from ensemble.summary.kinds import stage_name
from ensemble.text import printable, shorten
from ensemble.views import job_phrases, phrases, summary
from ensemble.views.job_nodes import NodeType, config_of
from ensemble.views.observer import Observer
from ensemble.views.report.arrangement import arrange, rows_of
from ensemble.views.spans import AttemptSpan, JobSpan, Result, tasks_shown
from launch_methods.layout import Slot
from resource_configs.idlist import format_ids

_Key = TypeVar("_Key", bound=Hashable)
_COLOURS = 6
# Each is a read on a parallel file system.
_OUTPUTS_KEPT = 300


class _Numbers(dict[_Key, int], Generic[_Key]):
    """Gives each key the next number when it is first looked up."""

    def __missing__(self, key: _Key) -> int:
        self[key] = len(self)
        return self[key]


def gather(observer: Observer, jobs: Sequence[JobSpan], attempts: Sequence[AttemptSpan]) -> dict[str, Any]:
    """Returns the data for the page's scripts.

    Times are on an axis of seconds that leaves out those in which no job ran.
    """
    kinds: _Numbers[NodeType] = _Numbers()
    patterns: _Numbers[tuple[NodeType, Shape, tuple[Slot, ...]]] = _Numbers()
    causes: _Numbers[Cause | None] = _Numbers({None: 0})
    drawn_jobs = []
    shifts, rows = {}, {}
    places = arrange(jobs, may_overlap=observer.state.pools is not None)
    for job in jobs:
        shift, first_row, is_after_a_gap = places[job]
        shifts[job] = shift
        rows[job] = {name: row for row, name in enumerate(job.nodes, first_row)}
        drawn_jobs.append(
            {
                "name": _clean(job_phrases.with_pool(job.job)),
                "unix": job.started,
                "start": job.started + shift,
                "ready": job.ready + shift,
                "end": job.ended + shift,
                "afterGap": is_after_a_gap,
                "row": first_row,
                "rows": rows_of(job),
                "nodeEnds": [job.end_of(name) + shift for name in job.nodes],
                "nodes": [_clean(name) for name in job.nodes],
                "kinds": [kinds[kind] for kind in job.nodes.values()],
            }
        )

    def place(span: AttemptSpan) -> list[int]:
        """Encodes where an attempt ran, in rank order: a first node, how many follow it, their pattern; and so on."""
        flat: list[int] = []
        attempt, nodes, row_of = span.attempt, span.job.nodes, rows[span.job]
        for run in (attempt.end.observed or attempt.layout).runs:
            last = None
            for name in filter(nodes.__contains__, run.nodes):
                if nodes[name] is last and row_of[name] == flat[-3] + flat[-2]:
                    flat[-2] += 1
                else:
                    last = nodes[name]
                    flat += (row_of[name], 1, patterns[last, attempt.shape, run.slots])
        return flat

    tasks, legend = _tasks(observer, attempts, causes)
    number_of = {task: number for number, task in enumerate(tasks_shown(observer.state))}
    position_of, results = {job: position for position, job in enumerate(jobs)}, get_args(Result)
    columns = {
        "task": [number_of[each.task] for each in attempts],
        "job": [position_of[each.job] for each in attempts],
        "start": [round(each.started + shifts[each.job], 3) for each in attempts],
        "end": [round(each.ended + shifts[each.job], 3) for each in attempts],
        "result": [results.index(each.result) for each in attempts],
        "cause": [causes[each.attempt.end.cause] for each in attempts],
        "place": [place(each) for each in attempts],
    }
    return {
        "jobs": drawn_jobs,
        "kinds": [_kind(kind) for kind in kinds],
        "patterns": [_pattern(*key, kinds) for key in patterns],
        "causes": [printable(shorten(phrases.cause(cause), 1000)) if cause else "" for cause in causes],
        "results": results,
        "legend": legend,
        "tasks": tasks,
        "attempts": columns,
    }


def _tasks(
    observer: Observer, attempts: Sequence[AttemptSpan], causes: _Numbers[Cause | None]
) -> tuple[dict[str, Any], list[str]]:
    """Returns the columns of the tasks, and the names of the stages that have a colour."""
    state, tasks = observer.state, tasks_shown(observer.state)
    stages = {
        stage: "services" if pipeline.spec.services else stage_name(stage, position)
        for pipeline in dict.fromkeys(
            [*state.pipelines.values(), *(each.task.stage.pipeline for each in state.replaced)]
        )
        for position, stage in enumerate(pipeline.stages)
    }
    if len({stage.spec.name for stage in stages}) <= _COLOURS:
        stages = {stage: stage.spec.name or name for stage, name in stages.items()}
    # The stages that cover most of the timeline get the colours.
    area: defaultdict[str, float] = defaultdict(float)
    for each in attempts:
        area[stages[each.task.stage]] += (each.ended - each.started) * each.attempt.shape.ranks
    largest = sorted(area, key=lambda name: -area[name])[:_COLOURS]
    legend = [name for name in dict.fromkeys(stages.values()) if name in largest]
    colour = {name: i for i, name in enumerate(legend)}
    number_of = {stage: i for i, stage in enumerate(stages)}
    replaced = {each.task for each in state.replaced}
    states: _Numbers[str] = _Numbers()
    pins = {job.number: config_of(job, observer.config).launch.pin for job in state.jobs}
    columns = {
        "stagePaths": [_clean(stage.path) for stage in stages],
        "stageColours": [colour.get(name, _COLOURS) for name in stages.values()],
        "stage": [number_of[task.stage] for task in tasks],
        "name": [
            _clean(f"{task.spec.name or task.spec.uid} (replaced)" if task in replaced else task.spec.name)
            for task in tasks
        ],
        "uid": [_clean(task.spec.uid) for task in tasks],
        "state": [states[task.state] for task in tasks],
        "states": list(states),
        "cause": [causes[task.cause] for task in tasks],
        "cpu": [task.usage and round(task.usage.cpu_seconds, 2) for task in tasks],
        "memory": [task.usage and round(task.usage.peak_mb) for task in tasks],
        "pinned": [int(pins.get(task.job, True) and not task.end.unpinned) for task in tasks],
        "output": _outputs(observer, tasks[: len(state.tasks)]),
    }
    return columns, [_clean(name) for name in legend]


def _outputs(observer: Observer, tasks: Sequence[TaskState]) -> dict[int, str]:
    failed = [(number, task) for number, task in enumerate(tasks) if task.state == FAILED and task.attempts]
    ends = (
        (number, summary.last_output(observer.session, task, 12)) for number, task in failed[:_OUTPUTS_KEPT]
    )
    return {number: "\n".join(shorten(line, 300) for line in lines) for number, lines in ends if lines}


def _kind(kind: NodeType) -> dict[str, Any]:
    topology = kind.topology
    domains: dict[tuple[int, int], dict[str, Any]] = {}
    domain_of = {core.index: (core.socket, core.numa) for core in topology.cores}
    several = len(set(domain_of.values())) > len({core.socket for core in topology.cores})
    for socket, numa in sorted(set(domain_of.values())):
        title = f"socket {socket}" + (f", NUMA {numa}" if several else "")
        domains[socket, numa] = {"title": title, "cores": [], "gpus": []}
    for index, domain in domain_of.items():
        domains[domain]["cores"].append(index)
    for gpu in kind.hardware.gpus:
        near = next((domain_of[core] for core in gpu.cores if core in domain_of), next(iter(domains)))
        domains[near]["gpus"].append(gpu.id)
    tiles = any(gpu.id != gpu.device for gpu in topology.gpus)
    return {
        "cores": kind.cores,
        "gpus": kind.gpus,
        "gpuNoun": "tile" if tiles else "GPU",
        "reserved": topology.reserved,
        "domains": list(domains.values()),
    }


def _pattern(
    kind: NodeType, shape: Shape, slots: tuple[Slot, ...], kinds: _Numbers[NodeType]
) -> dict[str, Any]:
    """Describes what a task's slots hold of one kind of node.

    A band is a part of a node's row in the timeline: its top, its bottom, and how much of it is held.
    """
    holding = kind.holding(shape, slots)
    threads = [float(holding.exactly.cpus >> cpu & 1) for core in kind.hardware.cores for cpu in core.cpus]
    core_of = kind.core_index
    return {
        "kind": kinds[kind],
        "cores": holding.cores,
        "gpus": holding.gpus,
        "coreBands": _bands(threads),
        "gpuBands": _bands([share / WHOLE_GPU for share in holding.exactly.gpus]),
        "ranks": [
            [sorted({core_of[cpu] for cpu in slot.cpus if cpu in core_of}), slot.gpus, format_ids(slot.cpus)]
            for slot in slots
        ],
    }


def _bands(shares: Sequence[float]) -> list[float]:
    flat: list[float] = []
    for position, share in enumerate(shares):
        bottom = round((position + 1) / len(shares), 5)
        if share and position and shares[position - 1] == share:
            flat[-2] = bottom
        elif share:
            flat += (round(position / len(shares), 5), bottom, share)
    return flat


def _clean(name: str) -> str:
    return name if name.isprintable() else phrases.line(name, 1000)
