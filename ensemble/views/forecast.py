"""Estimates when the work will be done, from the times of similar tasks.

Where nothing is known, nothing is said.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ensemble.journal.order import graph_of
from ensemble.journal.skipping import blocks
from ensemble.journal.task_state import PipelineState, StageState, TaskState
from ensemble.model.states import RUNNING
from ensemble.model.task import RunningLimit
from ensemble.summary.census import Alike, Census
from ensemble.summary.kinds import TaskKind, kind_of, stage_name
from ensemble.summary.usage import RunTimes
from ensemble.text import count
from ensemble.views.occupancy import Occupancy

# A task that has run this much longer than the longest of its kind is not like them after all.
_OVERDUE = 1.5
_MOST_TASKS_FOLLOWED = 5000
"""To follow `after`, each unfinished task has to be loaded."""


class Forecast(NamedTuple):
    seconds: float
    at_least: bool
    """Whether there is work of unknown length besides."""
    basis: str


@dataclass
class _Work:
    """Sums up the time that the tasks of one kind still need."""

    running: list[float] = field(default_factory=list)
    """The time that each has left."""
    ahead: int = 0
    ahead_seconds: float = 0
    ahead_by_limit: Counter[RunningLimit] = field(default_factory=Counter)


_Kinds = dict[tuple[TaskKind, str], _Work]
"""By the kind of task, and the pool that it names."""


def forecast(census: Census, jobs: Collection[Occupancy], on_failure: str, now: float) -> Forecast | None:
    """Estimates the time left as the longest chain's, or as what the running jobs' capacity allows if that is more.

    Returns None if there is nothing to go by for any unfinished task.
    """
    left = _WorkLeft(census, on_failure, now)
    if not left.kinds:
        return None
    kinds = {kind for kind, _ in left.kinds}
    measured = sum(census.run_times[kind].tasks for kind in kinds if kind in census.run_times)
    sources = [f"the mean times of {count(measured, 'similar task')} that finished"] if measured else []
    sources += [f"the `duration` of {count(left.declared, 'task')}"] if left.declared else []
    basis = f"from {' and '.join(sources)}"
    basis += f"; there is nothing to go by for {count(left.unknown, 'task')}" if left.unknown else ""
    basis += "; the script may add work or hold it back" if left.is_open_ended else ""
    is_too_large = left.has_dependents and census.state.unfinished > _MOST_TASKS_FOLLOWED
    basis += "; there are too many tasks to follow their `after`" if is_too_large else ""
    chain = left.longest_chain(now) if left.has_dependents and not is_too_large else 0
    if census.state.pools:
        load, without_a_job = _load_of_pools(left.kinds, jobs)
        basis += f"; with the {count(len(jobs), 'job')} running now"
        basis += f", which cannot take {count(without_a_job, 'task')}" if without_a_job else ""
    else:
        load, without_a_job = _load(left.kinds, list(jobs)), 0
    seconds = max(left.longest_pipeline, chain, load, left.longest_entry())
    return Forecast(seconds, bool(left.unknown or without_a_job) or left.is_open_ended or is_too_large, basis)


class _WorkLeft:
    """Adds up what the unfinished tasks still need, by kind and along each pipeline."""

    def __init__(self, census: Census, on_failure: str, now: float) -> None:
        self.kinds: _Kinds = defaultdict(_Work)
        self.longest_pipeline = 0.0
        self.declared = self.unknown = 0
        """How many tasks go by their `duration`, and how many have nothing to go by."""
        self.is_open_ended = self.has_dependents = False
        self._entry_seconds: defaultdict[RunningLimit, float] = defaultdict(float)
        self._census, self._on_failure = census, on_failure
        self._other_stages: dict[tuple[int, int], float] = {}
        """For each stage ahead, by its pipeline's slot and its position: the time that the other stages take."""
        for alike in census.alike:
            self._add_not_started(alike)
        self._add_running(now)

    def longest_entry(self) -> float:
        """Returns the longest time that `max_running` alone makes the copies take that have not started."""
        return max((seconds / limit.most for limit, seconds in self._entry_seconds.items()), default=0)

    def longest_chain(self, now: float) -> float:
        """Returns the time of the longest chain of tasks that come after each other."""
        state, tasks = self._census.state, self._census.state.unfinished_tasks()
        names = {
            stage: stage_name(stage, stage.pipeline.stages.index(stage))
            for pipeline in dict.fromkeys(task.stage.pipeline for task in tasks)
            for stage in self._stages_ahead(pipeline)
        }
        tasks = [task for task in tasks if task.stage in names]
        seconds = {task.spec.uid: self._time_left(task, names[task.stage], now) for task in tasks}
        return max(graph_of(tasks, state.groups).longest_ways(seconds).values(), default=0)

    def _time_left(self, task: TaskState, stage: str, now: float) -> float:
        """Returns 0 where there is nothing to go by."""
        expected = _expected(self._census.run_times.get(kind_of(task, stage)), task.spec.duration)
        if expected is None or task.due:
            return 0
        if task.state == RUNNING and task.started is not None:
            return expected.time_left(now - task.started) or 0
        return expected.usual

    def _add_not_started(self, alike: Alike) -> None:
        pipeline, slowest = alike.example, dict[int, float]()
        if not (ahead := set(self._stages_ahead(pipeline))):
            return
        self.is_open_ended |= pipeline.suspended or any(stage.spec.callback for stage in ahead)
        for position, stage in enumerate(pipeline.stages):
            if stage not in ahead:
                continue
            slowest[position] = 0
            for standing, size, _, _ in self._census.groups(stage):
                if standing.shape is None or standing.state == RUNNING or standing.outputs_due:
                    continue
                self.has_dependents |= standing.has_after
                kind = TaskKind(stage_name(stage, position), standing.program, standing.shape)
                done, tasks = self._census.run_times.get(kind), size * alike.size
                if (expected := _expected(done, standing.duration)) is None:
                    self.unknown += tasks
                    continue
                left = expected.usual
                self.declared += 0 if done else tasks
                work = self.kinds[kind, standing.pool]
                work.ahead += tasks
                work.ahead_seconds += tasks * left
                if standing.limit:
                    work.ahead_by_limit[standing.limit] += tasks
                    self._entry_seconds[standing.limit] += tasks * left
                slowest[position] = max(slowest[position], left)
        length = sum(slowest.values())
        self.longest_pipeline = max(self.longest_pipeline, length)
        self._other_stages |= {(alike.slot, position): length - own for position, own in slowest.items()}

    def _add_running(self, now: float) -> None:
        census = self._census
        for common, runs in census.runs.items():
            done, times_left = census.run_times.get(common.kind), []
            expected = _expected(done, common.duration)
            for run in runs.values():
                others = self._other_stages.get((census.slot_of(run.pipeline), run.stage))
                if others is None:
                    continue
                if expected is None or (left := expected.time_left(now - run.started)) is None:
                    self.unknown += 1
                    continue
                times_left.append(left)
                if left + others > self.longest_pipeline:
                    self.longest_pipeline = left + others
            if times_left:
                self.declared += 0 if done else len(times_left)
                self.kinds[common.kind, common.pool].running += times_left

    def _stages_ahead(self, pipeline: PipelineState) -> Iterator[StageState]:
        """Does what `Outlook.stages` does, by standings alone. A task with `at_least` is taken to be spared."""
        if pipeline.ended or pipeline.spec.services:
            return
        has_failures = False
        for stage in pipeline.stages:
            standings = [group.standing for group in self._census.groups(stage)]
            if has_failures and stage.unfinished and not any(each.has_at_least for each in standings):
                return
            has_failures = any(
                blocks(each.state, each.failed_fatally, self._on_failure) for each in standings
            )
            if stage.unfinished or (stage.spec.callback and not (stage.called_back or has_failures)):
                yield stage


