"""Applies a `WorkflowRevised` record. This is a part of the transition function in `state.py`."""

from collections import Counter
from typing import TYPE_CHECKING

from ensemble.journal.records import WorkflowRevised
from ensemble.journal.task_state import PipelineState, Replaced, StageState, TaskState
from ensemble.model.attempt import NO_END, AttemptEnd
from ensemble.model.cause import LEFT_OUT, Cause
from ensemble.model.states import CANCELED, FINAL, PENDING
from ensemble.model.task import PipelineSpec, TaskSpec

if TYPE_CHECKING:
    from ensemble.journal.state import SessionState

_HAS_LEFT = "it has left the workflow"


def apply(state: "SessionState", record: WorkflowRevised) -> None:
    """Builds all pipelines and stages anew, around the tasks that stay. Every task gets a new index."""
    if record.number != state.revisions + 1:
        raise LookupError(f"revision {record.number} of the workflow comes out of turn")
    state.revisions, state.uids_used = record.number, record.uids_used
    state.failures, state.origin = 0, record.origin
    for spec in record.moved:
        task = state.tasks[spec.uid]
        task.earlier_spec, task.spec = task.spec_as_run if task.attempts else None, spec
    _Rebuilding(state, record).run()


class _Rebuilding:
    def __init__(self, state: "SessionState", record: WorkflowRevised) -> None:
        self._state, self._record = state, record
        self._old = dict(state.tasks.items())
        """The tasks that have not been given a place yet."""
        self._specs = {spec.uid: spec for spec in record.tasks}
        self._reasons = {uid: reason for reason, uids in record.reruns.items() for uid in uids}
        self._kept, self._left_out = set(record.kept), set(record.left_out)
        self._named = {*self._specs, *self._reasons, *self._kept, *self._left_out}
        self._named.update(spec.uid for spec in record.moved)
        self._called_back = set(record.called_back)
        self._dormant = set(record.dormant)
        self._changed: list[TaskState] = []
        ends = [job.cause for job in state.jobs if job.started is not None]
        self._has_run, self._was_cut_short = bool(ends), any(ends)

    def run(self) -> None:
        state, members = self._state, dict(self._record.members)
        before = dict(state.pipelines.items())
        submitted = [pipeline for pipeline in before.values() if pipeline.spec.submitted]
        for stage in (stage for pipeline in submitted for stage in pipeline.stages):
            members[stage.spec.uid] = tuple(task.spec.uid for task in stage.tasks)
        state.tasks.clear()
        state.sweeps = []
        state.pipelines.clear()
        for spec in (*self._record.pipelines, *(pipeline.spec for pipeline in submitted)):
            state.pipelines[spec.uid] = self._pipeline(spec, members, before.get(spec.uid))
        for task in self._old.values():
            self._retire(task, _HAS_LEFT)
        self._changed += self._old.values()
        state.counts.clear()
        state.counts.update(Counter(task.state for task in state.tasks.values()))
        gone = self._old.keys() | self._reasons.keys()
        failures = [failure for failure in state.recent_failures if failure.uid not in gone]
        state.recent_failures.clear()
        state.recent_failures += failures
        state.canceled_tasks = {uid: why for uid, why in state.canceled_tasks.items() if uid not in gone}
        if state.on_change:
            for task in self._changed:
                state.on_change(task)

    def _pipeline(
        self, spec: PipelineSpec, members: dict[str, tuple[str, ...]], before: PipelineState | None
    ) -> PipelineState:
        pipeline = PipelineState(spec)
        for stage_spec in spec.stages:
            stage = StageState(stage_spec, pipeline, 0, called_back=stage_spec.uid in self._called_back)
            for uid in members[stage_spec.uid]:
                if uid in self._named or (task := self._old[uid]).cut_off:
                    self._state.enter(self._task(uid, stage))
                else:  # Most tasks only get their new place.
                    del self._old[uid]
                    task.stage = stage
                    self._state.enter_again(task)
            stage.unfinished = sum(task.state not in FINAL for task in stage.tasks)
            pipeline.stages.append(stage)
        stages = list(enumerate(pipeline.stages))
        pipeline.opened = next((position for position, stage in stages if _has_work(stage)), len(stages))
        if spec.uid in self._dormant:
            pipeline.opened, pipeline.cause = len(stages), before.cause if before else None
        begun = (position + 1 for position, stage in stages if any(t.state != PENDING for t in stage.tasks))
        pipeline.begun = max(begun, default=0)
        pipeline.ended = pipeline.opened == len(stages) and not spec.services
        if spec.services:  # Their stage opens once in each job.
            pipeline.opened = before.opened if before else 0
        return pipeline

    def _task(self, uid: str, stage: StageState) -> TaskState:
        old = self._old.pop(uid, None)
        spec: TaskSpec = self._specs.get(uid, old.spec) if old else self._specs[uid]
        if old and uid not in self._reasons:
            task = old
            if spec is not task.spec:
                task.earlier_spec = task.spec_as_run if task.attempts else None
            task.spec, task.stage = spec, stage
            task.outdated &= uid not in self._kept
        else:
            task = TaskState(spec, stage, 0)
            self._changed.append(task)
            if old:
                task.revision = old.revision + self._retire(old, self._reasons[uid])
                task.fresh_starts = old.fresh_starts + 1
            elif uid in self._record.returning:
                task.revision, task.fresh_starts = self._record.returning[uid]
        if task.cut_off and task.ended is not None:
            task.close_attempt(task.state, task.ended, task.end)
            task.state, task.ended, task.end, task.cut_off = PENDING, None, NO_END, False
            self._changed.append(task)
        if uid in self._left_out and task.state == PENDING:
            task.state, task.ended, task.end = CANCELED, self._record.time, AttemptEnd(cause=LEFT_OUT)
            task.cut_off = bool(task.attempts)  # It goes on from its checkpoint when it is wanted.
            self._changed.append(task)
        return task

    def _retire(self, task: TaskState, reason: str) -> bool:
        """Ends a task that has no place any more. Returns whether it may have files, and so is kept as replaced."""
        state, now = self._state, self._record.time
        if task.state not in FINAL:
            task.state, task.ended, task.end = CANCELED, now, AttemptEnd(cause=Cause("canceled", reason))
        # Its staging may have been cut off, or the record of its start lost with its pilot.
        may_have_begun = self._was_cut_short or (self._has_run and bool(task.spec.inputs))
        if has_files := task.has_begun or may_have_begun:
            state.replaced_count += 1
            state.replaced.append(Replaced(state.replaced_count, now, task, reason))
        return has_files


def _has_work(stage: StageState) -> bool:
    """Returns whether a stage has to open again. A callback is not due for tasks that have been left out."""
    awaits_callback = stage.spec.callback and not stage.called_back
    return bool(stage.unfinished) or (awaits_callback and all(t.cause != LEFT_OUT for t in stage.tasks))
