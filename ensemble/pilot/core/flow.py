"""Moves pipelines from stage to stage, and takes in what a script changes."""

from collections import deque
from collections.abc import Iterator

from ensemble.journal import records
from ensemble.journal.queries import blocking_failure
from ensemble.journal.task_state import PipelineState, StageState, TaskState
from ensemble.model.attempt import AttemptEnd
from ensemble.model.cause import Cause
from ensemble.model.states import CANCELED, FAILED, PENDING, WAITING
from ensemble.model.task import StageSpec
from ensemble.pilot.core.step_context import StepContext
from ensemble.session.messages import Update


class Flow:
    """Tracks the open pipelines, and records when their stages open, their callbacks are due, and they end."""

    def __init__(self, context: StepContext, on_failure: str) -> None:
        self._context, self._on_failure = context, on_failure
        pipelines = [p for p in context.state.pipelines.values() if not (p.ended or p.spec.services)]
        self.open = dict.fromkeys(pipelines)
        """The pipelines that have not ended."""
        self.held = {pipeline for pipeline in pipelines if pipeline.held}
        """The pipelines that wait for the script to run a callback."""
        self._movable = deque(pipelines)

    def stage_ended(self, stage: StageState) -> None:
        if stage.pipeline in self.open:
            self._movable.append(stage.pipeline)

    def ready(self) -> Iterator[TaskState]:
        """Opens every stage whose turn has come, and gives its tasks."""
        while self._movable:
            pipeline = self._movable.popleft()
            if self._advance(pipeline):
                stage = pipeline.stages[pipeline.opened - 1]
                if not stage.unfinished:
                    self._movable.append(pipeline)
                yield from (task for task in stage.tasks if task.state == WAITING)

    def refusal(self, update: Update) -> str:
        """Returns why the script's changes cannot be applied, or nothing if they can."""
        pipelines, added = self._context.state.pipelines, {spec.uid for spec in update.added}
        if known := [uid for uid in added if uid in pipelines]:
            return f"the session has the pipeline {min(known)} already"
        named = {*update.suspended, *update.failed, *filter(None, [update.answered])} - added
        unknown = [uid for uid in (*named, *update.revised) if uid not in pipelines]
        return f"the session has no pipeline {min(unknown)}" if unknown else ""

    def update(self, update: Update) -> None:
        """Applies the script's changes."""
        context, pipelines = self._context, self._context.state.pipelines
        if update.groups:
            context.record(records.GroupsDefined(context.now, update.groups))
        # Revisions first: a task may have moved from one of these stages to a new pipeline.
        for uid, stages in update.revised.items():
            self._revise(pipelines[uid], stages)
        for spec in update.added:
            context.record(records.PipelineAdded(context.now, spec))
        for uid, suspended in update.suspended.items():
            context.record(records.PipelineSuspended(context.now, uid, suspended))
        for uid, cause in update.failed.items():
            self._fail(pipelines[uid], cause)
        if update.answered and (pipeline := pipelines[update.answered]).held:
            self.held.discard(pipeline)
            context.record(records.CallbackReturned(context.now, update.answered))
        added = (spec.uid for spec in update.added)
        for uid in filter(None, (*added, *update.revised, *update.suspended, update.answered)):
            if not (pipeline := pipelines[uid]).ended:
                self.open[pipeline] = None
                self._movable.append(pipeline)

    def _advance(self, pipeline: PipelineState) -> bool:
        """Takes the pipeline's next step, if its last stage has ended. Returns whether a stage was opened."""
        context = self._context
        last = pipeline.stages[pipeline.opened - 1] if pipeline.opened else None
        if pipeline.ended or pipeline.held or (last and last.unfinished):
            return False
        if last and (task := blocking_failure(last, self._on_failure)):
            self._end(pipeline, f"{what_happened(task)} earlier in its pipeline")
        elif last and last.spec.callback and not last.called_back:
            self.held.add(pipeline)
            context.record(records.CallbackDue(context.now, pipeline.spec.uid))
        elif not pipeline.suspended and pipeline.opened == len(pipeline.stages):
            self._end(pipeline)
        elif not pipeline.suspended:
            context.record(records.StageOpened(context.now, pipeline.spec.uid))
            return True
        return False

    def _revise(self, pipeline: PipelineState, stages: tuple[StageSpec | str, ...]) -> None:
        """Replaces the stages that have not begun. A uid stands for a stage that is unchanged."""
        if pipeline.cause:
            return
        # Another pipeline's callback does not hold this one, which may have moved on meanwhile.
        ahead = {stage.spec.uid for stage in pipeline.stages[pipeline.begun :]}
        begun = {stage.spec.uid: stage for stage in pipeline.stages[: pipeline.begun]}
        kept: list[StageSpec | str] = []
        for stage in stages:
            if isinstance(stage, str):
                if stage in ahead:
                    kept.append(stage)
            elif stage.uid in begun:
                message = (
                    f"{begun[stage.uid].path} had begun when the script changed it, so it runs as it was."
                )
                self._context.notice("late", f"{message} Suspend a pipeline before changing it from outside.")
            else:
                kept.append(stage)
        self._context.record(records.StagesRevised(self._context.now, pipeline.spec.uid, tuple(kept)))

    def _fail(self, pipeline: PipelineState, cause: Cause) -> None:
        if pipeline.cause is None:
            self._end(pipeline, cause.message, cause)

    def _end(self, pipeline: PipelineState, why: str = "", cause: Cause | None = None) -> None:
        context, skipped = self._context, AttemptEnd(cause=Cause("skipped", why))
        for stage in pipeline.stages[pipeline.opened :]:
            for task in stage.tasks:
                if task.state == PENDING:
                    context.record(records.TaskEnded(context.now, task.spec.uid, CANCELED, skipped))
        self.open.pop(pipeline, None)
        self.held.discard(pipeline)
        context.record(records.PipelineEnded(context.now, pipeline.spec.uid, cause))


def what_happened(task: TaskState) -> str:
    return f"{task.path} {'failed' if task.state == FAILED else 'was canceled'}"
