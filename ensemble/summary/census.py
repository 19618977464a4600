"""Counts a session's tasks and pipelines in classes, which is all that `status` and the advice need of most."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from msgspec import Struct

from ensemble.journal.state import SessionState
from ensemble.journal.swept import StageTasks
from ensemble.journal.task_state import PipelineState, StageState, TaskState
from ensemble.model.states import DONE, RUNNING, State
from ensemble.summary.kinds import TaskKind, kind_of, stage_name
from ensemble.summary.standing import Standing, standing_of
from ensemble.summary.tally import Tally
from ensemble.summary.usage import KindUsage, RunTimes, UsageMeter
from launch_methods.layout import Layout


class Alike(NamedTuple):
    """Stands for pipelines that have got equally far, with stages of like names and tasks of equal standings."""

    example: PipelineState
    """The first of them."""
    number: int
    """That of the example. Pipelines are numbered from 0, in the order in which they were added."""
    size: int
    slot: int
    """What `Census.slot_of` returns for each of them."""


class Group(NamedTuple):
    """Stands for the tasks of one stage that have one standing."""

    standing: Standing
    size: int
    first: int
    """The position of the first of them in the stage."""
    slot: int


class RunKind(Struct, frozen=True, array_like=True, gc=False):
    """Holds what some running tasks have in common."""

    kind: TaskKind
    duration: float
    is_service: bool
    pool: str
    job: int


class Run(Struct, array_like=True, gc=False):
    """Describes a running task that holds its place."""

    pipeline: int
    stage: int
    """Its stage's position in the pipeline."""
    started: float
    layout: Layout


Runs = dict[RunKind, dict[int, Run]]
"""Running tasks by what they have in common, and then by index."""


