"""Calls the callbacks of an adaptive script, and sends the pilot what they have changed."""

import contextlib
import traceback
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ensemble import paths, states
from ensemble.client import files
from ensemble.client.forks import children_end_here
from ensemble.client.inputs.recording import Recorder
from ensemble.client.job import pitfalls
from ensemble.client.job.admission import Admission
from ensemble.client.manager.object_states import ObjectStates
from ensemble.client.manager.script_uids import ScriptUids
from ensemble.client.manager.session_history import SessionHistory
from ensemble.client.session_client import SessionClient
from ensemble.exceptions import EnTKValueError, InputError
from ensemble.journal import records
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import StageState
from ensemble.model.cause import Cause
from ensemble.model.states import PENDING
from ensemble.model.task import PipelineSpec, StageSpec, TaskSpec
from ensemble.session.messages import Update
from ensemble.workflow import changes
from ensemble.workflow.compile import Workflow
from ensemble.workflow.dependencies import Change, Dependencies
from ensemble.workflow.objects import Compiler, listed
from ensemble.workflow.pipeline import Pipeline, Stage
from ensemble.workflow.references import Directory
from ensemble.workflow.resolver import DependencyRefused
from ensemble.workflow.task import Task

# A list that is changed in place leaves no trace. Up to this many tasks, all are read after each callback.
_FEW_TASKS = 500
_Refuse = Callable[[Pipeline, bool, InputError], None]
"""Deals with a pipeline that is refused. It is told whether that is a new one."""


@dataclass
class Draft:
    """Collects the script's changes for the next `Update`."""

    added: list[PipelineSpec] = field(default_factory=list)
    revised: dict[str, tuple[StageSpec | str, ...]] = field(default_factory=dict)
    suspended: dict[str, bool] = field(default_factory=dict)
    failed: dict[str, Cause] = field(default_factory=dict)


class _Compiled(NamedTuple):
    """Holds a pipeline that is new or has been read again, until what its tasks come after has been resolved."""

    pipeline: Pipeline
    change: Change
    stages: Sequence[Stage] | None = None
    """The stages that have been read again. None if the whole pipeline is new."""


