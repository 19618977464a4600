"""Adds the records up to a session's state. The live run and every reader use this one transition function."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from posixpath import join, normpath

from msgspec.structs import force_setattr

from ensemble.journal import records
from ensemble.journal.jobs import Job
from ensemble.journal.records import Record
from ensemble.model.attempt import Outcome, Usage
from ensemble.model.cause import Cause
from ensemble.model.shape import Shape
from ensemble.model.states import State
from ensemble.model.task import PipelineSpec, StageSpec, TaskSpec
from ensemble.states import CANCELED, FAILED, FINAL
from launch_methods.layout import Layout

PENDING = "PENDING"
"""A task whose stage has not begun."""
WAITING = "WAITING"
"""A task that waits for cores or GPUs."""
QUEUED = "QUEUED"
"""A session whose pilot has not started."""
RUNNING = "RUNNING"


@dataclass(eq=False, slots=True)
class PipelineState:
    """Holds how far a pipeline has got."""

    spec: PipelineSpec
    stages: list["StageState"] = field(default_factory=list)
    opened: int = 0
    """How far it has got. Running failed tasks again takes this back."""
    begun: int = 0
    """How far it has ever got. These stages can no longer be revised."""
    suspended: bool = False
    held: bool = False
    """Whether it waits for a callback."""
    ended: bool = False
    cause: Cause | None = None

    @property
    def name(self) -> str:
        return self.spec.name or self.spec.uid


@dataclass(eq=False, slots=True)
class StageState:
    """Holds a stage's tasks, and how many of them have not ended."""

    spec: StageSpec
    pipeline: PipelineState
    unfinished: int
    tasks: list["TaskState"] = field(default_factory=list)
    called_back: bool = False

    @property
    def path(self) -> str:
        return f"{self.pipeline.name}/{self.spec.name or self.spec.uid}"


@dataclass(eq=False, slots=True)
class TaskState:
    """Holds what is known of a task: its state, its latest attempt, and those that have failed before."""

    spec: TaskSpec
    stage: StageState
    index: int
    state: str = PENDING
    attempts: int = 0
    started: float | None = None
    ended: float | None = None
    layout: Layout | None = None
    unpinned: bool = False
    exit_code: int | None = None
    cause: Cause | None = None
    usage: Usage | None = None
    outcome: str = ""
    failed_attempts: tuple[records.TaskRetried, ...] = ()
    """The attempts that have failed since the user last started it."""
    staged: bool = False
    """Whether its inputs are in place. They are not copied again over what an attempt has made of them."""
    due: records.OutputsDue | None = None
    cut_off: bool = False
    """Whether it ended only because the session did."""

    @property
    def path(self) -> str:
        return f"{self.stage.path}/{self.spec.name or self.spec.uid}"

    def sandbox(self, shared: str) -> str:
        return normpath(join(shared, self.spec.sandbox or self.spec.uid))

    def stdout(self, shared: str) -> str:
        return join(self.sandbox(shared), self.spec.stdout or f"{self.spec.uid}.out")

    def stderr(self, shared: str) -> str:
        return join(self.sandbox(shared), self.spec.stderr or f"{self.spec.uid}.err")


