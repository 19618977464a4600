"""Estimates when the work will be done, from the times of similar tasks.

Where nothing is known, nothing is said.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from ensemble.journal.queries import stages_ahead
from ensemble.journal.state import SessionState, TaskState
from ensemble.model.shape import Shape
from ensemble.model.states import DONE, FINAL, RUNNING
from ensemble.text import count
from ensemble.views.kinds import TaskKind, kind_of, stage_name
from ensemble.views.occupancy import Occupancy

# A task that has run this much longer than the longest of its kind is not like them after all.
_OVERDUE = 1.5


class Forecast(NamedTuple):
    seconds: float
    at_least: bool
    """Whether there is work of unknown length besides."""
    basis: str


@dataclass
class _Times:
    """Sums up the run times of the tasks of one kind: those done, those running and those ahead."""

    done: int = 0
    total: float = 0
    longest: float = 0
    running: list[float] = field(default_factory=list)
    """The time that each has left."""
    ahead: int = 0
    ahead_seconds: float = 0


def forecast(state: SessionState, job: Occupancy, on_failure: str, now: float) -> Forecast | None:
    """Estimates the time left as the longest pipeline's, or as what the job's capacity allows if that is more.

    Returns None if there is nothing to go by for any unfinished task.
    """
    kinds = _measured(state)
    longest_pipeline = 0.0
    declared = unknown = 0
    open_ended = False
    for pipeline in state.pipelines.values():
        if not (ahead := set(stages_ahead(pipeline, on_failure))):
            continue
        open_ended |= pipeline.suspended
        length = 0.0
        for position, stage in enumerate(pipeline.stages):
            if stage not in ahead:
                continue
            open_ended |= stage.spec.callback
            name, slowest = stage_name(stage, position), 0.0
            for task in stage.tasks:
                if task.state in FINAL or task.due:
                    continue
                times = kinds[kind_of(task, name)]
                if (left := _time_left(task, times, now)) is None:
                    unknown += 1
                    continue
                declared += not times.done
                slowest = max(slowest, left)
                if task.state == RUNNING:
                    times.running.append(left)
                else:
                    times.ahead += 1
                    times.ahead_seconds += left
            length += slowest
        longest_pipeline = max(longest_pipeline, length)
    if not (active := {kind: times for kind, times in kinds.items() if times.running or times.ahead}):
        return None
    measured = sum(times.done for times in active.values())
    sources = [f"the mean times of {count(measured, 'like task')} that finished"] if measured else []
    sources += [f"the `duration` of {count(declared, 'task')}"] if declared else []
    basis = f"from {' and '.join(sources)}"
    basis += f"; there is nothing to go by for {count(unknown, 'task')}" if unknown else ""
    basis += "; the script may add work or hold it back" if open_ended else ""
    return Forecast(max(longest_pipeline, _load(active, job)), bool(unknown) or open_ended, basis)


def _measured(state: SessionState) -> defaultdict[TaskKind, _Times]:
    kinds: defaultdict[TaskKind, _Times] = defaultdict(_Times)
    for pipeline in state.pipelines.values():
        for position, stage in enumerate(pipeline.stages[: pipeline.begun]):
            name = stage_name(stage, position)
            for task in stage.tasks:
                if task.state == DONE and task.started is not None and task.ended is not None:
                    times = kinds[kind_of(task, name)]
                    took = (task.due.time if task.due else task.ended) - task.started
                    times.done += 1
                    times.total += took
                    times.longest = max(times.longest, took)
    return kinds


def _time_left(task: TaskState, times: _Times, now: float) -> float | None:
    """Estimates the seconds that a task still needs. Returns None if nothing is known, or it is overdue."""
    usual = times.total / times.done if times.done else task.spec.duration
    longest = times.longest if times.done else usual
    if not (times.done or usual):
        return None
    spent = now - task.started if task.state == RUNNING and task.started is not None else 0
    if spent > _OVERDUE * longest + 1:
        return None
    return usual - spent if spent < usual else max(0, longest - spent) / 2


def _load(kinds: dict[TaskKind, _Times], job: Occupancy) -> float:
    """Returns the time that the scarcest resource is needed for, or that one kind's waves take."""
    cores = gpus = launches = waves = 0.0
    rules = job.allocation.rules
    for kind, times in kinds.items():
        seconds = sum(times.running) + times.ahead_seconds
        its_cores, its_gpus = job.need(kind.shape)
        cores += seconds * its_cores / max(1, job.cores)
        gpus += seconds * its_gpus / max(1, job.gpus)
        if rules.max_launches and job.uses_launcher(kind.shape):
            launches += seconds / rules.max_launches
        if times.ahead:
            slots = max(_at_once(kind.shape, job), len(times.running), 1)
            rounds, last = divmod(times.ahead - 1, slots)
            idle = slots - len(times.running)
            free_in = 0 if last < idle else sorted(times.running)[last - idle]
            waves = max(waves, free_in + (rounds + 1) * times.ahead_seconds / times.ahead)
    return max(cores, gpus, launches, waves)


def _at_once(shape: Shape, job: Occupancy) -> int:
    """Returns how many such tasks can run at once, within the launcher's caps."""
    rules, most = job.allocation.rules, job.at_once(shape)
    if not job.uses_launcher(shape):
        return most
    spread = job.fewest_nodes(shape)
    on_a_node = (rules.max_launches_per_node, rules.max_multi_node if spread > 1 else 0)
    caps = (rules.max_launches, *(cap * len(job.nodes) // spread for cap in on_a_node))
    return min([most, *filter(None, caps)])