class ScriptChanges:
    """Keeps a script's pipelines and its session in step. It is the `Listener` of an `AppManager`'s run.

    `sent` has each pipeline as the pilot was last told of it; a change is a difference between that and the
    script's objects. `due` has the pipelines that wait for their callback.
    """

    def __init__(self, on_failure: str, retries: int, convert: Callable[[TaskSpec], TaskSpec] | None) -> None:
        self.state = SessionState()
        self.objects = ObjectStates(on_failure)
        self.compiler = Compiler(retries)
        self.directory = Directory(lambda uid: uid in self.state.tasks and bool(self.state.tasks[uid].ended))
        self.history = SessionHistory(self.state, self.objects.stages)
        self.dependencies = Dependencies(self.history)
        self.dependencies.aliases = self.directory.aliases
        self.recorder: Recorder | None = None
        self.workflow: Collection[Pipeline] = ()
        """The script's own collection, to which a callback may add."""
        self.sent: dict[str, PipelineSpec] = {}
        self.suspended: set[str] = set()
        self.due: deque[str] = deque()
        self.batch = 1
        """The number of the `run()` that the script is in."""
        self.uids: ScriptUids | None = None
        """Only in a session whose uids are not those that the script's objects are made with."""
        self.post: Callable[[Update], None] | None = None
        self._on_failure, self._convert = on_failure, convert
        self._touched: set[str] = set()
        self._open: set[str] = set()
        self._ignored: set[int] = set()
        self._warned: set[object] = set()
        self._size = 0
        self._muted = False
        self._client: SessionClient | None = None
        self._admission: Admission | None = None

    def connect(self, client: SessionClient, admission: Admission | None) -> None:
        self._client, self.post = client, client.send
        self._admission = admission
        self.compiler.origin = client.session.config().origin
        self.objects.shared = str(client.session.shared)

    def trial(self, origin: str) -> "ScriptChanges":
        """Returns another of these for the next batch alone, with a state of its own. It knows the earlier tasks."""
        trial = ScriptChanges(self._on_failure, self.compiler.retries, self._convert)
        trial.compiler.complete, trial.compiler.origin = self.compiler.complete, origin
        trial.recorder, trial.batch, trial.uids = self.recorder, self.batch, self.uids
        trial.compiler.seen.update(self.compiler.seen)
        # The script may have kept them in its list.
        trial._ignored.update(map(id, self.objects.pipelines.values()))
        if self.sent:
            trial.state.groups.update(self.state.groups)
            trial.dependencies.groups.members.update(self.state.groups)
        for spec in self.sent.values():
            stages = self.state.pipelines[spec.uid].stages
            trial.state.tasks.update((task.spec.uid, task) for stage in stages for task in stage.tasks)
            trial.directory.learn(spec)
            trial.dependencies.learn(spec)
        return trial

    def take_over(
        self,
        workflow: Collection[Pipeline],
        specs: Sequence[PipelineSpec],
        pipelines: Mapping[str, Pipeline],
        stages: Mapping[str, Stage],
    ) -> None:
        """Goes on with a batch that the session has already. The objects are given by their uids."""
        self.workflow, self._size = workflow, len(workflow)
        self.dependencies.groups.members.update(self.state.groups)
        self.admit(pipelines.values())
        for spec in specs:
            self.reserve_uids(spec)
            self.directory.learn(spec)
            self.dependencies.learn(spec)
            if spec.is_written:
                self.compiler.seen[spec.uid] = pipelines[spec.uid].luid
                self.watch(pipelines[spec.uid], spec)
                for stage in spec.stages:
                    self.objects.add(stages[stage.uid])
        self.catch_up(pipelines)

    def catch_up(self, uids: Iterable[str]) -> None:
        """Shows these pipelines as the session has them, and finds what is open and due, without the records."""
        self._find_open()
        self.due = deque(uid for uid, pipeline in self.state.pipelines.items() if pipeline.held)
        for uid in uids:
            self.objects.show_pipeline(self.state.pipelines[uid], self.state)

    def admit(self, parts: Iterable[object]) -> None:
        """Sees to it that these objects, and all in them, have uids that no other has in the session."""
        if self.uids is None:
            return
        for part in parts:
            if isinstance(part, Pipeline | Stage | Task):  # Compiling refuses the rest.
                self.uids.admit(part)
            if isinstance(part, Pipeline | Stage):
                self.admit(part.stages if isinstance(part, Pipeline) else part.tasks)

    def disconnect(self) -> None:
        for uid in self.objects.pipelines:
            changes.watchers.pop(uid, None)

    def mute(self) -> None:
        """Stops calling callbacks and sending changes, since the run is being ended."""
        self._muted = True

    def additions(self) -> list[records.Record]:
        """Returns the pipelines that are on their way to the pilot."""
        updates = self.unanswered
        return [
            *(records.GroupsDefined(0, update.groups) for update in updates if update.groups),
            *(records.PipelineAdded(0, spec) for update in updates for spec in update.added),
        ]

    @property
    def unanswered(self) -> list[Update]:
        requests = self._client.unanswered if self._client else ()
        return [request.message for request in requests if isinstance(request.message, Update)]

    def begin(self, workflow: Collection[Pipeline], services: Sequence[Task]) -> Workflow:
        """Compiles and returns the first batch, which goes into the journal before the job is submitted."""
        self.workflow = workflow
        pipelines = [each for each in listed(workflow) if id(each) not in self._ignored]
        specs = self.dependencies.resolve(list(map(Change.whole, self._compile(pipelines, services))))
        draft = Draft()
        for pipeline, spec in zip(pipelines, (spec for spec in specs if not spec.services), strict=True):
            self._register(pipeline, spec, draft)
        self._size = len(workflow)
        groups, graph = self._new_groups(draft), self.dependencies.entry_graph()
        return Workflow(specs, suspended=list(draft.suspended), groups=groups, entry_graph=graph)

    def extend(self, workflow: Collection[Pipeline], origin: Path) -> list[str]:
        """Sends a further batch to the pilot, and returns the warnings about it."""
        self.workflow = workflow
        draft = Draft()
        new = [
            pipeline
            for pipeline in listed(workflow)
            if self.objects.pipelines.get(pipeline.uid) is not pipeline
        ]
        with self._all_or_nothing():
            specs = self._compile(new)
            warnings = files.check(Workflow(specs), origin) + pitfalls.warnings(specs, origin)
        self._size = len(workflow)
        batch = [_Compiled(pipeline, Change.whole(spec)) for pipeline, spec in zip(new, specs, strict=True)]
        self.collect(draft, None, print, batch=batch)
        self._send(draft, None)
        return warnings + self.new_warnings()

    def new_warnings(self) -> list[str]:
        """Returns the warnings about what has been compiled since the last call."""
        warnings, self.compiler.warnings = self.compiler.warnings, []
        return warnings + self.dependencies.new_warnings()

    def watch(self, pipeline: Pipeline, spec: PipelineSpec) -> None:
        self.objects.pipelines[spec.uid], self.sent[spec.uid] = pipeline, spec
        changes.watchers[spec.uid] = self._touched

    @property
    def is_idle(self) -> bool:
        """Returns whether all pipelines have ended, and no update is on its way."""
        return not (self._open or self.unanswered)

    def note(self, record: records.Record) -> None:
        self.objects.show(record, self.state)
        self.track(record)

    def track(self, record: records.Record) -> None:
        """Follows which pipelines are open, and whose callbacks are due."""
        match record:
            case records.CallbackDue():
                self.due.append(record.pipeline)
            case records.PipelineAdded() if record.pipeline.is_written:
                self._open.add(record.pipeline.uid)
            case records.PipelineEnded():
                self._open.discard(record.pipeline)
            case records.StagesRevised() if not self.state.pipelines[record.pipeline].ended:
                self._open.add(record.pipeline)
            case records.WorkflowRevised():
                self.catch_up(())
            case records.SessionResumed() | records.JobEnded():
                self._find_open()
                if isinstance(record, records.SessionResumed) and not record.automatic:
                    self.due = deque(uid for uid, pipeline in self.state.pipelines.items() if pipeline.held)

    def _find_open(self) -> None:
        self._open = {uid for uid, p in self.state.pipelines.items() if p.spec.is_written and not p.ended}

    def act(
        self, say: Callable[[str], None], interruptible: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> bool:
        """Runs one callback, if one is due, and sends what has changed. `interruptible` lets Ctrl-C into it."""
        caller = self.due.popleft() if self.due else None
        if self._muted or not (caller or self._touched or len(self.workflow) != self._size):
            return False
        draft = Draft()
        if caller:
            with interruptible():
                if problem := self.call_back(caller):
                    draft.failed[caller] = problem
            few = self.state.counts[PENDING] <= _FEW_TASKS and len(self._open) <= _FEW_TASKS
            self._touched.add(caller)
            if few:
                self._touched |= self._open
        self.collect(draft, caller, say)
        revised = (
            replace(self.sent[uid], stages=tuple(each for each in stages if not isinstance(each, str)))
            for uid, stages in draft.revised.items()
        )
        for warning in pitfalls.of_commands(
            [*draft.added, *revised], self._warned, paths.current_directory()
        ):
            say(f"warning: {warning}")
        for warning in self.new_warnings():
            say(f"warning: {warning}")
        return self._send(draft, caller)

    def call_back(self, uid: str, ended: StageState | None = None) -> Cause | None:
        """Calls the callback of a pipeline's stage, by default the one that has just ended. Returns what went wrong."""
        pipeline, state = self.objects.pipelines[uid], self.state.pipelines[uid]
        ended = ended or state.stages[state.opened - 1]
        stage = self.objects.stages[ended.spec.uid]
        callback = None if stage._ens_called_back else stage.post_exec
        try:
            with pipeline.lock, children_end_here():
                resumed = callback() if callback else None
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            frames = error.__traceback__ and error.__traceback__.tb_next
            summary = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(": ")
            trace = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
            return Cause("exit", f"the callback of {ended.path} raised {summary}", details=trace)
        stage._ens_called_back = True
        if isinstance(resumed, list | tuple | set):
            self._touched.update(each for each in resumed if isinstance(each, str) and each in self.sent)
        return None

    def collect(
        self,
        draft: Draft,
        caller: str | None,
        say: Callable[[str], None],
        every: bool = False,
        batch: Sequence[_Compiled] = (),
    ) -> None:
        """Reads the pipelines that have been touched, or `every` one, and those that are new.

        `batch` has the pipelines of a further `run()`. If one of those is refused, this raises, and nothing changes.
        """
        touched = [self._touched.pop() for _ in range(len(self._touched))]
        uids = sorted(self.objects.pipelines if every else touched, key=lambda uid: (uid != caller, uid))
        failed = {
            uid
            for uid in uids
            if uid in self.state.pipelines and self.state.pipelines[uid].cause and not every
        }
        uids = [
            uid
            for uid in uids
            if uid in self.objects.pipelines and uid not in draft.failed and uid not in failed
        ]

        def refuse(pipeline: Pipeline, is_new: bool, error: InputError) -> None:
            if is_new:
                self._ignored.add(id(pipeline))
                problem = f"a pipeline that the script has added is refused: {error}"
                if caller or not self.compiler.fresh:
                    draft.failed.setdefault(caller or "", _refusal(problem))
                else:
                    say(f"warning: {problem}")
                return
            self.reserve_uids(self.sent[pipeline.uid])
            # Without a callback, another thread may be in the middle of its changes.
            if caller or every:
                problem = f"the script's changes to {pipeline.luid} are refused: {error}"
                draft.failed[pipeline.uid] = _refusal(problem)
            else:
                self._touched.add(pipeline.uid)

        compiled = [*batch, *self._find_new(refuse)]
        # All release their uids first, since a task may have moved from one to another.
        released = {uid: self._release_uids(uid) for uid in uids}
        for uid, (ahead, kept) in released.items():
            try:
                compiled.append(self._revise(self.objects.pipelines[uid], ahead, kept))
            except InputError as error:
                refuse(self.objects.pipelines[uid], False, error)
        for each, spec in self._resolved(compiled, {each.pipeline.uid for each in batch}, refuse):
            if each.stages is None:
                self._register(each.pipeline, spec, draft)
            else:
                self._take_revision(spec, each.stages, draft)
        for uid in uids:
            self._read_suspension(self.objects.pipelines[uid], draft)

    def _find_new(self, refuse: _Refuse) -> Iterator[_Compiled]:
        if len(self.workflow) == self._size:
            return
        members, known = list(self.workflow), self.objects.pipelines
        self._size = len(members)
        for member in {id(member): member for member in members}.values():
            if known.get(getattr(member, "uid", "")) is member or id(member) in self._ignored:
                continue
            try:
                with self._all_or_nothing():
                    (spec,) = self._compile(listed([member]))
            except InputError as error:
                refuse(member, True, error)
            else:
                yield _Compiled(member, Change.whole(spec))

    def _resolved(
        self, compiled: Sequence[_Compiled], essential: Collection[str], refuse: _Refuse
    ) -> Iterable[tuple[_Compiled, PipelineSpec]]:
        """Resolves what the tasks come after, for all changes at once, since they may name each other's tasks.

        It leaves out the pipelines that are refused. If one of those is `essential`, it refuses all, and raises.
        """
        left = {each.pipeline.uid: each for each in compiled}
        while left:
            try:
                specs = self.dependencies.resolve([each.change for each in left.values()])
                return zip(left.values(), specs, strict=True)
            except DependencyRefused as error:
                culprit = error.pipeline if error.pipeline in left else next(iter(left))
                refused = [left.pop(uid) for uid in (list(left) if culprit in essential else [culprit])]
                for each in refused:
                    self._free_uids(each)
                for each in refused:
                    if each.pipeline.uid not in essential:
                        refuse(each.pipeline, each.stages is None, error)
                if culprit in essential:
                    raise
        return ()

    def _free_uids(self, compiled: _Compiled) -> None:
        """Frees the uids that compiling a pipeline or some of its stages has reserved."""
        spec, positions = compiled.change
        if compiled.stages is None:
            self.compiler.seen.pop(spec.uid, None)
        for stage in (spec.stages[position] for position in positions):
            for uid in (stage.uid, *(task.uid for task in stage.tasks)):
                self.compiler.seen.pop(uid, None)

    def _release_uids(self, uid: str) -> tuple[list[Stage], dict[str, StageSpec]]:
        """Frees the uids of a pipeline's stages and tasks that are about to be compiled again.

        Returns the stages that have not begun, and those of them that need not be read again yet.
        """
        begun, sent = self._begun(uid), self.sent[uid].stages
        unseen = {stage.uid for stage in sent[:begun]}
        ahead = []
        for stage in list(self.objects.pipelines[uid].stages):
            if self.uids and isinstance(stage, Stage):
                self.uids.admit(stage)
            if (key := getattr(stage, "uid", None)) in unseen:
                unseen.remove(key)
            else:
                ahead.append(stage)
        # What follows the next callback is read after that one.
        near = next((i for i, stage in enumerate(ahead) if getattr(stage, "post_exec", None)), len(ahead))
        far = {getattr(stage, "uid", None) for stage in ahead[near + 1 :]}
        far -= {getattr(stage, "uid", None) for stage in ahead[: near + 1]}
        for spec in sent[begun:]:
            if spec.uid not in far:
                for key in (spec.uid, *(task.uid for task in spec.tasks)):
                    self.compiler.seen.pop(key, None)
        return ahead, {spec.uid: spec for spec in sent[begun:] if spec.uid in far}

    def reserve_uids(self, pipeline: PipelineSpec) -> None:
        """Tells the compiler that the uids of this pipeline's stages and tasks are in use."""
        for stage in pipeline.stages:
            path = f"{pipeline.name or pipeline.uid}/{stage.name or stage.uid}"
            self.compiler.seen.setdefault(stage.uid, path)
            for task in stage.tasks:
                self.compiler.seen.setdefault(task.uid, f"{path}/{task.name or task.uid}")

    def _revise(self, pipeline: Pipeline, ahead: list[Stage], kept: dict[str, StageSpec]) -> _Compiled:
        """Compiles the stages `ahead`, but for those `kept`."""
        before, begun = self.sent[pipeline.uid], self._begun(pipeline.uid)
        current = self.objects.stages[before.stages[begun - 1].uid].tasks if begun else ()
        self.admit(current)
        uid_of = self.uids.compiled_as if self.uids else attrgetter("uid")
        if late := [task for task in current if uid_of(task) not in self.state.tasks]:
            raise EnTKValueError(f"{late[0].luid}: its stage has begun. Add it to a new stage.")
        stages, positions = list(before.stages[:begun]), []
        with self._all_or_nothing():
            for stage in ahead:
                if (spec := kept.pop(getattr(stage, "uid", ""), None)) is None:
                    positions.append(len(stages))
                    self.admit([stage])
                    spec = self.converted(self.compiler.stage(stage, pipeline))
                stages.append(spec)
            if self.recorder:
                for position, recorded in zip(
                    positions, self.recorder.stages([stages[i] for i in positions]), strict=True
                ):
                    stages[position] = recorded
            after = self.directory.relink(replace(before, stages=tuple(stages)), positions)
            if self._admission:
                self._admission.check_stages(after, [after.stages[i] for i in positions])
        return _Compiled(pipeline, Change(after, positions), [ahead[i - begun] for i in positions])

    def _take_revision(self, after: PipelineSpec, stages: Sequence[Stage], draft: Draft) -> None:
        """Adds to the draft how a pipeline differs from what was `sent`. `stages` have been read again."""
        before, begun = self.sent[after.uid], self._begun(after.uid)
        for stage in stages:
            self.objects.add(stage)
        old = {stage.uid: stage for stage in before.stages[begun:]}
        revision = tuple(
            s.uid if s is old.get(s.uid) or s == old.get(s.uid) else s for s in after.stages[begun:]
        )
        if revision != tuple(old):
            draft.revised[after.uid], self.sent[after.uid] = revision, after

    def _begun(self, uid: str) -> int:
        """Returns how many of the pipeline's stages have begun, by the pilot's count.

        Those can be stages that a revision on its way has dropped; they are put back into `sent`.
        """
        if (state := self.state.pipelines.get(uid)) is None:
            return 0
        sent, last = self.sent[uid], state.begun - 1
        if last >= 0 and (last >= len(sent.stages) or sent.stages[last].uid != state.stages[last].spec.uid):
            begun = {stage.spec.uid: stage.spec for stage in state.stages[: state.begun]}
            rest = (stage for stage in sent.stages if stage.uid not in begun)
            self.sent[uid] = replace(sent, stages=(*begun.values(), *rest))
        return state.begun

    def _compile(self, pipelines: Sequence[Pipeline], services: Sequence[Task] = ()) -> list[PipelineSpec]:
        self.admit([*services, *pipelines])
        specs = [self.compiler.services(services)] if services else []
        specs += map(self.compiler.pipeline, pipelines)
        specs = [replace(p, batch=self.batch, stages=tuple(map(self.converted, p.stages))) for p in specs]
        specs = self.directory.link(self.recorder.pipelines(specs) if self.recorder else specs)
        if self._admission:
            self._admission.check(specs)
        return specs

    def converted(self, stage: StageSpec) -> StageSpec:
        for convert in filter(None, (self._convert, self.uids.rewrite if self.uids else None)):
            stage = replace(stage, tasks=tuple(map(convert, stage.tasks)))
        return stage

    def _register(self, pipeline: Pipeline, spec: PipelineSpec, draft: Draft) -> None:
        self.watch(pipeline, spec)
        for stage in pipeline.stages:
            self.objects.add(stage)
        draft.added.append(spec)
        self._read_suspension(pipeline, draft)

    def _read_suspension(self, pipeline: Pipeline, draft: Draft) -> None:
        if (suspended := pipeline.state == states.SUSPENDED) != (pipeline.uid in self.suspended):
            self.suspended ^= {pipeline.uid}
            draft.suspended[pipeline.uid] = suspended

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Frees the uids that the block has reserved, if it raises `InputError`."""
        seen = self.compiler.seen
        size = len(seen)
        try:
            yield
        except InputError:
            while len(seen) > size:
                seen.popitem()
            raise

    def _send(self, draft: Draft, answered: str | None) -> bool:
        """Posts the draft as an update, unless there is nothing to say. Returns whether it has."""
        assert self.post is not None, "changes are sent only once there is a session"
        if not (answered or draft.added or draft.revised or draft.suspended or draft.failed):
            return False
        update = Update(tuple(draft.added), draft.revised, draft.suspended, draft.failed, answered)
        self.post(replace(update, groups=self._new_groups(draft)))
        return True

    def _new_groups(self, draft: Draft) -> dict[str, tuple[str, ...]]:
        """Returns the groups that the draft's tasks come after, and that the session does not have."""
        stages = chain(*(each.stages for each in draft.added), *draft.revised.values())
        groups = self.dependencies.groups_of(t for s in stages if not isinstance(s, str) for t in s.tasks)
        return {name: members for name, members in groups.items() if name not in self.state.groups}


def _refusal(text: str) -> Cause:
    """Returns the cause for which a pipeline fails. An error can take many lines, and each skipped task repeats one."""
    first, _, further = text.partition("\n")
    return Cause("exit", first, details=further)
