"""Adds the records up to a session's state. The live run and every reader use this one transition function."""

import heapq
import sys
from bisect import insort
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import InitVar, dataclass, field
from functools import lru_cache
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple, cast

from msgspec.structs import force_setattr, replace

from ensemble.journal import pooling, records, revision
from ensemble.journal.jobs import Job
from ensemble.journal.on_demand import OnDemand
from ensemble.journal.pools import Pools
from ensemble.journal.records import Record
from ensemble.journal.swept import StageTasks, SweepPlace, SweepState, find_copy, stays_compact
from ensemble.journal.task_state import PipelineState, Replaced, StageState, TaskState
from ensemble.model.attempt import NO_END, AttemptEnd
from ensemble.model.cause import Cause
from ensemble.model.copies import counted_uids
from ensemble.model.shape import Shape
from ensemble.model.states import (
    CANCELED,
    DONE,
    FAILED,
    FINAL,
    PENDING,
    QUEUED,
    RUNNING,
    TRANSITIONS,
    WAITING,
    IllegalTransition,
    State,
    checked,
)
from ensemble.model.task import PipelineSpec, StageSpec, Sweep, SweptTasks, TaskSpec

_FAILURES_KEPT = 5
_CAN_START = frozenset(old for old, new in TRANSITIONS["task"].items() if RUNNING in new)
_CAN_END_AS = {old: new & FINAL for old, new in TRANSITIONS["task"].items()}


class Failure(NamedTuple):
    time: float
    uid: str
    cause: Cause
    retried_attempt: int | None = None
    """The number of the attempt that has failed, if the task went on to another."""


