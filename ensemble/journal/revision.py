"""Applies a `WorkflowRevised` record. This is a part of the transition function in `state.py`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING

from ensemble.journal.records import WorkflowRevised
from ensemble.journal.revised_stages import RevisedStages, Run
from ensemble.journal.swept import StageTasks, SweepState, progress_of
from ensemble.journal.task_state import PipelineState, Replaced, StageState, TaskState
from ensemble.model.attempt import NO_END, AttemptEnd
from ensemble.model.cause import LEFT_OUT, Cause
from ensemble.model.copies import counted_uids
from ensemble.model.states import CANCELED, DONE, FINAL, PENDING, State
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
        self._reasons = {uid: reason for reason, uids in record.reruns.items() for uid in uids}
        self._kept, self._left_out = set(record.kept), set(record.left_out)
        self._named = {*record.given_uids(), *self._reasons, *self._kept, *self._left_out}
        self._named.update(spec.uid for spec in record.moved)
        stages = RevisedStages(state, record, self._named)
        self._specs, self._members = stages.specs, stages.members
        self._old = {task.spec.uid: task for task in sorted(state.in_memory(), key=attrgetter("index"))}
        """The tasks in memory that have not been given a place yet."""
        self._counts: Counter[State] = Counter()
        self._called_back = set(record.called_back)
        self._dormant = set(record.dormant)
        self._changed: list[TaskState] = []
        ends = [job.cause for job in state.jobs if job.started is not None]
        self._has_run, self._was_cut_short = bool(ends), any(ends)

    def run(self) -> None:
        state = self._state
        before = dict(state.pipelines.items())
        submitted = [pipeline for pipeline in before.values() if pipeline.spec.submitted]
        for stage in (stage for pipeline in submitted for stage in pipeline.stages):
            self._members[stage.spec.uid] = [task.spec.uid for task in stage.tasks]
        state.tasks.clear()
        state.sweeps = []
        state.pipelines.clear()
        for spec in (*self._record.pipelines, *(pipeline.spec for pipeline in submitted)):
            state.pipelines[spec.uid] = self._pipeline(spec, before.get(spec.uid))
        for task in self._old.values():
            self._retire(task, _HAS_LEFT)
        self._changed += self._old.values()
        state.counts.clear()
        state.counts.update(self._counts)
        gone = self._old.keys() | self._reasons.keys()
        failures = [failure for failure in state.recent_failures if failure.uid not in gone]
        state.recent_failures.clear()
        state.recent_failures += failures
        state.canceled_tasks = {uid: why for uid, why in state.canceled_tasks.items() if uid not in gone}
        if state.on_change:
            for task in self._changed:
                state.on_change(task)

    def _pipeline(self, spec: PipelineSpec, before: PipelineState | None) -> PipelineState:
        pipeline = PipelineState(spec)
        for stage_spec in spec.stages:
            stage = StageState(stage_spec, pipeline, 0, called_back=stage_spec.uid in self._called_back)
            counts = self._fill(stage, self._members[stage_spec.uid])
            stage.unfinished = sum(count for state, count in counts.items() if state not in FINAL)
            self._counts.update(counts)
            pipeline.stages.append(stage)
            if counts[PENDING] < len(stage.tasks):
                pipeline.begun = len(pipeline.stages)
        stages = list(enumerate(pipeline.stages))
        pipeline.opened = next((position for position, stage in stages if _has_work(stage)), len(stages))
        if spec.uid in self._dormant:
            pipeline.opened, pipeline.cause = len(stages), before.cause if before else None
        pipeline.ended = pipeline.opened == len(stages) and not spec.services
        if spec.services:  # Their stage opens once in each job.
            pipeline.opened = before.opened if before else 0
        return pipeline

    def _fill(self, stage: StageState, members: Sequence[str | Run]) -> Counter[State]:
        """Gives a stage its tasks, and returns their numbers by state."""
        state = self._state
        if sizes := [each.sweep.size for each in members if isinstance(each, Run)]:
            tasks = state.make_swept(stage, sum(sizes) + len(members) - len(sizes))
        for each in members:
            if isinstance(each, Run):
                self._enter_run(each, state.enter_sweep(stage, each.sweep), tasks)
            elif each in self._named or (task := self._old[each]).cut_off:
                state.enter(self._task(each, stage))
            else:  # Most tasks only get their new place.
                del self._old[each]
                task.stage = stage
                state.enter_again(task)
        counts = Counter(task.state for task in stage.in_memory)
        for rest in _rests(stage):
            counts[rest.state] += rest.copies
        counts[DONE] += len(stage.tasks) - counts.total()  # The others are packed.
        return +counts

    def _enter_run(self, run: Run, entered: SweepState, tasks: StageTasks) -> None:
        """Gives the copies of a sweep that has just been entered what they have had before."""
        rest = entered.rest
        if run.before is None:
            uids = counted_uids(run.sweep.model.uid, run.sweep.size)
            known = self._old, self._left_out, self._record.returning
            own = {at: uid for at, uid in enumerate(uids) if any(uid in each for each in known)}
            self._specs.update((uid, run.sweep.copy(at)) for at, uid in own.items())
        else:
            earlier = run.before.sweep_at(run.start)
            assert earlier is not None, "the run is a part of it"
            rest = entered.rest = TaskState(rest.spec, rest.stage, -1, *progress_of(earlier.rest))
            rest.copies = run.sweep.size - tasks.take_rows(run.before, run.start, entered.positions)
            _revive(rest)
            in_memory = run.before.in_memory_among(range(run.start, run.start + run.sweep.size))
            own = {at - run.start: task.spec.uid for at, task in in_memory.items()}
        for at, uid in own.items():
            task = self._state.tasks[uid] = self._task(uid, rest.stage)
            task.index = tasks.first + entered.start + at
            tasks.in_memory[entered.start + at] = task
        entered.leave_rest(len(own))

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
        if _revive(task):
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


def _revive(task: TaskState) -> bool:
    """Makes a task pending if it was cut off, and returns whether it was."""
    if not task.cut_off or task.ended is None:
        return False
    task.close_attempt(task.state, task.ended, task.end)
    task.state, task.ended, task.end, task.cut_off = PENDING, None, NO_END, False
    return True


def _rests(stage: StageState) -> Iterator[TaskState]:
    return (each.rest for each in stage.sweeps if each.rest.copies)


def _has_work(stage: StageState) -> bool:
    """Returns whether a stage has to open again. A callback is not due for tasks that have been left out."""
    awaits_callback = stage.spec.callback and not stage.called_back
    return bool(stage.unfinished) or (awaits_callback and all(t.cause != LEFT_OUT for t in stage.in_memory))
