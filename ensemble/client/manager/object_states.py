"""Shows a run's progress on the script's own objects."""

from collections.abc import Callable
from functools import cache, partial

from ensemble import states
from ensemble.journal import records, skipping
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import PipelineState, StageState, TaskState
from ensemble.model.copies import counted_uids
from ensemble.model.graph import Groups
from ensemble.model.states import PENDING, RUNNING, WAITING
from ensemble.workflow.pipeline import Pipeline, Stage, progress
from ensemble.workflow.task import Task


class ObjectStates:
    """Sets the states and results of a script's `Pipeline`, `Stage` and `Task` objects from the journal's records.

    What has no object here is passed over: services, and stages that a resumed script has yet to make.
    """

    def __init__(self, on_failure: str) -> None:
        self.shared = ""
        self.load: Callable[[TaskState], object] = lambda task: None
        """Gives what a task's function has returned."""
        self.pipelines: dict[str, Pipeline] = {}
        self.stages: dict[str, Stage] = {}
        self._tasks: dict[str, Task] = {}
        self._on_failure = on_failure
        self._groups: Groups = {}

    def add(self, stage: Stage) -> None:
        self.stages[stage.uid] = stage
        self._tasks.update((task.uid, task) for task in stage.tasks)

    def show(self, record: records.Record, session: SessionState) -> None:
        """Updates the objects for a record that has been applied to `session`."""
        self._groups = session.groups
        match record:
            case records.StageOpened():
                self._open(session.pipelines[record.pipeline])
            case records.TasksReleased():
                copies = (uid for run in record.sweeps for uid in counted_uids(*run))
                for uid in (*record.uids, *(uid for uid in copies if session.tasks[uid].ended is None)):
                    self._move(uid, states.SCHEDULING)
                    self._move(uid, states.SCHEDULED)
            case records.TaskStarted():
                path = session.tasks[record.uid].sandbox(self.shared)
                self._move(record.uid, states.SUBMITTING, path=path, rts_uid=record.uid)
            case records.TaskRetried():
                self._move(record.uid, states.SCHEDULED)
            case records.TaskEnded():
                task = session.tasks[record.uid]
                self._end(task)
                if not task.stage.unfinished:
                    self._close(task.stage)
            case records.TaskDescribed() | records.ResultsTaken():
                self._show_results(session.tasks[record.uid])
            case records.PipelineEnded():
                self._finish(session.pipelines[record.pipeline])
            case records.SessionEnded():
                self._end_all(session)
            case records.SessionResumed() if not record.automatic:
                self._reset_for_resume(session)

    def show_task(self, own: Task, task: TaskState) -> None:
        """Shows a stored task that has ended on its object."""
        self._tasks[task.spec.uid] = own
        self._catch_up(task)

    def show_stage(self, stage: StageState, position: int, session: SessionState) -> None:
        """Shows how far a stage has got, without the records that led there."""
        self._groups, pipeline = session.groups, stage.pipeline
        if (own := self.stages.get(stage.spec.uid)) is None or position >= pipeline.begun:
            return
        for task in stage.tasks:
            self._catch_up(task)
        if position < pipeline.opened:
            progress(self.pipelines[pipeline.spec.uid], states.SCHEDULING, position + 1)
        outcome = self._outcome(stage) if not stage.unfinished else states.SCHEDULED
        if own.state != outcome:
            own.state = outcome

    def show_pipeline(self, pipeline: PipelineState, session: SessionState) -> None:
        """Does as `show_stage` for a whole pipeline."""
        for position, stage in enumerate(pipeline.stages):
            self.show_stage(stage, position, session)
        if pipeline.ended:
            self._finish(pipeline, run_is_over=session.ended is not None)

    def _catch_up(self, task: TaskState) -> None:
        uid = task.spec.uid
        if task.ended is not None:
            self._end(task, **({"rts_uid": uid} if task.attempts else {}))
        elif task.state == RUNNING:
            self._move(uid, states.SUBMITTING, path=task.sandbox(self.shared), rts_uid=uid)
        elif task.state == WAITING:
            self._move(uid, states.SCHEDULED)

    def _open(self, state: PipelineState) -> None:
        stage = state.stages[state.opened - 1]
        if (own := self.stages.get(stage.spec.uid)) is None:
            return
        progress(self.pipelines[state.spec.uid], states.SCHEDULING, state.opened)
        if not stage.unfinished:
            return
        for step in (states.SCHEDULING, states.SCHEDULED):
            own.state = step
            for task in stage.tasks:
                if task.ended is None and task.state != RUNNING and not task.spec.after:
                    self._move(task.spec.uid, step)

    def _end(self, task: TaskState, **further: str) -> None:
        detail = f"exit code: {task.exit_code}" if task.exit_code else task.cause and task.cause.kind
        fields = {"exit_code": task.exit_code, "exception": task.cause and task.cause.full_message}
        if task.attempts or (task.cause and task.cause.kind == "staging"):
            fields["path"] = task.sandbox(self.shared)
        if task.spec.call and task.state == states.DONE and (own := self._tasks.get(task.spec.uid)):
            vars(own)["_ens_result"] = cache(partial(self.load, task))
        if task.spec.results:
            self._show_results(task)
        self._move(task.spec.uid, task.state.value, exception_detail=detail, **fields, **further)

    def _show_results(self, task: TaskState) -> None:
        if task.ended is not None and (own := self._tasks.get(task.spec.uid)):
            vars(own)["_ens_result_values"] = task.result_values

    def _outcome(self, stage: StageState) -> str:
        stops = skipping.stops_pipeline(stage, skipping.failures_in(stage, self._on_failure), self._groups)
        if any(task.state == states.FAILED and (stops or task.cut_off) for task in stage.tasks):
            return states.FAILED
        return states.CANCELED if any(task.state == states.CANCELED for task in stage.tasks) else states.DONE

    def _close(self, stage: StageState) -> None:
        if own := self.stages.get(stage.spec.uid):
            own.state = self._outcome(stage)

    def _finish(self, state: PipelineState, run_is_over: bool = False) -> None:
        if pipeline := self.pipelines.get(state.spec.uid):
            outcomes = {states.FAILED if state.cause else states.DONE, *map(self._outcome, state.stages)}
            if not state.ended and (state.held or state.suspended):
                outcomes.add(states.CANCELED)
            worst = next(each for each in (states.FAILED, states.CANCELED, states.DONE) if each in outcomes)
            progress(pipeline, worst, run_is_over=run_is_over)

    def _end_all(self, session: SessionState) -> None:
        for pipeline in session.pipelines.values():
            for stage in pipeline.stages:
                if cut_off := [task for task in stage.tasks if task.cut_off]:
                    for task in cut_off:
                        self._end(task)
                    self._close(stage)
            self._finish(pipeline, run_is_over=True)

    def _reset_for_resume(self, session: SessionState) -> None:
        for pipeline in session.pipelines.values():
            for stage in pipeline.stages:
                own = self.stages.get(stage.spec.uid)
                if own and stage.unfinished and own.state in states.FINAL:
                    own.state = states.INITIAL
                for task in stage.tasks:
                    if own and task.state == PENDING:
                        self._move(
                            task.spec.uid,
                            states.INITIAL,
                            exit_code=None,
                            exception=None,
                            exception_detail=None,
                        )
            if not pipeline.ended and pipeline.spec.uid in self.pipelines:
                progress(
                    self.pipelines[pipeline.spec.uid], states.SCHEDULING if pipeline.begun else states.INITIAL
                )

    def _move(self, uid: str, state: str, **fields: object) -> None:
        if (task := self._tasks.get(uid)) is not None:
            # The state last, so that a thread that sees a final one finds the rest filled in.
            if task.state != state:
                task.state_history.append(state)
            vars(task).update(fields, state=state)