@dataclass(eq=False, repr=False)
class SessionState:
    """Holds the state of a session, its pipelines and its tasks, as far as records have been applied.

    `apply` is the transition function. It keeps `counts` and each stage's `unfinished` in step with the tasks'
    states, and raises a `LookupError` for a record that cannot follow those before it.

    A summary stores these fields and those of `task_state.py`, so each needs a type that msgspec can read.
    """

    history: InitVar[Iterable[Record]] = ()
    state: State = QUEUED
    cause: Cause | None = None
    started: float | None = None
    ended: float | None = None
    pipelines: dict[str, PipelineState] = field(default_factory=dict)
    tasks: dict[str, TaskState] = field(default_factory=dict)
    groups: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The members of the groups that tasks come after."""
    counts: Counter[State] = field(default_factory=Counter)
    """Tasks by state."""
    recent_failures: deque[Failure] = field(default_factory=lambda: deque(maxlen=_FAILURES_KEPT))
    """The latest failures of tasks, and of attempts that were retried."""
    notices: list[records.Notice] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
    allocations: int = 0
    """Jobs since the user last started the session."""
    failures: int = 0
    """Tasks that have failed since then, apart from those that were cut off."""
    on_change: Callable[[TaskState], object] | None = None
    """If set, it is called with each task that a record adds, removes, repairs or moves to another state."""
    answered: dict[str, int] = field(default_factory=dict)
    """The number of each sender's last request that has been answered."""
    requests_answered: int = 0
    cancellation: Cause | None = None
    """Why the session is being stopped, if a client has asked for that."""
    canceled_tasks: dict[str, Cause] = field(default_factory=dict)
    """The tasks that the running job has been told to stop for good."""
    script_has_finished: bool = False
    submissions: int = 0
    submitted_tasks: int = 0
    """How many pipelines and tasks `ensemble submit` has added."""
    revisions: int = 0
    """How often its workflow has been replaced."""
    uids_used: dict[str, int] = field(default_factory=dict)
    origin: str = ""
    """Both as in the last `WorkflowRevised`."""
    replaced: list[Replaced] = field(default_factory=list)
    """The results that edits have replaced. A summary does not have them."""
    replaced_count: int = 0
    moved_aside_count: int = 0
    """No task may start while this is less than `replaced_count`."""
    pools: Pools | None = None
    """None if the session has one job at a time, whose pilot owns the journal."""
    holds: dict[str, records.PoolHeld] = field(default_factory=dict)
    """By pool, why it submits no further job."""
    role: records.CoordinatorMoved | None = None
    """Who coordinates the jobs."""
    open_until: float | None = None
    """Of the last `JobIdle`, which with pools is about the whole session."""
    jobs_before: int = 0
    """How many jobs had been requested when the user last resumed the session, edited its pools or submitted."""
    last_turn: int = 0
    """The highest of any `TasksAssigned`."""
    applied: int = 0
    """How many records it has been given."""
    sweeps: list[SweepPlace] = field(default_factory=list)
    """The sweeps whose copies get an object only when they are asked for. See `swept.py`."""
    packs_copies: bool = True
    """Whether a sweep's copy loses its object when it is done. Whoever may still hold that turns this off."""
    _tasks_made: int = 0
    _listed_in_order: int = 0
    """How many tasks had been made when `tasks` was last walked."""
    _shapes: dict[Shape, Shape] = field(default_factory=dict)

    def __post_init__(self, history: Iterable[Record]) -> None:
        for record in history:
            self.apply(record)

    @property
    def job(self) -> Job | None:
        """Returns the latest job."""
        return self.jobs[-1] if self.jobs else None

    @property
    def live_jobs(self) -> list[Job]:
        """Returns the jobs whose end has not been recorded."""
        return [job for job in self.jobs if job.ended is None]

    @property
    def nodes(self) -> tuple[str, ...]:
        return self.jobs[-1].nodes if self.jobs else ()

    @property
    def deadline(self) -> float | None:
        return self.jobs[-1].deadline if self.jobs else None

    @property
    def continues(self) -> bool:
        """Returns whether all its jobs have ended, and the session waits for a further one to be submitted."""
        return self.ended is None and bool(self.jobs) and not self.live_jobs

    @property
    def unfinished(self) -> int:
        return self.counts[PENDING] + self.counts[WAITING] + self.counts[RUNNING]

    @property
    def idle_until(self) -> float | None:
        """Returns when the job ends, if it is kept open and has nothing to do."""
        if self.pools:
            return None if self.unfinished or self.ended is not None else self.open_until
        job = self.job
        if job is None or job.idle_until is None or not job.has_pilot or self.unfinished:
            return None
        return min(job.idle_until, job.deadline or job.idle_until)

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

    def apply(self, record: Record) -> None:
        self.applied += 1
        # These two are nearly all of a journal, so they are spared the calls.
        if isinstance(record, records.TaskStarted):
            task, counts = self.tasks[record.uid], self.counts
            if task.state not in _CAN_START:
                raise IllegalTransition("task", record.uid, task.state, RUNNING)
            counts[task.state] -= 1
            counts[RUNNING] += 1
            task.attempts += 1
            task.state, task.started, task.layout = RUNNING, record.time, record.layout
            task.job, task.earlier_spec = record.job or len(self.jobs), None
            if task.holder:
                self.jobs[task.holder - 1].has_run_a_task = True
            if self.on_change:
                self.on_change(task)
        elif isinstance(record, records.TaskEnded):
            task, counts = self.tasks[record.uid], self.counts
            if record.state not in _CAN_END_AS[task.state]:
                raise IllegalTransition("task", record.uid, task.state, record.state)
            if task.due or record.end.observed:
                _close_last_attempt(task, record)
            counts[task.state] -= 1
            counts[record.state] += 1
            task.stage.unfinished -= 1
            task.state, task.ended, task.end = record.state, record.time, record.end
            if task.holder:
                self.jobs[task.holder - 1].has_ended_a_task = True
                task.holder = 0
            if record.end.cause and record.state == FAILED:
                self.failures += 1
                self.recent_failures.append(Failure(record.time, record.uid, record.end.cause))
            if self.on_change:
                self.on_change(task)
            # With pools, the coordinator goes on from a task's end.
            elif self.sweeps and self.packs_copies and record.state is DONE and not self.pools:
                tasks = task.stage.tasks
                if type(tasks) is StageTasks and tasks.pack(task):
                    del self.tasks[record.uid]
        else:
            self._apply_other(record)

    def _apply_other(self, record: Record) -> None:
        if self.on_change and self.sweeps:
            self._load_all_copies()  # It is told of each task, and never of a sweep's rest.
        match record:
            case records.StageOpened():
                pipeline = self.pipelines[record.pipeline]
                stage = pipeline.stages[pipeline.opened]
                for task in (*stage.in_memory, *(each.rest for each in stage.sweeps)):
                    if task.state == PENDING and not task.spec.after:
                        self._move(task, WAITING)
                pipeline.opened += 1
                pipeline.begun = max(pipeline.begun, pipeline.opened)
            case records.TasksReleased():
                for uid in record.uids:
                    if (task := self.tasks[uid]).state != PENDING:
                        raise IllegalTransition("task", uid, task.state, WAITING)
                    self._move(task, WAITING)
                for task in (task for run in record.sweeps for task in self._standing_for(*run)):
                    if task.state == PENDING:
                        self._move(task, WAITING)
            case records.TaskRetried():
                task = self.tasks[record.uid]
                if task.state != RUNNING:
                    raise IllegalTransition("task", record.uid, task.state, WAITING)
                task.close_attempt(FAILED, record.time, record.end, record.excused)
                task.failed_attempts += task.closed_attempts[-1:]
                if cause := record.end.cause:
                    self.recent_failures.append(Failure(record.time, record.uid, cause, task.attempts))
                if record.shape:
                    written = task.spec.written_shape or task.spec.shape
                    task.spec = replace(task.spec, shape=record.shape, written_shape=written)
                self._move(task, WAITING)
            case records.InputsStaged():
                task = self.tasks[record.uid]
                task.staged, task.staged_at = True, record.time
            case records.OutputsDue():
                task = self.tasks[record.uid]
                task.close_attempt(FAILED if record.end.cause else DONE, record.time, record.end)
                task.due = record
            case records.TaskRevised():
                task = self.tasks[record.task.uid]
                self._make_pending(task, afresh=not task.cut_off or task.spec.inputs != record.task.inputs)
                task.spec, self.packs_copies = record.task, False  # A row has no spec.
                self._changed(task)
            case records.TaskDescribed():
                self.packs_copies = False
                task = self.tasks[record.uid]
                task.spec = replace(
                    task.spec,
                    values=record.values,
                    other_columns=record.other_columns,
                    metadata=record.metadata,
                    results=record.results,
                )
            case records.ResultsTaken():
                # One that has been made to run again since they were taken gets its own.
                if (task := self.tasks[record.uid]).state == DONE:
                    task.end = replace(task.end, results=record.results)
            case records.WorkflowRevised():
                revision.apply(self, record)
            case records.TasksOutdated():
                for uid in record.uids:
                    self.tasks[uid].outdated = True
            case records.MovedAside():
                self.moved_aside_count = max(self.moved_aside_count, record.count)
            case records.RequestAnswered():
                if record.number != self.answered.get(record.sender, 0) + 1:
                    raise LookupError(f"request {record.number} of {record.sender} is answered out of turn")
                self.answered[record.sender] = record.number
                self.requests_answered += 1
            case records.CancelAccepted() if record.uids is None:
                self.cancellation = self.cancellation or record.cause
            case records.CancelAccepted():
                self.canceled_tasks |= dict.fromkeys(record.uids or (), record.cause)
            case records.ScriptFinished():
                self.script_has_finished = True
            case records.PipelineAdded():
                pipeline = self.pipelines[record.pipeline.uid] = PipelineState(record.pipeline)
                pipeline.stages = [self._add(spec, pipeline) for spec in record.pipeline.stages]
                if record.pipeline.submitted:
                    self.submissions += 1
                    self.jobs_before = len(self.jobs)
                    self.submitted_tasks += sum(len(stage.tasks) for stage in record.pipeline.stages)
            case records.GroupsDefined():
                self.groups |= record.groups
            case records.StagesRevised():
                self._revise(self.pipelines[record.pipeline], record.stages)
            case records.PipelineSuspended():
                self.pipelines[record.pipeline].suspended = record.suspended
            case records.CallbackDue():
                self.pipelines[record.pipeline].held = True
            case records.CallbackReturned():
                pipeline = self.pipelines[record.pipeline]
                pipeline.held = False
                pipeline.stages[pipeline.opened - 1].called_back = True
            case records.PipelineEnded():
                pipeline = self.pipelines[record.pipeline]
                pipeline.ended = True
                pipeline.held = False
                pipeline.cause = record.cause
            case records.JobRequested():
                if record.number != len(self.jobs) + 1 or self.ended is not None:
                    raise LookupError(f"job {record.number} is requested out of turn")
                job = Job(record.number, record.time, record.directory, record.submitter, record.session)
                if self.pools:
                    pooling.describe(job, record, self.pools)
                self.jobs.append(job)
                self.allocations += 1
            case records.JobWithdrawn():
                if not 1 < record.number == len(self.jobs) or self.jobs[-1].handle or self.pools:
                    raise LookupError(f"job {record.number} cannot be withdrawn")
                self.jobs.pop()
                self.jobs[-1].next_was_refused = True
                self.allocations -= 1
                self.jobs_before = min(self.jobs_before, len(self.jobs))
            case records.PoolsDefined():
                pooling.define(self, record)
            case records.PoolHeld():
                self.holds[record.pool] = record
            case records.CoordinatorMoved():
                self.role = record
            case records.TasksAssigned():
                pooling.assign(self, record)
            case records.TasksReturned():
                for task in pooling.take_back(self, record):
                    self._move(task, WAITING)
            case records.JobIdle() if self.pools:
                self.open_until = record.until
            case records.JobRecord():
                self.jobs[record.job - 1].apply(record)
                if isinstance(record, records.PilotStarted):
                    if not (self.pools and self.state == RUNNING):
                        self._move_session(RUNNING)
                    self.started = (self.pools and self.started) or record.time
                elif isinstance(record, records.JobEnded) and self.pools:
                    self.jobs[record.job - 1].jobs_at_end = len(self.jobs)
                    # Its tasks have been returned before.
                    if self.state == RUNNING and not any(job.has_pilot for job in self.jobs):
                        self._move_session(QUEUED)
                elif isinstance(record, records.JobEnded):
                    self._after_job(record)
                elif isinstance(record, records.NodeLost):
                    self.notices.append(records.Notice(record.time, record.message))
            case records.Notice():
                self.notices.append(record)
            case records.SessionEnded():
                self._move_session(record.state)
                self.cause = record.cause
                self.ended = record.time
                rests = (each.rest for each in self.rests() if each.rest.state not in FINAL)
                for task in (*self._unfinished_in_memory(), *rests):
                    self._cut_off(task, record)
            case records.SessionResumed():
                self.open_until = None
                self._resume(record)

    def _standing_for(self, first: str, size: int) -> Iterable[TaskState]:
        """Returns the tasks with so many uids from the `first` on; of a compact sweep, its objects and its rest."""
        place, index = find_copy(self.sweeps, first) or (None, 0)
        if place is None or (place.first, place.size) != (index, size):
            return [self.tasks[uid] for uid in counted_uids(first, size)]
        tasks = self.tasks_around(place)
        sweep = cast("SweepState", tasks.sweep_at(index - tasks.first))
        return *tasks.in_memory_among(sweep.positions).values(), sweep.rest

    def _cut_off(self, task: TaskState, end: records.SessionEnded) -> None:
        """Ends a task because its session has ended. One whose cancel has been accepted stays canceled."""
        canceled = self.canceled_tasks.get(task.spec.uid)
        cause = canceled or end.cause
        if cause and cause.kind == "skipped" and task.state == RUNNING:
            cause = replace(cause, kind="canceled")
        task.cut_off, task.holder = canceled is None, 0
        task.ended, task.end = end.time, AttemptEnd(cause=cause)
        if task.state == RUNNING and task.started is not None:
            task.ended = max(task.started, end.time)
        task.stage.unfinished -= task.copies
        self._move(task, outcome_of_stop(task, cause))

    def _after_job(self, end: records.JobEnded) -> None:
        """Ends the attempts that a job has cut off. If the session goes on, their tasks are pending again."""
        self.canceled_tasks = {}
        if self.ended is None:
            if self.state != QUEUED:
                self._move_session(QUEUED)
            self.started = None
            for task in self.examples():
                if task.state == RUNNING:
                    task.close_attempt(FAILED, end.time, AttemptEnd(cause=end.cause), excused=True)
                if task.ended is None or task.stage.pipeline.spec.services:
                    self._make_pending(task, afresh=False)
            self._reopen_pipelines()
        elif end.time < self.ended:  # Format 1 has the time at which the job's death was noticed.
            for task in self.in_memory():
                if task.cut_off and task.started is not None and len(task.closed_attempts) < task.attempts:
                    task.ended = max(task.started, end.time)

    def _resume(self, record: records.SessionResumed) -> None:
        self._move_session(QUEUED)
        self.cause = self.started = self.ended = self.cancellation = None
        self.allocations, self.script_has_finished = 0, False
        self.jobs_before, self.holds, self.canceled_tasks = len(self.jobs), {}, {}
        if record.only_new or not record.automatic:
            self.failures = 0
        for pipeline in self.pipelines.values():
            if record.only_new and not pipeline.spec.services:
                pipeline.ended = True
                continue
            # A script that is resumed calls a callback that has failed again.
            if not record.automatic:
                pipeline.ended = False
                pipeline.cause = None
            rests = (each.rest for stage in pipeline.stages for each in stage.sweeps)
            for task in (*(task for stage in pipeline.stages for task in stage.in_memory), *rests):
                skipped = task.cause is not None and task.cause.kind == "skipped" and not record.automatic
                if task.cut_off or skipped or pipeline.spec.services:
                    self._make_pending(task, afresh=False)
                elif record.retry_failed and task.state in (FAILED, CANCELED):
                    self._make_pending(task, afresh=True)
        self._reopen_pipelines()

    def _reopen_pipelines(self) -> None:
        """Takes each pipeline back to its first stage with a task that is pending."""
        for pipeline in self.pipelines.values():
            first = next((i for i, stage in enumerate(pipeline.stages) if stage.unfinished), None)
            if first is not None:
                pipeline.ended = False
                if first < pipeline.opened:
                    pipeline.opened, pipeline.held = first, False

    def _make_pending(self, task: TaskState, afresh: bool) -> None:
        """Makes a task pending again. With `afresh`, its failed attempts and its staging are forgotten too."""
        if task.ended is not None:
            task.close_attempt(task.state, task.ended, task.end)
            task.stage.unfinished += task.copies
        task.ended, task.end = None, NO_END
        task.cut_off = False
        if afresh:
            task.failed_attempts = ()
            task.staged = False
            task.fresh_starts += 1
            task.due = None
        self._move(task, PENDING)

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

    def _revise(self, pipeline: PipelineState, stages: Sequence[StageSpec | str]) -> None:
        """Replaces the stages that have not begun. A uid in `stages` keeps that stage as it is."""
        old = {stage.spec.uid: stage for stage in pipeline.stages[pipeline.begun :]}
        for uid in old.keys() - {stage for stage in stages if isinstance(stage, str)}:
            for task in old[uid].tasks:
                self.counts[task.state] -= 1
                if self.tasks[task.spec.uid] is task:  # It may have moved to another pipeline already.
                    del self.tasks[task.spec.uid]
                    self._changed(task)
            self.sweeps = [
                each for each in self.sweeps if (each.pipeline, each.stage) != (pipeline.spec.uid, uid)
            ]
        new = [old[stage] if isinstance(stage, str) else self._add(stage, pipeline) for stage in stages]
        pipeline.stages[pipeline.begun :] = new
        pipeline.ended = pipeline.ended and (not new or pipeline.cause is not None)

    def _move(self, task: TaskState, state: State) -> None:
        checked("task", task.spec.uid, task.state, state)
        if state != task.state:
            self.counts[task.state] -= task.copies
            self.counts[state] += task.copies
            task.state = state
            self._changed(task)

    def _changed(self, task: TaskState) -> None:
        if self.on_change and task.index >= 0:
            self.on_change(task)

    def _move_session(self, state: State) -> None:
        self.state = checked("session", "state", self.state, state)


@lru_cache(maxsize=4096)
def _shared_pair(pair: tuple[str, str]) -> tuple[str, str]:
    """Returns the same object for equal pairs: a sweep of a million copies has only a few values."""
    return pair


def _close_last_attempt(task: TaskState, record: records.TaskEnded) -> None:
    """Keeps what a task's end would hide: when its command was over, and where it was planned to run."""
    task.close_attempt(record.state, record.time, record.end)
    if task.due:  # An attempt whose outputs cannot be staged has failed after all.
        *earlier, last = task.closed_attempts
        task.closed_attempts = *earlier, replace(last, state=record.state, end=record.end)
    task.layout = record.end.observed or task.layout


def outcome_of_stop(task: TaskState, cause: Cause | None) -> State:
    """Returns the final state of a task that is stopped for `cause`.

    One that was cut off against the user's will has failed; any other is canceled.
    """
    cut_off = task.state == RUNNING and cause is not None and cause.kind not in ("canceled", "skipped")
    return FAILED if cut_off else CANCELED
