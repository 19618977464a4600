"""Moves pipelines from stage to stage, releases tasks that come after others, and takes in what a script changes."""

from collections import deque
from collections.abc import Iterable, Iterator

from ensemble.coordinator.core.dependents import Dependents, how_it_ended
from ensemble.coordinator.core.running_limits import RunningLimits
from ensemble.coordinator.core.step_context import StepContext
from ensemble.coordinator.core.ways import Ways
from ensemble.journal import records, skipping
from ensemble.journal.members import objects_of
from ensemble.journal.swept import SweepState
from ensemble.journal.task_state import PipelineState, StageState, TaskState
from ensemble.model.attempt import AttemptEnd
from ensemble.model.cause import Cause
from ensemble.model.states import CANCELED, FAILED, PENDING, WAITING
from ensemble.model.task import StageSpec
from ensemble.session.messages import Update


class Flow:
    """Tracks the open pipelines, and records when their stages open, their callbacks are due, and they end.

    It is built from the state alone.
    """

    def __init__(self, context: StepContext, on_failure: str) -> None:
        self._context, self._on_failure = context, on_failure
        pipelines = [p for p in context.state.pipelines.values() if not (p.ended or p.spec.services)]
        self.open = dict.fromkeys(pipelines)
        """The pipelines that have not ended."""
        self.held = {pipeline for pipeline in pipelines if pipeline.held}
        """The pipelines that wait for the script to run a callback."""
        self._movable = deque(pipelines)
        self.dependents = Dependents(context.state, on_failure)
        self.limits = RunningLimits(context.state)
        self.ways = Ways(context.state)

    def task_ended(self, task: TaskState) -> None:
        if task.spec.limit:
            self.limits.stop_counting(task)
        if task.spec.after or self.dependents.in_use:
            self.dependents.task_ended(task)
        if not task.stage.unfinished and task.stage.pipeline in self.open:
            self._movable.append(task.stage.pipeline)

    def ready(self) -> Iterator[TaskState]:
        """Opens every stage whose turn has come, and gives the tasks that wait for no other any more."""
        for part in self.ready_parts():
            if isinstance(part, TaskState):
                yield part
            else:
                copies = part.rest.stage.tasks[part.start : part.positions.stop]
                yield from (task for task in copies if task.state == WAITING)

    def ready_parts(self) -> Iterator[TaskState | SweepState]:
        """Does as `ready`, but gives a sweep in place of its copies."""
        while self._movable or self.dependents.decided:
            if self.dependents.decided:
                yield from self._release()
            elif self._advance(pipeline := self._movable.popleft()):
                stage = pipeline.stages[pipeline.opened - 1]
                self.dependents.hold(stage)
                if not stage.unfinished:
                    self._movable.append(pipeline)
                yield from _waiting_in(stage)

    def waiting_parts(self) -> Iterator[TaskState | SweepState]:
        """Yields all that waits already, as `ready_parts` would."""
        for pipeline in self._context.state.pipelines.values():
            for stage in pipeline.stages:
                yield from _waiting_in(stage)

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
        is_outdated = self.dependents.in_use and self.dependents.has_counted(self._uids_touched_by(update))
        # Revisions first: a task may have moved from one of these stages to a new pipeline.
        for uid, stages in update.revised.items():
            self._revise(pipelines[uid], stages)
        for spec in update.added:
            context.record(records.PipelineAdded(context.now, spec))
        self.ways.add([pipelines[uid] for uid in (*update.revised, *(spec.uid for spec in update.added))])
        if is_outdated:
            self.dependents = Dependents(context.state, self._on_failure)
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

    def take_in(self, pipeline: PipelineState) -> None:
        """Opens a pipeline that has been added to the state, and that no other waits for."""
        self.open[pipeline] = None
        self._movable.append(pipeline)

    def _uids_touched_by(self, update: Update) -> Iterator[str]:
        """Yields the uids of the tasks that the update adds, replaces or removes."""
        for uid, stages in update.revised.items():
            pipeline = self._context.state.pipelines[uid]
            kept = {stage for stage in stages if isinstance(stage, str)}
            dropped = (stage for stage in pipeline.stages[pipeline.begun :] if stage.spec.uid not in kept)
            yield from (task.spec.uid for stage in dropped for task in stage.tasks)
            yield from (task.uid for stage in stages if not isinstance(stage, str) for task in stage.tasks)
        yield from (task.uid for spec in update.added for stage in spec.stages for task in stage.tasks)

    def _release(self) -> list[TaskState | SweepState]:
        """Skips or releases the dependents whose fate is known. Returns those that it has released."""
        released: list[TaskState | SweepState] = []
        tasks, sweeps, decided = [], [], self.dependents.decided
        while decided:  # A skip adds to it, so that a chain of any length needs no recursion.
            part, cause = decided.popleft()
            if isinstance(part, SweepState) and part.rest.state == PENDING:
                sweeps.append((part.sweep.model.uid, part.sweep.size))
                released.append(part)
                continue
            own = objects_of(part) if isinstance(part, SweepState) else [part]
            if cause:
                self._skip(own, cause)
            else:
                tasks += (pending := [task for task in own if task.state == PENDING])
                released += pending
        if released:
            uids = tuple(task.spec.uid for task in tasks)
            self._context.record(records.TasksReleased(self._context.now, uids, tuple(sweeps)))
            if early := self.dependents.ahead_of_their_turn(tasks):
                self._context.record(records.TasksOutdated(self._context.now, early))
        return released

    def _advance(self, pipeline: PipelineState) -> bool:
        """Takes the pipeline's next step, if its last stage has ended. Returns whether a stage was opened."""
        context = self._context
        last = pipeline.stages[pipeline.opened - 1] if pipeline.opened else None
        if pipeline.ended or pipeline.held or (last and last.unfinished):
            return False
        failures = skipping.failures_in(last, self._on_failure) if last else []
        if last and skipping.stops_pipeline(last, failures, context.state.groups):
            self._end(pipeline, _earlier_failure(failures))
        elif last and last.spec.callback and not last.called_back:
            self.held.add(pipeline)
            context.record(records.CallbackDue(context.now, pipeline.spec.uid))
        elif not pipeline.suspended and pipeline.opened == len(pipeline.stages):
            self._end(pipeline)
        elif not pipeline.suspended:
            if failures:
                stage = pipeline.stages[pipeline.opened]
                spared = skipping.spared(stage, failures, context.state.groups)
                cause = Cause("skipped", _earlier_failure(failures))
                self._skip((task for task in stage.tasks if task not in spared), cause)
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
        self.open.pop(pipeline, None)
        self.held.discard(pipeline)
        for stage in pipeline.stages[pipeline.opened :]:
            self._skip(stage.tasks, Cause("skipped", why))
        self._context.record(records.PipelineEnded(self._context.now, pipeline.spec.uid, cause))

    def _skip(self, tasks: Iterable[TaskState], cause: Cause) -> None:
        context, end = self._context, AttemptEnd(cause=cause)
        for task in tasks:
            if task.state == PENDING:
                context.record(records.TaskEnded(context.now, task.spec.uid, CANCELED, end))
                self.task_ended(task)


def _waiting_in(stage: StageState) -> Iterator[TaskState | SweepState]:
    if isinstance(tasks := stage.tasks, list):
        yield from (task for task in tasks if task.state == WAITING)
        return
    for part in tasks.parts():
        if isinstance(part, SweepState) and part.rest.state == WAITING:
            yield part
        else:
            single = [part] if isinstance(part, TaskState) else objects_of(part)
            yield from (task for task in single if task.state == WAITING)


def _earlier_failure(failures: list[TaskState]) -> str:
    """Names a task that has failed, if there is one, since the others may have been skipped for it."""
    task = next((task for task in failures if task.state == FAILED), failures[0])
    return f"{what_happened(task)} earlier in its pipeline"


def what_happened(task: TaskState) -> str:
    return f"{task.path} {how_it_ended(task)}"
