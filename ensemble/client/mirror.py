"""Shows the journal on a script's own objects, with EnTK's states."""

from collections.abc import Iterable

from ensemble import states
from ensemble.journal import records
from ensemble.journal.state import PipelineState, SessionState, StageState, TaskState
from ensemble.workflow.pipeline import Pipeline, Stage
from ensemble.workflow.task import Task


class Mirror:
    def __init__(self, pipelines: Iterable[Pipeline], shared: str, on_failure: str) -> None:
        self._shared, self._goes_on = shared, on_failure == "continue"
        self._pipelines = {pipeline.uid: pipeline for pipeline in pipelines}
        self._stages: dict[str, Stage] = {s.uid: s for p in self._pipelines.values() for s in p.stages}
        self._tasks: dict[str, Task] = {t.uid: t for s in self._stages.values() for t in s.tasks}

    def show(self, record: records.Record, session: SessionState) -> None:
        match record:
            case records.StageOpened():
                self._open(session.pipelines[record.pipeline])
            case records.TaskStarted():
                path = session.tasks[record.uid].sandbox(self._shared)
                self._move(self._tasks[record.uid], states.SUBMITTING, path=path, rts_uid=record.uid)
            case records.TaskEnded():
                task = session.tasks[record.uid]
                self._end(task)
                if not task.stage.unfinished:
                    self._close(task.stage, cut_short=False)
            case records.SessionEnded():
                for task in session.tasks.values():
                    if self._tasks[task.spec.uid].state not in states.FINAL:
                        self._end(task)
                for stage in (stage for pipeline in session.pipelines.values() for stage in pipeline.stages):
                    if self._stages[stage.spec.uid].state not in states.FINAL:
                        self._close(stage, cut_short=True)

    def _open(self, state: PipelineState) -> None:
        pipeline, stage = self._pipelines[state.spec.uid], state.stages[state.opened - 1]
        pipeline._opened = state.opened
        if pipeline.state == states.INITIAL:
            pipeline.state = states.SCHEDULING
        own = self._stages[stage.spec.uid]
        for step in (states.SCHEDULING, states.SCHEDULED) if stage.unfinished else ():
            own.state = step
            for task in stage.tasks:
                if task.ended is None:
                    self._move(self._tasks[task.spec.uid], step)

    def _end(self, task: TaskState) -> None:
        detail = f"exit code: {task.exit_code}" if task.exit_code else task.cause and task.cause.kind
        message = task.cause and task.cause.message
        own = self._tasks[task.spec.uid]
        self._move(own, task.state, exit_code=task.exit_code, exception=message, exception_detail=detail)

    def _close(self, stage: StageState, cut_short: bool) -> None:
        failed = [task for task in stage.tasks if task.state == states.FAILED]
        if failed and (cut_short or not self._goes_on or any(task.spec.fatal for task in failed)):
            outcome = states.FAILED
        elif any(task.state == states.CANCELED for task in stage.tasks):
            outcome = states.CANCELED
        else:
            outcome = states.DONE
        self._stages[stage.spec.uid].state = outcome
        if stage is stage.pipeline.stages[-1]:
            outcomes = {self._stages[s.spec.uid].state for s in stage.pipeline.stages}
            worst = next(o for o in (states.FAILED, states.CANCELED, states.DONE) if o in outcomes)
            self._pipelines[stage.pipeline.spec.uid].state = worst

    @staticmethod
    def _move(task: Task, state: str, **fields: object) -> None:
        # The state last, so that a thread that sees a final one finds the rest filled in.
        task.state_history.append(state)
        vars(task).update(fields, state=state)
