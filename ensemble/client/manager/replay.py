"""Brings a script that is resumed to where its session stopped.

The script has built its workflow again. Its objects are matched with the session's by position, and the
callbacks that had returned are called again in their order, so that they rebuild what they had added.
"""

import time
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from ensemble import states
from ensemble.client.manager.script_changes import Draft, ScriptChanges
from ensemble.client.repairs import new_groups, repairs
from ensemble.exceptions import Refused
from ensemble.journal import records
from ensemble.journal.records import Record
from ensemble.journal.task_state import PipelineState, StageState, TaskState
from ensemble.model.task import PipelineSpec, StageSpec, TaskSpec
from ensemble.session.directory import Session
from ensemble.workflow import identity
from ensemble.workflow.dependencies import Change
from ensemble.workflow.objects import in_order, listed
from ensemble.workflow.pipeline import Pipeline, Stage, adopt
from ensemble.workflow.task import Task

_REMEDY = (
    "A resumed script has to build the same pipelines, stages and tasks as before, in the same order; "
    "seed any random choices."
)


def _without_after(stage: StageSpec) -> StageSpec:
    """Returns a stored stage without its dependencies, whose uids may be those of other tasks in this process."""
    if not any(task.after for task in stage.tasks):
        return stage
    return replace(stage, tasks=tuple(replace(task, after=()) for task in stage.tasks))