class _Expected(NamedTuple):
    """Says how many seconds the tasks of one kind take."""

    usual: float
    longest: float

    def time_left(self, spent: float) -> float | None:
        """Estimates the seconds that a running task still needs. Returns None if it is overdue."""
        usual, longest = self
        if spent < usual:
            return usual - spent
        return None if spent > _OVERDUE * longest + 1 else max(0, longest - spent) / 2


def _expected(done: RunTimes | None, duration: float) -> _Expected | None:
    """Goes by the like tasks that are done, or else by the `duration`. Returns None if there is neither."""
    if done:
        return _Expected(done.mean, done.longest)
    return _Expected(duration, duration) if duration else None


def _load_of_pools(kinds: _Kinds, jobs: Collection[Occupancy]) -> tuple[float, int]:
    """Returns the time that the busiest set of jobs needs for the work that no other job can take.

    With it comes the number of tasks that none of the jobs can take.
    """
    takers = {
        (kind, pool): frozenset(job for job in jobs if job.could_run(kind.shape, pool))
        for kind, pool in kinds
    }
    loads = (
        _load(
            {key: kinds[key] for key, own in takers.items() if own and own <= some},
            [job for job in jobs if job in some],
        )
        for some in set(takers.values())
        if some
    )
    return max(loads, default=0), sum(kinds[key].ahead for key, own in takers.items() if not own)


def _load(kinds: _Kinds, jobs: Sequence[Occupancy]) -> float:
    """Returns the time that the scarcest resource is needed for, or that one kind's waves take."""
    cores = gpus = launches = waves = 0.0
    all_cores, all_gpus = sum(job.cores for job in jobs), sum(job.gpus for job in jobs)
    caps = [job.rules.max_launches for job in jobs]
    max_launches = sum(caps) if all(caps) else 0
    idle_jobs = [job.busy.idle for job in jobs]
    for (kind, _), work in kinds.items():
        idle_job = next((each for each in idle_jobs if each.fits(kind.shape)), idle_jobs[0])
        seconds, needs = sum(work.running) + work.ahead_seconds, idle_job.needs(kind.shape)
        cores += seconds * min(needs.cores, all_cores) / max(1, all_cores)
        gpus += seconds * needs.gpus / max(1, all_gpus)
        if max_launches and idle_job.uses_launcher(kind.shape):
            launches += seconds / max_launches
        if work.ahead:
            at_once = sum(each.at_once(kind.shape) for each in idle_jobs)
            if work.ahead_by_limit.total() == work.ahead:
                at_once = min(at_once, sum(limit.most for limit in work.ahead_by_limit))
            slots = max(at_once, len(work.running), 1)
            rounds, last = divmod(work.ahead - 1, slots)
            idle = slots - len(work.running)
            free_in = 0 if last < idle else sorted(work.running)[last - idle]
            waves = max(waves, free_in + (rounds + 1) * work.ahead_seconds / work.ahead)
    return max(cores, gpus, launches, waves)
