"""Brings a script that is resumed to where its session stopped.

The script has built its workflow again. Its objects are matched with the session's by position, and the
callbacks that had returned are called again in their order, so that they rebuild what they had added.
"""

import time
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from ensemble import states
from ensemble.client import resume
from ensemble.client.manager.script_changes import Draft, ScriptChanges
from ensemble.exceptions import Refused
from ensemble.journal import records
from ensemble.journal.records import Record
from ensemble.journal.state import PipelineState, StageState
from ensemble.workflow import identity
from ensemble.workflow.objects import in_order, listed
from ensemble.workflow.pipeline import Pipeline, Stage, adopt
from ensemble.workflow.task import Task

_REMEDY = (
    "A resumed script has to build the same pipelines, stages and tasks as before, in the same order; "
    "seed any random choices."
)


@dataclass
class Replay:
    steering: ScriptChanges
    history: deque[Record]
    _unmatched: deque[str] = field(default_factory=deque)
    _used: set[str] = field(default_factory=set)
    """Pipelines whose objects are those of the earlier run itself, as in a notebook."""

    def __post_init__(self) -> None:
        self.steering.compiler.fresh = False

    def play(self, workflow: Collection[Pipeline]) -> bool:
        """True at the end of the journal. False where a later `run()` added its pipelines."""
        steering, state = self.steering, self.steering.state
        steering.workflow = workflow
        while self.history:
            match record := self.history[0]:
                case records.PipelineAdded() if not record.pipeline.services:
                    if steering.is_at_rest and state.started:
                        self._match_pipelines()
                        if not self._spare():
                            return False
                    self._unmatched.append(record.pipeline.uid)
                case records.StageOpened() if not (
                    pipeline := state.pipelines[record.pipeline]
                ).spec.services:
                    self._match_pipelines()
                    self._match_stage(pipeline, pipeline.opened)
                case records.CallbackReturned():
                    if problem := steering.call_back(record.pipeline):
                        raise Refused(f"while the session was being replayed, {problem}")
            state.apply(self.history.popleft())
            if not isinstance(record, records.SessionEnded):
                steering.note(record)
        self._match_pipelines()
        steering.due.clear()
        return True

    def skip(self) -> None:
        """For a script that brings no workflow."""
        self.steering.compiler.fresh = True
        while self.history:
            self.steering.state.apply(record := self.history.popleft())
            self.steering.note(record)

    def changes(self) -> tuple[list[Record], list[Record]]:
        """How the script now differs: repairs of tasks in stages that have begun, and all that follows those."""
        steering, state = self.steering, self.steering.state
        identity.skip_past(uid for uid in (*state.pipelines, *steering.reflection.stages, *state.tasks))
        for uid, own in steering.reflection.pipelines.items():
            pipeline = state.pipelines[uid]
            begun = pipeline.stages[: pipeline.begun]
            identity.skip_past(stage.spec.uid for stage in pipeline.stages)
            steering.sent[uid] = replace(pipeline.spec, stages=tuple(stage.spec for stage in begun))
            steering.directory.learn(steering.sent[uid])
            steering.hold_on(steering.sent[uid])
            if pipeline.suspended:
                steering.suspended.add(uid)
                if uid in self._used and own.state != states.SUSPENDED:
                    own.suspend()
        matched = [state.pipelines[uid] for uid in steering.reflection.pipelines]
        repairs = [record for pipeline in matched for record in self._repairs(pipeline)]
        draft = Draft()
        steering.collect(draft, None, print, every=True)
        steering.compiler.fresh = True
        if draft.failed:
            raise Refused(next(iter(draft.failed.values())))
        now, later = time.time(), list[Record]()
        for pipeline in matched:
            uid, old = pipeline.spec.uid, {s.spec.uid: s.spec for s in pipeline.stages[pipeline.begun :]}
            new = tuple(
                s.uid if old.get(s.uid) == s else s for s in steering.sent[uid].stages[pipeline.begun :]
            )
            later += [records.StagesRevised(now, uid, new)] if new != tuple(old) else []
        later += (records.PipelineAdded(now, spec) for spec in draft.added)
        later += (records.PipelineSuspended(now, *item) for item in draft.suspended.items())
        return repairs, later

    def _repairs(self, pipeline: PipelineState) -> list[Record]:
        steering, sent = self.steering, self.steering.sent[pipeline.spec.uid]
        begun = pipeline.stages[: pipeline.begun]
        positions = range(len(begun))
        stages = list(sent.stages)
        for i in positions:
            tasks = in_order(steering.reflection.stages[stages[i].uid].tasks)
            specs = tuple(
                steering.compiler.task(task, f"{begun[i].path}/{task.name or task.uid}") for task in tasks
            )
            stages[i] = steering.converted(replace(stages[i], tasks=specs))
        linked = steering.directory.relink(replace(sent, stages=tuple(stages)), positions)
        return resume.repairs(
            (steering.state.tasks[t.uid], t) for i in positions for t in linked.stages[i].tasks
        )

    def _spare(self) -> list[Pipeline]:
        known = self.steering.reflection.pipelines
        return [each for each in listed(self.steering.workflow) if known.get(each.uid) is not each]

    def _match_pipelines(self) -> None:
        spare = deque(self._spare() if self._unmatched else ())
        while self._unmatched:
            spec = self.steering.state.pipelines[self._unmatched.popleft()].spec
            if not spare:
                raise Refused(
                    f"the session has the pipeline {spec.name or spec.uid}, and the script lacks it. {_REMEDY}"
                )
            pipeline = spare.popleft()
            self._take_uid(pipeline, spec.uid, spec.name, "")
            self._used |= {spec.uid} if pipeline.state in states.FINAL else set()
            self.steering.watch(pipeline, spec)
            self.steering.compiler.seen[spec.uid] = pipeline.luid
            for stage in pipeline.stages:
                adopt(pipeline, stage)

    def _match_stage(self, pipeline: PipelineState, position: int) -> None:
        state, reflection = pipeline.stages[position], self.steering.reflection
        if state.spec.uid in reflection.stages:
            return
        own = reflection.pipelines[pipeline.spec.uid]
        stage = own.stages[position] if position < len(own.stages) else None
        if stage is None or reflection.stages.get(stage.uid) is stage:
            # The script may drop stages that have run from its list.
            stage = next((each for each in own.stages if reflection.stages.get(each.uid) is not each), None)
        if stage is None:
            raise Refused(f"the session has the stage {state.path}, and the script lacks it. {_REMEDY}")
        self._take_uid(stage, state.spec.uid, state.spec.name, f"{pipeline.name}/")
        stage._tasks = set(self._matched_tasks(in_order(stage.tasks), state))
        adopt(own, stage)
        reflection.add(stage)

    def _matched_tasks(self, tasks: list[Task], stage: StageState) -> Iterable[Task]:
        if len(tasks) != len(stage.tasks):
            raise Refused(
                f"{stage.path} has {len(stage.tasks)} tasks in the session, and {len(tasks)} in the script. {_REMEDY}"
            )
        for task, state in zip(tasks, stage.tasks, strict=True):
            self._take_uid(task, state.spec.uid, state.spec.name, f"{stage.path}/")
        return tasks

    def _take_uid(self, part: Pipeline | Stage | Task, uid: str, name: str, parent: str) -> None:
        if (part.name or "") not in (name, part.uid):
            raise Refused(
                f"the script has '{parent}{part.name or part.uid}' where the session has '{name or uid}'. {_REMEDY}"
            )
        if part.uid != uid:
            self.steering.directory.aliases[part.uid] = uid
            vars(part)["uid" if isinstance(part, Task) else "_uid"] = uid
