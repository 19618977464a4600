"""Holds the pipelines and tasks of a session, and finds them without an object for each copy of a sweep."""

import heapq
import sys
from bisect import insort
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from operator import attrgetter
from typing import cast

from msgspec.structs import force_setattr, replace

from ensemble.journal.on_demand import OnDemand
from ensemble.journal.swept import StageTasks, SweepPlace, SweepState, find_copy, stays_compact
from ensemble.journal.task_state import PipelineState, StageState, TaskState
from ensemble.model.copies import counted_uids
from ensemble.model.shape import Shape
from ensemble.model.states import (
    DONE,
    FINAL,
    PENDING,
    RUNNING,
    WAITING,
    State,
)
from ensemble.model.task import PipelineSpec, StageSpec, Sweep, SweptTasks, TaskSpec


@dataclass(eq=False, repr=False, kw_only=True)
class TaskTable:
    """Is the part of a `SessionState` that lists its tasks. Only the transitions there add or change any."""

    pipelines: dict[str, PipelineState] = field(default_factory=dict)
    tasks: dict[str, TaskState] = field(default_factory=dict)
    counts: Counter[State] = field(default_factory=Counter)
    """Tasks by state."""
    on_change: Callable[[TaskState], object] | None = None
    """If set, it is called with each task that a record adds, removes, repairs or moves to another state."""
    sweeps: list[SweepPlace] = field(default_factory=list)
    """The sweeps whose copies get an object only when they are asked for. See `swept.py`."""
    packs_copies: bool = True
    """Whether a sweep's copy loses its object when it is done. Whoever may still hold that turns this off."""
    _tasks_made: int = 0
    _listed_in_order: int = 0
    """How many tasks had been made when `tasks` was last walked."""
    _shapes: dict[Shape, Shape] = field(default_factory=dict)

    @property
    def unfinished(self) -> int:
        return self.counts[PENDING] + self.counts[WAITING] + self.counts[RUNNING]

    @property
    def has_all_tasks(self) -> bool:
        """Returns False once its user has dropped tasks that have ended, as an `Executor` does to save memory."""
        return len(self.tasks) == self.counts.total()

    def unfinished_tasks(self) -> list[TaskState]:
        for each in self.rests():
            if each.rest.state not in FINAL:
                each.rest.stage.make_rest(each)
        return self._unfinished_in_memory()

    def _unfinished_in_memory(self) -> list[TaskState]:
        return self._in_order(task for task in self.in_memory() if task.state not in FINAL)

    def undone_where(self, is_wanted: Callable[[TaskState], object]) -> list[TaskState]:
        """Does as `StageState.undone_where`, for the whole session."""
        for each in self.rests():
            if is_wanted(each.rest):
                each.rest.stage.make_rest(each)
        return self._in_order(task for task in self.in_memory() if task.state != DONE and is_wanted(task))

    def _in_order(self, tasks: Iterable[TaskState]) -> list[TaskState]:
        return sorted(tasks, key=attrgetter("index")) if self.sweeps else list(tasks)

    def in_memory(self) -> Iterable[TaskState]:
        """Returns all tasks but the copies of sweeps that have no object, in no order."""
        return self.tasks.loaded() if isinstance(self.tasks, OnDemand) else self.tasks.values()

    def examples(self) -> list[TaskState]:
        """Returns `in_memory`, and the rest of each sweep even if it is empty. Any task is like one but for texts."""
        return [*self.in_memory(), *(each.rest for each in self._sweep_states())]

    def rests(self) -> list[SweepState]:
        """Returns the sweeps that have copies which nobody has asked for."""
        return [each for each in self._sweep_states() if each.rest.copies]

    def compact_sweeps(self) -> list[Sweep]:
        """Returns the sweeps as they were added. A copy that is in memory may have another spec by now."""
        return [each.sweep for each in self._sweep_states()]

    def uids(self) -> list[str]:
        """Returns the uids of all tasks, in the workflow's order, and brings no copy into memory."""
        found: list[str] = []
        for tasks in (stage.tasks for pipeline in self.pipelines.values() for stage in pipeline.stages):
            for each in tasks if isinstance(tasks, list) else tasks.parts():
                if isinstance(each, TaskState):
                    found.append(each.spec.uid)
                else:
                    found += counted_uids(each.sweep.model.uid, each.sweep.size)
        return found

    def state_of_copy(self, uid: str) -> State | None:
        """Returns the state of a copy that is not in memory, and leaves it so. Returns None for any other uid."""
        if not (found := find_copy(self.sweeps, uid)):
            return None
        tasks = self.tasks_around(found[0])
        if tasks.is_packed(position := found[1] - tasks.first):
            return DONE
        each = None if position in tasks.in_memory else tasks.sweep_at(position)
        return each.rest.state if each else None

    def packed_uids(self) -> Iterator[str]:
        """Yields the uids of the copies that are packed. Each of them `is_settled`."""
        for each in self._sweep_states():
            uids, tasks = counted_uids(each.sweep.model.uid, each.sweep.size), each.rest.stage.tasks
            yield from (
                uids[at - each.start] for at in cast("StageTasks", tasks).packed_positions(each.positions)
            )

    def _sweep_states(self) -> Iterator[SweepState]:
        stages = dict.fromkeys(map(self.tasks_around, self.sweeps))
        return (each for tasks in stages for each in tasks.sweeps)

    def tasks_around(self, place: SweepPlace) -> StageTasks:
        """Returns the tasks of the stage that has this sweep."""
        stages = self.pipelines[place.pipeline].stages
        return cast("StageTasks", next(stage.tasks for stage in stages if stage.spec.uid == place.stage))

    def tasks_at(self, path: str) -> Iterator[TaskState]:
        """Yields the tasks that have exactly this path, in the order in which they were added."""
        stage_path, _, name = path.rpartition("/")
        self._load_copy(name)
        stages = dict.fromkeys(
            self.tasks_around(each) for each in self.sweeps if each.stage_path == stage_path
        )
        found = [self._listed_at(path), *(tasks.copies_named(name) for tasks in stages)]
        # A copy that is in memory is found twice, and may have been given another name.
        merged = groupby(heapq.merge(*found, key=attrgetter("index")))
        return (task for task, _ in merged if task.path == path)

    def _listed_at(self, path: str) -> Iterable[TaskState]:
        """Returns, in order, at least those tasks with this path that are not copies as their sweep makes them."""
        return self._in_order(
            task for task in self.in_memory() if path.endswith(task.spec.name or task.spec.uid)
        )

    def pipeline_specs(self) -> Iterator[PipelineSpec]:
        """Yields the pipelines as they are now, with all repairs and revisions."""

        def stages(pipeline: PipelineState) -> Iterator[StageSpec]:
            for stage in pipeline.stages:
                tasks = stage.tasks
                specs = tuple(task.spec for task in tasks) if isinstance(tasks, list) else tasks.specs()
                yield replace(stage.spec, tasks=specs)

        return (replace(each.spec, stages=tuple(stages(each))) for each in self.pipelines.values())

    def _standing_for(self, first: str, size: int) -> Iterable[TaskState]:
        """Returns the tasks with so many uids from the `first` on; of a compact sweep, its objects and its rest."""
        place, index = find_copy(self.sweeps, first) or (None, 0)
        if place is None or (place.first, place.size) != (index, size):
            return [self.tasks[uid] for uid in counted_uids(first, size)]
        tasks = self.tasks_around(place)
        sweep = cast("SweepState", tasks.sweep_at(index - tasks.first))
        return *tasks.in_memory_among(sweep.positions).values(), sweep.rest

    def _add(self, spec: StageSpec, pipeline: PipelineState) -> StageState:
        stage = StageState(spec, pipeline, unfinished=len(spec.tasks))
        if isinstance(spec.tasks, SweptTasks) and not (self.on_change or pipeline.spec.services):
            self._add_sweeps(stage, spec.tasks.sweeps)
        else:
            self._add_tasks(stage, spec.tasks)
        self.counts[PENDING] += len(spec.tasks)
        return stage

    def _add_tasks(self, stage: StageState, specs: Iterable[TaskSpec]) -> None:
        for spec in specs:
            task = TaskState(spec, stage, 0)
            self.enter(task)
            self._changed(task)

    def _add_sweeps(self, stage: StageState, sweeps: Sequence[Sweep]) -> None:
        if not any(stays_compact(sweep, len(self.sweeps)) for sweep in sweeps):
            self._add_tasks(stage, stage.spec.tasks)
            return
        self.make_swept(stage, len(stage.spec.tasks))
        for sweep in sweeps:
            if stays_compact(sweep, len(self.sweeps)):
                self.enter_sweep(stage, sweep)
            else:
                self._add_tasks(stage, sweep.copies())

    def make_swept(self, stage: StageState, size: int, first: int | None = None) -> StageTasks:
        """Readies an empty stage for sweeps. Its tasks get the indexes from `first` on, or with None the next."""
        if not isinstance(self.tasks, OnDemand):
            table = OnDemand[TaskState](self._load_copy, self._load_all_copies, self.counts.total)
            table.set_loaded(self.tasks)
            self.tasks = table
        stage.tasks = StageTasks(self._tasks_made if first is None else first, size, self._load_at)
        return stage.tasks

    def enter_sweep(self, stage: StageState, sweep: Sweep) -> SweepState:
        """Does as `enter`, for all copies of a sweep. They are pending."""
        tasks, first, shape = cast("StageTasks", stage.tasks), self._tasks_made, sweep.model.shape
        force_setattr(sweep.model, "shape", self._shapes.setdefault(shape, shape))
        rest = TaskState(replace(sweep.copy(0), uid=""), stage, -1, copies=sweep.size)
        tasks.sweeps.append(SweepState(sweep, first - tasks.first, rest))
        where = stage.pipeline.spec.uid, stage.spec.uid, stage.path
        insort(self.sweeps, SweepPlace(*sweep.numbering, sweep.size, first, *where))
        self._tasks_made += sweep.size
        return tasks.sweeps[-1]

    def _load_at(self, tasks: StageTasks, position: int) -> TaskState:
        task = tasks.make(position)
        self.tasks[task.spec.uid] = task
        return task

    def load_rest(self, sweep: SweepState, positions: range) -> list[TaskState]:
        """Gives objects to a run of copies that have never had one, in less time than one by one."""
        made = cast("StageTasks", sweep.rest.stage.tasks).make_run(sweep, positions)
        self.tasks.update({task.spec.uid: task for task in made})
        return made

    def _load_copy(self, uid: str) -> None:
        if found := find_copy(self.sweeps, uid):
            tasks = self.tasks_around(found[0])
            tasks.at(found[1] - tasks.first)

    def _load_all_copies(self) -> None:
        """Gives every task an object for good, and lists them in order."""
        assert isinstance(self.tasks, OnDemand), "there have been sweeps"
        self.packs_copies = False
        if self._listed_in_order != self._tasks_made:
            for tasks in dict.fromkeys(map(self.tasks_around, self.sweeps)):
                if len(tasks.in_memory) < len(tasks):
                    deque(tasks, maxlen=0)
            if self.sweeps:
                self.tasks.set_loaded({task.spec.uid: task for task in self._in_order(self.tasks.loaded())})
            self._listed_in_order = self._tasks_made

    def enter(self, task: TaskState) -> None:
        """Lists a task last in the session and in its stage, under the next index. Only a transition may call this."""
        spec = task.spec
        # Each arrives with a copy of its own, and most are alike. One object also compares faster.
        force_setattr(spec, "shape", self._shapes.setdefault(spec.shape, spec.shape))
        if spec.values:
            force_setattr(spec, "values", tuple(map(_shared_pair, spec.values)))
        if spec.metadata:
            force_setattr(spec, "metadata", sys.intern(spec.metadata))
        self.enter_again(task)

    def enter_again(self, task: TaskState) -> None:
        """Does as `enter`, for a task whose spec the session has had before."""
        self.tasks[task.spec.uid], task.index = task, self._tasks_made
        self._tasks_made += 1
        task.stage.tasks.append(task)

    def _changed(self, task: TaskState) -> None:
        if self.on_change and task.index >= 0:
            self.on_change(task)


@lru_cache(maxsize=4096)
def _shared_pair(pair: tuple[str, str]) -> tuple[str, str]:
    """Returns the same object for equal pairs: a sweep of a million copies has only a few values."""
    return pair