class Census:
    """Answers questions about all of a session's tasks, at one moment.

    This class walks a whole state. `PartialCensus` gives the same answers from a summary, where a walk over
    `state.tasks` or `state.pipelines` is slow, and a stage's `tasks` lists only those that have been asked for.
    """

    def __init__(self, state: SessionState) -> None:
        self.state = state
        self._tallies: dict[StageState, Tally[Standing]] = {}
        self._groups: dict[StageState, list[Group]] = {}

    @cached_property
    def alike(self) -> list[Alike]:
        """Returns all pipelines in classes, in the order of their examples."""
        return [Alike(pipeline, number, 1, number) for number, pipeline in enumerate(self._pipelines)]

    def slot_of(self, number: int) -> int:
        return number

    def members(self, alike: Alike) -> Iterator[int]:
        """Yields the numbers of these pipelines, in order."""
        yield alike.number

    def pipeline(self, number: int) -> PipelineState:
        return self._pipelines[number]

    def pipeline_names(self) -> Iterator[str]:
        """Yields the names of all pipelines, in order."""
        return (pipeline.name for pipeline in self._pipelines)

    def task_in(self, stage: StageState, position: int) -> TaskState:
        return stage.tasks[position]

    def task(self, index: int) -> TaskState:
        for place in self.state.sweeps:
            if 0 <= index - place.first < place.size:
                tasks = self.state.tasks_around(place)
                return tasks[index - tasks.first]
        return self._by_index[index]

    @cached_property
    def runs(self) -> Runs:
        runs: Runs = {}
        for number, pipeline in enumerate(self._pipelines):
            for position, stage in enumerate(pipeline.stages):
                note_runs(runs, stage, number, position)
        return runs

    @cached_property
    def run_times(self) -> dict[TaskKind, RunTimes]:
        """Returns the run times of the tasks that are done, services aside."""
        times: dict[TaskKind, RunTimes] = {}
        for _, kind, seconds in self._done():
            (times.get(kind) or times.setdefault(kind, RunTimes())).add(seconds)
        return times

    @cached_property
    def usage(self) -> dict[TaskKind, KindUsage]:
        """Returns what the tasks that are done have used, services aside."""
        kinds: dict[TaskKind, KindUsage] = {}
        meter = UsageMeter(kinds, self.state.jobs)
        for task, kind, seconds in self._done():
            meter.add(task, kind, seconds)
        return kinds

    def tally(self, stage: StageState) -> Tally[Standing]:
        """Returns the standing of each of the stage's tasks."""
        if (tally := self._tallies.get(stage)) is None:
            tally = self._tallies[stage] = Tally()
            if not isinstance(tasks := stage.tasks, StageTasks):
                for position, task in enumerate(tasks):
                    tally.put(position, standing_of(task, now=0))
                return tally
            lay_out(tally, tasks, now=0)
            for position, task in tasks.in_memory.items():
                tally.put(position, standing_of(task, now=0))
            for each in tasks.sweeps:
                done = standing_of(TaskState(each.rest.spec, stage, -1, DONE), now=0)
                for position in tasks.packed_positions(each.positions):
                    tally.put(position, done)
        return tally

    # The rest is the same for a whole state and for a summary.

    def groups(self, stage: StageState) -> list[Group]:
        """Returns the stage's tasks in groups, in the order of their first."""
        if (groups := self._groups.get(stage)) is None:
            tally = self.tally(stage)
            groups = [Group(tally.value(slot), size, first, slot) for slot, size, first in tally.classes()]
            self._groups[stage] = groups
        return groups

    def counts(self, pipeline: PipelineState) -> Counter[State]:
        counts: Counter[State] = Counter()
        for stage in pipeline.stages:
            for group in self.groups(stage):
                counts[group.standing.state] += group.size
        return counts

    def numbers_where(self, is_wanted: Callable[[PipelineState], object]) -> list[int]:
        """Returns the numbers of the wanted pipelines, in order. Pipelines that are alike get the same answer."""
        return sorted(
            number for alike in self.alike if is_wanted(alike.example) for number in self.members(alike)
        )

    def tasks_where(self, is_wanted: Callable[[Standing], object]) -> Iterator[TaskState]:
        """Yields the tasks of the wanted standings, by pipeline, then by stage, and then by group."""

        def has_any(pipeline: PipelineState) -> bool:
            return any(is_wanted(group.standing) for stage in pipeline.stages for group in self.groups(stage))

        for number in self.numbers_where(has_any):
            for stage in self.pipeline(number).stages:
                for group in self.groups(stage):
                    if is_wanted(group.standing):
                        yield from self.tasks_of(stage, group)

    def tasks_of(self, stage: StageState, group: Group) -> Iterator[TaskState]:
        return (self.task_in(stage, position) for position in self.tally(stage).members(group.slot))

    def first_task(self, is_wanted: Callable[[Standing], object]) -> TaskState | None:
        """Returns the first task of a wanted standing, by pipeline and stage."""
        for alike in self.alike:
            for stage in alike.example.stages:
                for group in self.groups(stage):
                    if is_wanted(group.standing):
                        return self.task_in(stage, group.first)
        return None

    @cached_property
    def _pipelines(self) -> list[PipelineState]:
        return list(self.state.pipelines.values())

    @cached_property
    def _by_index(self) -> dict[int, TaskState]:
        return {task.index: task for task in self.state.in_memory()}

    def _done(self) -> Iterator[tuple[TaskState, TaskKind, float]]:
        for pipeline in self._pipelines:
            if not pipeline.spec.services:
                for position, stage in enumerate(pipeline.stages):
                    name = stage_name(stage, position)
                    for task in chain(stage.in_memory, _packed_copies(stage)):
                        if task.state == DONE and (seconds := task.run_seconds) is not None:
                            yield task, kind_of(task, name), seconds


def _packed_copies(stage: StageState) -> Iterable[TaskState]:
    tasks = stage.tasks
    return map(tasks.peek, tasks.packed_positions(range(len(tasks)))) if isinstance(tasks, StageTasks) else ()


def lay_out(tally: Tally[Standing], tasks: StageTasks, now: float) -> None:
    """Fills an empty tally for a stage with sweeps, with all the copies of each in a block."""
    for part in tasks.parts():
        if isinstance(part, TaskState):
            tally.put(len(tally), standing_of(part, now))
        else:
            tally.add_block(part.sweep.size, standing_of(part.rest, now))


def note_runs(runs: Runs, stage: StageState, pipeline: int, position: int) -> None:
    """Adds the running ones of `stage.in_memory`. One whose outputs are being staged has given its place back."""
    for task in stage.in_memory if stage.unfinished else ():
        if task.state == RUNNING and task.due is None:
            assert task.started is not None and task.layout is not None, "it runs"
            kind = kind_of(task, stage_name(stage, position))
            common = RunKind(kind, task.spec.duration, stage.pipeline.spec.services, task.spec.pool, task.job)
            alike = runs.setdefault(common, {})
            alike[task.index] = Run(pipeline, position, task.started, task.layout)
