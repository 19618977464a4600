"""The script's side of an adaptive run: calls its callbacks, and sends the pilot what they have changed."""

import contextlib
import traceback
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from ensemble import states
from ensemble.client import files
from ensemble.client.job import pitfalls
from ensemble.client.job.admission import Admission
from ensemble.client.manager.object_states import ObjectStates
from ensemble.exceptions import EnTKValueError, InputError
from ensemble.journal import records
from ensemble.journal.state import PENDING, SessionState
from ensemble.model.task import PipelineSpec, StageSpec, TaskSpec
from ensemble.session.directory import Session
from ensemble.session.messages import Update
from ensemble.workflow import changes
from ensemble.workflow.compile import Workflow
from ensemble.workflow.objects import Compiler, listed
from ensemble.workflow.pipeline import Pipeline, Stage
from ensemble.workflow.references import Directory
from ensemble.workflow.task import Task

# A list that is changed in place leaves no trace. Up to this many tasks, all are read after each callback.
_FEW_TASKS = 500


@dataclass
class Draft:
    added: list[PipelineSpec] = field(default_factory=list)
    revised: dict[str, tuple[StageSpec | str, ...]] = field(default_factory=dict)
    suspended: dict[str, bool] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)


class ScriptChanges:
    def __init__(self, on_failure: str, retries: int, convert: Callable[[TaskSpec], TaskSpec] | None) -> None:
        self.state = SessionState()
        self.reflection = ObjectStates(on_failure)
        self.compiler = Compiler(retries)
        self.directory = Directory(lambda uid: uid in self.state.tasks and bool(self.state.tasks[uid].ended))
        self.workflow: Collection[Pipeline] = ()
        """The script's own collection, to which a callback may add."""
        self.sent: dict[str, PipelineSpec] = {}
        self.suspended: set[str] = set()
        self.unconfirmed: deque[Update] = deque()
        self.due: deque[str] = deque()
        self._convert = convert
        self._touched: set[str] = set()
        self._open: set[str] = set()
        self._ignored: set[int] = set()
        self._warned: set[object] = set()
        self._size = 0
        self._muted = False
        self._session: Session | None = None
        self._admission: Admission | None = None

    def connect(self, session: Session, admission: Admission | None) -> None:
        self._session, self._admission, self.reflection.shared = session, admission, str(session.shared)

    def disconnect(self) -> None:
        for uid in self.reflection.pipelines:
            changes.watchers.pop(uid, None)

    def mute(self) -> None:
        """The run is being ended: no callback is called any more, and no change is sent."""
        self._muted = True

    def send_again(self) -> None:
        for update in self.unconfirmed:
            assert self._session is not None, "it has been sent once"
            self._session.post(update)

    def additions(self) -> list[records.Record]:
        """The pipelines that are on their way to the pilot."""
        return [records.PipelineAdded(0, spec) for update in self.unconfirmed for spec in update.added]

    def begin(self, workflow: Collection[Pipeline], services: Sequence[Task]) -> Workflow:
        """The first batch, which goes into the journal before the job is submitted."""
        self.workflow = workflow
        specs = self._compile(listed(workflow), services)
        self._enlist(listed(workflow), specs, draft := Draft())
        return Workflow(specs, suspended=list(draft.suspended))

    def extend(self, workflow: Collection[Pipeline], origin: Path) -> list[str]:
        """A further batch. Returns the warnings."""
        self.workflow, draft = workflow, Draft()
        new = [
            pipeline
            for pipeline in listed(workflow)
            if self.reflection.pipelines.get(pipeline.uid) is not pipeline
        ]
        with self._all_or_nothing():
            specs = self._compile(new)
            warnings = files.check(Workflow(specs), origin) + pitfalls.warnings(specs, origin)
        self._enlist(new, specs, draft)
        self.collect(draft, None, print)
        self._send(draft, None)
        return warnings

    def watch(self, pipeline: Pipeline, spec: PipelineSpec) -> None:
        self.reflection.pipelines[spec.uid], self.sent[spec.uid] = pipeline, spec
        changes.watchers[spec.uid] = self._touched

    @property
    def is_at_rest(self) -> bool:
        return not (self._open or self.unconfirmed)

    def note(self, record: records.Record) -> None:
        self.reflection.show(record, self.state)
        match record:
            case records.CallbackDue():
                self.due.append(record.pipeline)
            case records.UpdateApplied():
                while self.unconfirmed and self.unconfirmed[0].number <= record.number:
                    self.unconfirmed.popleft()
            case records.PilotStarted():
                self.send_again()  # An earlier pilot may have taken an update and ended.
            case records.PipelineAdded() if not record.pipeline.services:
                self._open.add(record.pipeline.uid)
            case records.PipelineEnded():
                self._open.discard(record.pipeline)
            case records.StagesRevised() if not self.state.pipelines[record.pipeline].ended:
                self._open.add(record.pipeline)
            case records.SessionResumed():
                self._open = {
                    uid for uid, p in self.state.pipelines.items() if not (p.ended or p.spec.services)
                }
                if not record.automatic:
                    self.due = deque(uid for uid, pipeline in self.state.pipelines.items() if pipeline.held)

    def act(
        self, say: Callable[[str], None], unguarded: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> bool:
        """Runs one callback, if one is due, and sends what has changed. `unguarded` lets Ctrl-C into it."""
        caller = self.due.popleft() if self.due else None
        if self._muted or not (caller or self._touched or len(self.workflow) != self._size):
            return False
        draft = Draft()
        if caller:
            with unguarded():
                if problem := self.call_back(caller):
                    draft.failed[caller] = problem
            few = self.state.counts[PENDING] <= _FEW_TASKS and len(self._open) <= _FEW_TASKS
            self._touched |= {caller, *(self._open if few else ())}
        self.collect(draft, caller, say)
        revised = (
            replace(self.sent[uid], stages=tuple(each for each in stages if not isinstance(each, str)))
            for uid, stages in draft.revised.items()
        )
        for warning in pitfalls.of_commands([*draft.added, *revised], self._warned):
            say(f"warning: {warning}")
        return self._send(draft, caller)

    def call_back(self, uid: str) -> str | None:
        """What went wrong, if anything did."""
        pipeline, state = self.reflection.pipelines[uid], self.state.pipelines[uid]
        ended = state.stages[state.opened - 1]
        stage = self.reflection.stages[ended.spec.uid]
        callback = None if stage._ens_called_back else stage.post_exec
        try:
            with pipeline.lock:
                resumed = callback() if callback else None
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            frames = error.__traceback__ and error.__traceback__.tb_next
            summary = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(": ")
            trace = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
            return f"the callback of {ended.path} raised {summary}\n{trace}"
        stage._ens_called_back = True
        if isinstance(resumed, list | tuple | set):
            self._touched.update(each for each in resumed if isinstance(each, str) and each in self.sent)
        return None

    def collect(
        self, draft: Draft, caller: str | None, say: Callable[[str], None], every: bool = False
    ) -> None:
        """Reads the pipelines that have been touched, or `every` one, and those that are new."""
        touched = [self._touched.pop() for _ in range(len(self._touched))]
        uids = sorted(self.reflection.pipelines if every else touched, key=lambda uid: (uid != caller, uid))
        failed = {
            uid
            for uid in uids
            if uid in self.state.pipelines and self.state.pipelines[uid].cause and not every
        }
        uids = [
            uid
            for uid in uids
            if uid in self.reflection.pipelines and uid not in draft.failed and uid not in failed
        ]
        self._find_new(draft, caller, say)
        # All let go of their uids first, since a task may have moved from one to another.
        for uid, (ahead, kept) in {uid: self._let_go(uid) for uid in uids}.items():
            pipeline = self.reflection.pipelines[uid]
            try:
                self._revise(pipeline, ahead, kept, draft)
            except InputError as error:
                self.hold_on(self.sent[uid])
                # Without a callback, another thread may be in the middle of its changes.
                if caller or every:
                    draft.failed[uid] = f"the script's changes to {pipeline.luid} are refused: {error}"
                else:
                    self._touched.add(uid)
            self._read_suspension(pipeline, draft)

    def _find_new(self, draft: Draft, caller: str | None, say: Callable[[str], None]) -> None:
        if len(self.workflow) == self._size:
            return
        members, known = list(self.workflow), self.reflection.pipelines
        self._size = len(members)
        for member in members:
            if known.get(getattr(member, "uid", "")) is member or id(member) in self._ignored:
                continue
            try:
                with self._all_or_nothing():
                    specs = self._compile(listed([member]))
                self._enlist([member], specs, draft)
            except InputError as error:
                self._ignored.add(id(member))
                problem = f"a pipeline that the script has added is refused: {error}"
                if caller or not self.compiler.fresh:
                    draft.failed.setdefault(caller or "", problem)
                else:
                    say(f"warning: {problem}")

    def _let_go(self, uid: str) -> tuple[list[Stage], dict[str, StageSpec]]:
        """The stages that have not begun, and those of them that need not be read again yet."""
        begun, sent = self._begun(uid), self.sent[uid].stages
        unseen = {stage.uid for stage in sent[:begun]}
        ahead = []
        for stage in list(self.reflection.pipelines[uid].stages):
            if (key := getattr(stage, "uid", None)) in unseen:
                unseen.remove(key)
            else:
                ahead.append(stage)
        # What follows the next callback is read after that one.
        near = next((i for i, stage in enumerate(ahead) if getattr(stage, "post_exec", None)), len(ahead))
        far = {getattr(stage, "uid", None) for stage in ahead[near + 1 :]}
        far -= {getattr(stage, "uid", None) for stage in ahead[: near + 1]}
        for spec in sent[begun:]:
            for key in () if spec.uid in far else (spec.uid, *(task.uid for task in spec.tasks)):
                self.compiler.seen.pop(key, None)
        return ahead, {spec.uid: spec for spec in sent[begun:] if spec.uid in far}

    def hold_on(self, pipeline: PipelineSpec) -> None:
        for stage in pipeline.stages:
            path = f"{pipeline.name or pipeline.uid}/{stage.name or stage.uid}"
            self.compiler.seen.setdefault(stage.uid, path)
            for task in stage.tasks:
                self.compiler.seen.setdefault(task.uid, f"{path}/{task.name or task.uid}")

    def _revise(
        self, pipeline: Pipeline, ahead: list[Stage], kept: dict[str, StageSpec], draft: Draft
    ) -> None:
        before, begun = self.sent[pipeline.uid], self._begun(pipeline.uid)
        current = self.reflection.stages[before.stages[begun - 1].uid].tasks if begun else ()
        if late := [task for task in current if task.uid not in self.state.tasks]:
            raise EnTKValueError(f"{late[0].luid}: its stage has begun. Add it to a new stage.")
        stages, positions = list(before.stages[:begun]), []
        with self._all_or_nothing():
            for stage in ahead:
                if (spec := kept.pop(getattr(stage, "uid", ""), None)) is None:
                    positions.append(len(stages))
                    spec = self.converted(self.compiler.stage(stage, pipeline))
                stages.append(spec)
            after = self.directory.relink(replace(before, stages=tuple(stages)), positions)
            if self._admission:
                self._admission.check_stages(after, [after.stages[i] for i in positions])
        for position in positions:
            self.reflection.add(ahead[position - begun])
        old = {stage.uid: stage for stage in before.stages[begun:]}
        revision = tuple(
            s.uid if s is old.get(s.uid) or s == old.get(s.uid) else s for s in after.stages[begun:]
        )
        if revision != tuple(old):
            draft.revised[pipeline.uid], self.sent[pipeline.uid] = revision, after

    def _begun(self, uid: str) -> int:
        """By the pilot's count, which can be of stages that a revision on its way has dropped."""
        if (state := self.state.pipelines.get(uid)) is None:
            return 0
        sent, last = self.sent[uid], state.begun - 1
        if last >= 0 and (last >= len(sent.stages) or sent.stages[last].uid != state.stages[last].spec.uid):
            begun = {stage.spec.uid: stage.spec for stage in state.stages[: state.begun]}
            rest = (stage for stage in sent.stages if stage.uid not in begun)
            self.sent[uid] = replace(sent, stages=(*begun.values(), *rest))
        return state.begun

    def _compile(self, pipelines: Iterable[Pipeline], services: Sequence[Task] = ()) -> list[PipelineSpec]:
        specs = [
            *([self.compiler.services(services)] if services else []),
            *map(self.compiler.pipeline, pipelines),
        ]
        specs = self.directory.link([replace(p, stages=tuple(map(self.converted, p.stages))) for p in specs])
        if self._admission:
            self._admission.check(specs)
        return specs

    def converted(self, stage: StageSpec) -> StageSpec:
        return replace(stage, tasks=tuple(map(self._convert, stage.tasks))) if self._convert else stage

    def _enlist(self, pipelines: Sequence[Pipeline], specs: Sequence[PipelineSpec], draft: Draft) -> None:
        self._size = len(self.workflow)
        for pipeline, spec in zip(pipelines, (spec for spec in specs if not spec.services), strict=True):
            self.watch(pipeline, spec)
            for stage in pipeline.stages:
                self.reflection.add(stage)
            draft.added.append(spec)
            self._read_suspension(pipeline, draft)

    def _read_suspension(self, pipeline: Pipeline, draft: Draft) -> None:
        if (suspended := pipeline.state == states.SUSPENDED) != (pipeline.uid in self.suspended):
            self.suspended ^= {pipeline.uid}
            draft.suspended[pipeline.uid] = suspended

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        seen = self.compiler.seen
        size = len(seen)
        try:
            yield
        except InputError:
            while len(seen) > size:
                seen.popitem()
            raise

    def _send(self, draft: Draft, answered: str | None) -> bool:
        assert self._session is not None, "changes are sent only once there is a session"
        if not (answered or draft.added or draft.revised or draft.suspended or draft.failed):
            return False
        number = (self.unconfirmed[-1].number if self.unconfirmed else self.state.updates) + 1
        update = Update(number, tuple(draft.added), draft.revised, draft.suspended, draft.failed, answered)
        self.unconfirmed.append(update)
        self._session.post(update)
        return True
