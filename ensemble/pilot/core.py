"""The pilot's decisions: events in, actions out. It does no I/O and reads no clock."""

from collections import deque
from collections.abc import Iterable

from ensemble.journal import records
from ensemble.journal.records import Cause, Outcome, Record
from ensemble.journal.state import (
    PENDING,
    RUNNING,
    WAITING,
    PipelineState,
    SessionState,
    TaskState,
    outcome_of_stop,
)
from ensemble.pilot import events
from ensemble.pilot.events import Action, Event, StartTask, StopTask
from ensemble.scheduler.queue import Scheduler
from ensemble.states import CANCELED, DONE, FAILED


class Core:
    def __init__(self, state: SessionState, on_failure: str) -> None:
        self.state = state
        self._on_failure = on_failure
        self._tasks = list(state.tasks.values())
        self._scheduler: Scheduler | None = None
        self._running: dict[str, TaskState] = {}
        self._stopping: dict[str, Cause] = {}
        """Why a running task was told to stop. How its processes then exit says nothing."""
        self._stop_cause: Cause | None = None
        self._movable: deque[PipelineState] = deque(state.pipelines.values())
        self._lost_a_node = False
        self._topics: set[str] = set()
        self._now = 0.0
        self._actions: list[Action] = []

    def step(self, now: float, batch: Iterable[Event]) -> list[Action]:
        self._now, self._actions = now, []
        if self.state.ended is not None:
            return []
        for event in batch:
            self._handle(event)
        if self._scheduler:
            self._start_what_fits(self._scheduler)
        if not self._running and (self._stop_cause or not self.state.unfinished):
            self._record(records.SessionEnded(now, self._outcome(), self._stop_cause))
        return self._actions

    def _handle(self, event: Event) -> None:
        match event:
            case events.TaskExited():
                self._on_task_exited(event)
            case events.NodesJoined():
                self._scheduler = Scheduler(event.nodes, event.rules)
                self._record(records.NodesReady(self._now, tuple(event.nodes)))
            case events.NodeLost():
                self._on_node_lost(event.node)
            case events.TaskCanceled():
                self._on_task_canceled(event)
            case events.StopRequested():
                self._stop_all(event.cause)
            case events.Noticed():
                self._notice(event.topic, event.message)

    def _on_task_exited(self, event: events.TaskExited) -> None:
        if (task := self._running.pop(event.uid, None)) is None:
            return
        assert self._scheduler is not None, "a task has started, so the nodes have joined"
        self._scheduler.release(task.index)
        stopped = self._stopping.pop(event.uid, None)
        # A launcher that is told to stop, or loses a node, can exit 0 although its ranks did not finish.
        if stopped and (event.cause or task.spec.shape.launched):
            self._end(task, outcome_of_stop(task, stopped), stopped, event)
        else:
            self._end(task, FAILED if event.cause else DONE, event.cause, event)

    def _on_node_lost(self, node: str) -> None:
        if self._scheduler is None or self._stop_cause:
            return
        self._lost_a_node = True
        self._notice(f"lost {node}", f"Node {node} was lost; the run goes on without it.")
        cause = Cause("node_lost", f"node {node} was lost while the task ran on it", node=node)
        for task in self._running.values():
            if task.layout and any(node in run.nodes for run in task.layout.runs):
                self._stop(task, cause)
        for index in self._scheduler.remove_node(node):
            self._end(self._tasks[index], FAILED, self._misfit())

    def _on_task_canceled(self, event: events.TaskCanceled) -> None:
        task = self.state.tasks.get(event.uid)
        if task and task.state == RUNNING:
            self._stop(task, event.cause)
        elif task and task.state in (PENDING, WAITING):
            if task.state == WAITING and self._scheduler:
                self._scheduler.withdraw(task.index)
            self._end(task, CANCELED, event.cause)

    def _start_what_fits(self, scheduler: Scheduler) -> None:
        while self._movable and not self._stop_cause:
            self._advance(self._movable.popleft(), scheduler)
        for index, layout in [] if self._stop_cause else scheduler.schedule():
            task = self._tasks[index]
            self._running[task.spec.uid] = task
            self._record(records.TaskStarted(self._now, task.spec.uid, layout))
            self._actions.append(StartTask(task, layout))

    def _advance(self, pipeline: PipelineState, scheduler: Scheduler) -> None:
        """Opens the pipeline's next stage, if the last one has ended."""
        last = pipeline.stages[pipeline.opened - 1] if pipeline.opened else None
        if (last and last.unfinished) or pipeline.opened == len(pipeline.stages):
            return
        judged = last.tasks if last and self._on_failure == "stop_pipeline" else ()
        if culprit := next((task for task in judged if task.state != DONE), None):
            self._skip_the_rest(pipeline, culprit)
            return
        stage = pipeline.stages[pipeline.opened]
        self._record(records.StageOpened(self._now, pipeline.spec.uid))
        for task in stage.tasks:
            if task.state == WAITING and scheduler.fits(task.spec.shape):
                scheduler.submit(task.index, task.spec.shape)
            elif task.state == WAITING:
                self._end(task, FAILED, self._misfit())
        if not stage.unfinished:
            self._movable.append(pipeline)

    def _skip_the_rest(self, pipeline: PipelineState, culprit: TaskState) -> None:
        cause = Cause("skipped", f"{_what_happened(culprit)} earlier in its pipeline")
        for stage in pipeline.stages[pipeline.opened :]:
            for task in stage.tasks:
                if task.state == PENDING:
                    self._record(records.TaskEnded(self._now, task.spec.uid, CANCELED, cause=cause))

    def _misfit(self) -> Cause:
        if self._lost_a_node:
            return Cause("node_lost", "it no longer fits the nodes that are left")
        return Cause("pilot", "it does not fit the nodes that the job was granted; ask for more of them")

    def _end(
        self, task: TaskState, state: Outcome, cause: Cause | None, exited: events.TaskExited | None = None
    ) -> None:
        how = exited or events.TaskExited(task.spec.uid, None, None)
        self._record(
            records.TaskEnded(self._now, how.uid, state, how.exit_code, cause, how.observed, how.unpinned)
        )
        if not task.stage.unfinished:
            self._movable.append(task.stage.pipeline)
        if state == FAILED and (task.spec.fatal or self._on_failure == "abort"):
            rule = "it has error_is_fatal" if task.spec.fatal else "on_failure is abort"
            self._stop_all(Cause("skipped", f"{_what_happened(task)}, and {rule}"))

    def _stop_all(self, cause: Cause) -> None:
        if self._stop_cause is None and (self.state.unfinished or cause.kind == "skipped"):
            self._stop_cause = cause
            for task in self._running.values():
                self._stop(task, Cause("canceled", cause.message) if cause.kind == "skipped" else cause)

    def _stop(self, task: TaskState, cause: Cause) -> None:
        if task.spec.uid not in self._stopping:
            self._stopping[task.spec.uid] = cause
            self._actions.append(StopTask(task.spec.uid))

    def _outcome(self) -> Outcome:
        if self._stop_cause and self._stop_cause.kind == "canceled":
            return CANCELED
        return DONE if self.state.counts[DONE] == len(self._tasks) else FAILED

    def _notice(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            self._record(records.Notice(self._now, message))

    def _record(self, record: Record) -> None:
        self.state.apply(record)
        self._actions.append(record)


def _what_happened(task: TaskState) -> str:
    return f"{task.path} {'failed' if task.state == FAILED else 'was canceled'}"