@dataclass
class Replay:
    """Applies a session's `history` to a resumed script's objects, which take over the session's uids."""

    changes: ScriptChanges
    history: deque[Record]
    _unmatched: deque[str] = field(default_factory=deque)
    _used: set[str] = field(default_factory=set)
    """Pipelines whose objects are those of the earlier run itself, as in a notebook."""

    def __post_init__(self) -> None:
        self.changes.compiler.fresh = False

    def play(self, workflow: Collection[Pipeline]) -> bool:
        """Replays the history, calling the callbacks again.

        Returns True at the end of the journal, and False where a later `run()` added its pipelines.
        """
        changes, state = self.changes, self.changes.state
        changes.workflow = workflow
        while self.history:
            match record := self.history[0]:
                case records.PipelineAdded() if record.pipeline.is_written:
                    # Not `state.started`: a later run()'s pipelines can come before the pilot of its own job.
                    if changes.is_idle and any(job.started for job in state.jobs):
                        self._match_pipelines()
                        if not self._unmatched_objects():
                            return False
                    self._unmatched.append(record.pipeline.uid)
                case records.StageOpened() if state.pipelines[record.pipeline].spec.is_written:
                    pipeline = state.pipelines[record.pipeline]
                    self._match_pipelines()
                    self._match_stage(pipeline, pipeline.opened)
                case records.CallbackReturned():
                    if problem := changes.call_back(record.pipeline):
                        raise Refused(f"while the session was being replayed, {problem.full_message}")
            state.apply(self.history.popleft())
            if not isinstance(record, records.SessionEnded):
                changes.note(record)
        self._match_pipelines()
        changes.due.clear()
        return True

    def skip(self) -> None:
        """Applies the history without matching any objects, for a script that brings no workflow."""
        self.changes.compiler.fresh = True
        while self.history:
            record = self.history.popleft()
            self.changes.state.apply(record)
            self.changes.note(record)
        self.changes.dependencies.groups.members.update(self.changes.state.groups)
        for pipeline in self.changes.state.pipeline_specs():
            self.changes.dependencies.learn(pipeline)

    def differences(self, session: Session) -> tuple[list[Record], list[Record]]:
        """Returns records of how the script now differs: repairs in stages that have begun, and all later changes."""
        changes, state = self.changes, self.changes.state
        identity.skip_past((*state.pipelines, *changes.objects.stages, *state.tasks), state.uids_used)
        for uid, own in changes.objects.pipelines.items():
            pipeline = state.pipelines[uid]
            begun = pipeline.stages[: pipeline.begun]
            identity.skip_past(stage.spec.uid for stage in pipeline.stages)
            changes.sent[uid] = replace(
                pipeline.spec, stages=tuple(_without_after(stage.spec) for stage in begun)
            )
            changes.directory.learn(changes.sent[uid])
            changes.reserve_uids(changes.sent[uid])
            if pipeline.suspended:
                changes.suspended.add(uid)
                if uid in self._used and own.state != states.SUSPENDED:
                    own.suspend()
        matched = [state.pipelines[uid] for uid in changes.objects.pipelines]
        begun_stages = [self._begun_stages(pipeline) for pipeline in matched]
        changes.history.is_resuming = True
        changes.dependencies.groups.members.update(state.groups)
        for spec in state.pipeline_specs():
            changes.dependencies.learn(changes.sent.get(spec.uid, spec))
        draft = Draft()
        changes.collect(draft, None, print, every=True)
        changes.compiler.fresh = True
        if draft.failed:
            raise Refused(next(iter(draft.failed.values())))
        repaired = repairs(session, self._as_written(begun_stages))
        changes.history.is_resuming = False
        now = time.time()
        later: list[Record] = []
        for pipeline in matched:
            uid = pipeline.spec.uid
            old = {s.spec.uid: s.spec for s in pipeline.stages[pipeline.begun :]}
            new = tuple(
                s.uid if old.get(s.uid) == s else s for s in changes.sent[uid].stages[pipeline.begun :]
            )
            if new != tuple(old):
                later.append(records.StagesRevised(now, uid, new))
        later += (records.PipelineAdded(now, spec) for spec in draft.added)
        later += (records.PipelineSuspended(now, *item) for item in draft.suspended.items())
        tasks = (task for each in changes.sent.values() for stage in each.stages for task in stage.tasks)
        return [*new_groups(state, changes.dependencies.groups_of(tasks)), *repaired], later

    def _begun_stages(self, pipeline: PipelineState) -> PipelineSpec:
        """Returns a pipeline with only the stages that have begun, as the script has them now."""
        changes, sent = self.changes, self.changes.sent[pipeline.spec.uid]
        begun = pipeline.stages[: pipeline.begun]
        positions = range(len(begun))
        stages = list(sent.stages)
        for i in positions:
            tasks = in_order(changes.objects.stages[stages[i].uid].tasks)
            specs = tuple(
                changes.compiler.task(task, f"{begun[i].path}/{task.name or task.uid}") for task in tasks
            )
            stages[i] = changes.converted(replace(stages[i], tasks=specs))
        return changes.directory.relink(replace(sent, stages=tuple(stages)), positions)

    def _as_written(self, begun: Sequence[PipelineSpec]) -> list[tuple[TaskState, TaskSpec]]:
        """Returns each task of the stages that have begun, with the spec that the script gives it now.

        Their tasks may come after those of any later stage, so those have to have been read.
        """
        changes, known = self.changes, self.changes.state.tasks

        def settled(task: TaskSpec) -> TaskSpec:
            stored = known[task.uid]
            if stored.state != states.DONE:
                return task
            return replace(task, after=stored.spec.after, at_least=stored.spec.at_least)

        wholes = []
        for pipeline in begun:
            stages = [replace(stage, tasks=tuple(map(settled, stage.tasks))) for stage in pipeline.stages]
            ahead = changes.sent[pipeline.uid].stages[len(stages) :]
            wholes.append(Change(replace(pipeline, stages=(*stages, *ahead)), range(len(stages))))
        changes.history.keep_matches(changes.dependencies.index)
        resolved = changes.dependencies.resolve(wholes)
        changes.history.keep_matches(None)
        pairs: list[tuple[TaskState, TaskSpec]] = []
        for pipeline, change in zip(resolved, wholes, strict=True):
            changes.sent[pipeline.uid] = pipeline
            tasks = (task for position in change.positions for task in pipeline.stages[position].tasks)
            pairs += ((known[task.uid], task) for task in tasks)
        return pairs

    def _unmatched_objects(self) -> list[Pipeline]:
        """Returns the script's pipelines that have not been matched with one of the session's."""
        known = self.changes.objects.pipelines
        return [each for each in listed(self.changes.workflow) if known.get(each.uid) is not each]

    def _match_pipelines(self) -> None:
        candidates = deque(self._unmatched_objects() if self._unmatched else ())
        while self._unmatched:
            spec = self.changes.state.pipelines[self._unmatched.popleft()].spec
            if not candidates:
                raise Refused(
                    f"the session has the pipeline {spec.name or spec.uid}, and the script lacks it. {_REMEDY}"
                )
            pipeline = candidates.popleft()
            self._take_uid(pipeline, spec.uid, spec.name, "")
            if pipeline.state in states.FINAL:
                self._used.add(spec.uid)
            self.changes.watch(pipeline, spec)
            self.changes.compiler.seen[spec.uid] = pipeline.luid
            for stage in pipeline.stages:
                adopt(pipeline, stage)

    def _match_stage(self, pipeline: PipelineState, position: int) -> None:
        state, objects = pipeline.stages[position], self.changes.objects
        if state.spec.uid in objects.stages:
            return
        own = objects.pipelines[pipeline.spec.uid]
        stage = own.stages[position] if position < len(own.stages) else None
        if stage is None or objects.stages.get(stage.uid) is stage:
            # The script may drop stages that have run from its list.
            stage = next((each for each in own.stages if objects.stages.get(each.uid) is not each), None)
        if stage is None:
            raise Refused(f"the session has the stage {state.path}, and the script lacks it. {_REMEDY}")
        self._take_uid(stage, state.spec.uid, state.spec.name, f"{pipeline.name}/")
        stage._tasks = set(self._matched_tasks(in_order(stage.tasks), state))
        adopt(own, stage)
        objects.add(stage)

    def _matched_tasks(self, tasks: list[Task], stage: StageState) -> Iterable[Task]:
        if len(tasks) != len(stage.tasks):
            raise Refused(
                f"{stage.path} has {len(stage.tasks)} tasks in the session, and {len(tasks)} in the script. {_REMEDY}"
            )
        for task, state in zip(tasks, stage.tasks, strict=True):
            self._take_uid(task, state.spec.uid, state.spec.name, f"{stage.path}/")
        return tasks

    def _take_uid(self, part: Pipeline | Stage | Task, uid: str, name: str, parent: str) -> None:
        """Gives an object the uid that it has in the session. Refuses if its name differs from the session's."""
        if (part.name or "") not in (name, part.uid):
            raise Refused(
                f"the script has '{parent}{part.name or part.uid}' where the session has '{name or uid}'. {_REMEDY}"
            )
        self._give_uid(part, uid)

    def _give_uid(self, part: Pipeline | Stage | Task, uid: str) -> None:
        if part.uid != uid:
            self.changes.directory.aliases[part.uid] = uid
            vars(part)["uid" if isinstance(part, Task) else "_uid"] = uid
