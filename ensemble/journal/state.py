"""Adds the records up to a session's state. The live run and every reader use this one transition function."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import InitVar, dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from ensemble.journal import pooling, records, revision
from ensemble.journal.jobs import Job
from ensemble.journal.pools import Pools
from ensemble.journal.records import Record
from ensemble.journal.swept import StageTasks
from ensemble.journal.task_state import PipelineState, Replaced, TaskState
from ensemble.journal.task_table import TaskTable
from ensemble.model.attempt import NO_END, AttemptEnd
from ensemble.model.cause import Cause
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
from ensemble.model.task import StageSpec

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
class SessionState(TaskTable):
    """Holds the state of a session, its pipelines and its tasks, as far as records have been applied.

    `apply` is the transition function. It keeps `counts` and each stage's `unfinished` in step with the tasks'
    states, and raises a `LookupError` for a record that cannot follow those before it.

    A summary stores these fields and those of `task_table.py` and `task_state.py`, so each needs a type
    that msgspec can read.
    """

    history: InitVar[Iterable[Record]] = ()
    state: State = QUEUED
    cause: Cause | None = None
    started: float | None = None
    ended: float | None = None
    groups: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The members of the groups that tasks come after."""
    recent_failures: deque[Failure] = field(default_factory=lambda: deque(maxlen=_FAILURES_KEPT))
    """The latest failures of tasks, and of attempts that were retried."""
    notices: list[records.Notice] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
    allocations: int = 0
    """Jobs since the user last started the session."""
    failures: int = 0
    """Tasks that have failed since then, apart from those that were cut off."""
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
    def idle_until(self) -> float | None:
        """Returns when the job ends, if it is kept open and has nothing to do."""
        if self.pools:
            return None if self.unfinished or self.ended is not None else self.open_until
        job = self.job
        if job is None or job.idle_until is None or not job.has_pilot or self.unfinished:
            return None
        return min(job.idle_until, job.deadline or job.idle_until)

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

    def _move_session(self, state: State) -> None:
        self.state = checked("session", "state", self.state, state)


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