class SessionState:
    """Holds the state of a session, its pipelines and its tasks, as far as records have been applied.

    `apply` is the transition function. It keeps `counts` and each stage's `unfinished` in step with the tasks'
    states.
    """

    def __init__(self, history: Iterable[Record] = ()) -> None:
        self.state = QUEUED
        self.cause: Cause | None = None
        self.started: float | None = None
        self.ended: float | None = None
        self.pipelines: dict[str, PipelineState] = {}
        self.tasks: dict[str, TaskState] = {}
        self.counts: Counter[str] = Counter()
        """Tasks by state."""
        self.notices: list[str] = []
        self.jobs: list[Job] = []
        self.continues = False
        self.allocations = 1
        """Jobs since the user last started the session."""
        self.updates = 0
        self._tasks_made = 0
        self._shapes: dict[Shape, Shape] = {}
        for record in history:
            self.apply(record)

    @property
    def job(self) -> Job | None:
        """Returns the latest job."""
        return self.jobs[-1] if self.jobs else None

    @property
    def nodes(self) -> tuple[str, ...]:
        return self.jobs[-1].nodes if self.jobs else ()

    @property
    def deadline(self) -> float | None:
        return self.jobs[-1].deadline if self.jobs else None

    @property
    def is_over(self) -> bool:
        """Returns whether the session has ended, and no further job follows by itself."""
        return self.ended is not None and not self.continues

    @property
    def unfinished(self) -> int:
        return self.counts[PENDING] + self.counts[WAITING] + self.counts[RUNNING]

    def apply(self, record: Record) -> None:
        # These two are nearly all of a journal, so they are spared the calls.
        if isinstance(record, records.TaskStarted):
            task, counts = self.tasks[record.uid], self.counts
            counts[task.state] -= 1
            counts[RUNNING] += 1
            task.attempts += 1
            task.state, task.started, task.layout = RUNNING, record.time, record.layout
        elif isinstance(record, records.TaskEnded):
            task, counts = self.tasks[record.uid], self.counts
            counts[task.state] -= 1
            counts[record.state] += 1
            task.stage.unfinished -= 1
            task.state, task.ended, task.cause = record.state, record.time, record.cause
            task.exit_code, task.unpinned, task.usage = record.exit_code, record.unpinned, record.usage
            task.outcome = record.outcome
            task.layout = record.observed or task.layout
        else:
            self._apply_other(record)

    def _apply_other(self, record: Record) -> None:
        match record:
            case records.StageOpened():
                pipeline = self.pipelines[record.pipeline]
                for task in pipeline.stages[pipeline.opened].tasks:
                    if task.state == PENDING:
                        self._move(task, WAITING)
                pipeline.opened += 1
                pipeline.begun = max(pipeline.begun, pipeline.opened)
            case records.TaskRetried():
                task = self.tasks[record.uid]
                task.failed_attempts += (record,)
                self._move(task, WAITING)
            case records.InputsStaged():
                self.tasks[record.uid].staged = True
            case records.OutputsDue():
                self.tasks[record.uid].due = record
            case records.TaskRevised():
                task = self.tasks[record.task.uid]
                self._make_pending(task, afresh=not task.cut_off or task.spec.inputs != record.task.inputs)
                task.spec = record.task
            case records.UpdateApplied():
                self.updates = record.number
            case records.PipelineAdded():
                pipeline = self.pipelines[record.pipeline.uid] = PipelineState(record.pipeline)
                pipeline.stages = [self._add(spec, pipeline) for spec in record.pipeline.stages]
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
            case records.SessionOpened():
                self.jobs.append(Job(1, record.time))
            case records.JobRecord():
                if not self.jobs:
                    self.jobs.append(Job(1, record.time))
                self.jobs[record.job - 1].apply(record)
                if isinstance(record, records.PilotStarted):
                    self.state, self.started = RUNNING, record.time
            case records.Notice():
                self.notices.append(record.message)
            case records.SessionEnded():
                self.state = record.state
                self.cause = record.cause
                self.ended = record.time
                self.continues = record.continues
                if (job := self.job) and job.ended is None:
                    job.state, job.ended, job.cause = State(record.state), record.time, record.cause
                for task in self.tasks.values():
                    if task.state not in FINAL:
                        self._cut_off(task, record)
            case records.SessionResumed():
                self._resume(record)

    def _cut_off(self, task: TaskState, end: records.SessionEnded) -> None:
        """Ends a task because its session has ended."""
        cause = end.cause
        if cause and cause.kind == "skipped" and task.state == RUNNING:
            cause = Cause("canceled", cause.message)
        task.cut_off = True
        self._end(task, end.time, outcome_of_stop(task, cause), cause)

    def _resume(self, record: records.SessionResumed) -> None:
        self.state = QUEUED
        self.cause = self.started = self.ended = None
        self.jobs.append(Job(len(self.jobs) + 1, record.time))
        self.allocations = self.allocations + 1 if self.continues and record.automatic else 1
        self.continues = False
        for pipeline in self.pipelines.values():
            # A script that is resumed calls a callback that has failed again.
            if not record.automatic:
                pipeline.ended = False
                pipeline.cause = None
            for task in (task for stage in pipeline.stages for task in stage.tasks):
                skipped = task.cause is not None and task.cause.kind == "skipped" and not record.automatic
                if task.cut_off or skipped or pipeline.spec.services:
                    self._make_pending(task, afresh=False)
                elif record.retry_failed and task.state in (FAILED, CANCELED):
                    self._make_pending(task, afresh=True)
            first = next((i for i, stage in enumerate(pipeline.stages) if stage.unfinished), None)
            if first is not None:
                pipeline.ended = False
                if first < pipeline.opened:
                    pipeline.opened, pipeline.held = first, False

    def _make_pending(self, task: TaskState, afresh: bool) -> None:
        """Makes a task pending again. With `afresh`, its failed attempts and its staging are forgotten too."""
        if task.state in FINAL:
            task.stage.unfinished += 1
        task.ended = task.exit_code = task.cause = None
        task.cut_off = False
        if afresh:
            task.failed_attempts = ()
            task.staged = False
            task.due = None
        self._move(task, PENDING)

    def _add(self, spec: StageSpec, pipeline: PipelineState) -> StageState:
        stage = StageState(spec, pipeline, unfinished=len(spec.tasks))
        for task_spec in spec.tasks:
            # Each arrives with a copy of its own, and most are alike. One object also compares faster.
            force_setattr(task_spec, "shape", self._shapes.setdefault(task_spec.shape, task_spec.shape))
            task = self.tasks[task_spec.uid] = TaskState(task_spec, stage, index=self._tasks_made)
            self._tasks_made += 1
            stage.tasks.append(task)
        self.counts[PENDING] += len(stage.tasks)
        return stage

    def _revise(self, pipeline: PipelineState, stages: Sequence[StageSpec | str]) -> None:
        """Replaces the stages that have not begun. A uid in `stages` keeps that stage as it is."""
        old = {stage.spec.uid: stage for stage in pipeline.stages[pipeline.begun :]}
        for uid in old.keys() - {stage for stage in stages if isinstance(stage, str)}:
            for task in old[uid].tasks:
                self.counts[task.state] -= 1
                if self.tasks[task.spec.uid] is task:  # It may have moved to another pipeline already.
                    del self.tasks[task.spec.uid]
        new = [old[stage] if isinstance(stage, str) else self._add(stage, pipeline) for stage in stages]
        pipeline.stages[pipeline.begun :] = new
        pipeline.ended = pipeline.ended and (not new or pipeline.cause is not None)

    def _end(self, task: TaskState, time: float, state: str, cause: Cause | None) -> None:
        task.ended, task.cause = time, cause
        task.stage.unfinished -= 1
        self._move(task, state)

    def _move(self, task: TaskState, state: str) -> None:
        self.counts[task.state] -= 1
        self.counts[state] += 1
        task.state = state


def outcome_of_stop(task: TaskState, cause: Cause | None) -> Outcome:
    """Returns the final state of a task that is stopped for `cause`.

    One that was cut off against the user's will has failed; any other is canceled.
    """
    cut_off = task.state == RUNNING and cause is not None and cause.kind not in ("canceled", "skipped")
    return FAILED if cut_off else CANCELED
