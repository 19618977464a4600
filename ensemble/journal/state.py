"""What the records add up to. The live run and every reader use this one transition function."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from posixpath import join, normpath

from ensemble.journal import records
from ensemble.journal.records import Cause, PipelineSpec, Record, StageSpec, TaskSpec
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
    spec: PipelineSpec
    stages: list["StageState"] = field(default_factory=list)
    opened: int = 0


@dataclass(eq=False, slots=True)
class StageState:
    spec: StageSpec
    pipeline: PipelineState
    unfinished: int
    tasks: list["TaskState"] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class TaskState:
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

    @property
    def path(self) -> str:
        return "/".join(
            part.name or part.uid for part in (self.stage.pipeline.spec, self.stage.spec, self.spec)
        )

    def sandbox(self, shared: str) -> str:
        return normpath(join(shared, self.spec.sandbox or self.spec.uid))

    def stdout(self, shared: str) -> str:
        return join(self.sandbox(shared), self.spec.stdout or f"{self.spec.uid}.out")

    def stderr(self, shared: str) -> str:
        return join(self.sandbox(shared), self.spec.stderr or f"{self.spec.uid}.err")


class SessionState:
    def __init__(self, history: Iterable[Record] = ()) -> None:
        self.state = QUEUED
        self.cause: Cause | None = None
        self.started: float | None = None
        self.ended: float | None = None
        self.nodes: tuple[str, ...] = ()
        self.pipelines: dict[str, PipelineState] = {}
        self.tasks: dict[str, TaskState] = {}
        self.counts: Counter[str] = Counter()
        """Tasks by state."""
        self.notices: list[str] = []
        for record in history:
            self.apply(record)

    @property
    def unfinished(self) -> int:
        return self.counts[PENDING] + self.counts[WAITING] + self.counts[RUNNING]

    def apply(self, record: Record) -> None:
        match record:
            case records.TaskStarted():
                task = self.tasks[record.uid]
                task.attempts += 1
                task.started, task.layout = record.time, record.layout
                self._move(task, RUNNING)
            case records.TaskEnded():
                task = self.tasks[record.uid]
                task.exit_code, task.unpinned = record.exit_code, record.unpinned
                task.layout = record.observed or task.layout
                self._end(task, record.time, record.state, record.cause)
            case records.StageOpened():
                pipeline = self.pipelines[record.pipeline]
                for task in pipeline.stages[pipeline.opened].tasks:
                    if task.state == PENDING:
                        self._move(task, WAITING)
                pipeline.opened += 1
            case records.PipelineAdded():
                self._add(record.pipeline)
            case records.PilotStarted():
                self.state, self.started = RUNNING, record.time
            case records.NodesReady():
                self.nodes = record.nodes
            case records.Notice():
                self.notices.append(record.message)
            case records.SessionEnded():
                self.state, self.cause, self.ended = record.state, record.cause, record.time
                for task in self.tasks.values():
                    if task.state not in FINAL:
                        self._end(task, record.time, outcome_of_stop(task, record.cause), record.cause)

    def _add(self, spec: PipelineSpec) -> None:
        pipeline = self.pipelines[spec.uid] = PipelineState(spec)
        for stage_spec in spec.stages:
            stage = StageState(stage_spec, pipeline, unfinished=len(stage_spec.tasks))
            pipeline.stages.append(stage)
            for task_spec in stage_spec.tasks:
                task = self.tasks[task_spec.uid] = TaskState(task_spec, stage, index=len(self.tasks))
                stage.tasks.append(task)
            self.counts[PENDING] += len(stage.tasks)

    def _end(self, task: TaskState, time: float, state: str, cause: Cause | None) -> None:
        task.ended, task.cause = time, cause
        task.stage.unfinished -= 1
        self._move(task, state)

    def _move(self, task: TaskState, state: str) -> None:
        self.counts[task.state] -= 1
        self.counts[state] += 1
        task.state = state


def outcome_of_stop(task: TaskState, cause: Cause | None) -> records.Outcome:
    """A task that was cut off against the user's will has failed; any other is canceled."""
    cut_off = task.state == RUNNING and cause is not None and cause.kind not in ("canceled", "skipped")
    return FAILED if cut_off else CANCELED
