"""Runs one session of a script, from its first `run()` to `terminate()`."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from ensemble import paths
from ensemble.client import resume
from ensemble.client.follow import Follower, Signals
from ensemble.client.heartbeat import ClientHeartbeat
from ensemble.client.job import rehearse
from ensemble.client.job.target import JobPlan, RunRequest
from ensemble.client.manager.options import Options
from ensemble.client.manager.replay import Replay
from ensemble.client.manager.script_changes import ScriptChanges
from ensemble.client.python.calls import Calls
from ensemble.client.python.environments import Environments
from ensemble.client.submit import submit
from ensemble.exceptions import EnTKError, Interrupted, Refused
from ensemble.journal.file import JournalReader
from ensemble.journal.queries import has_work
from ensemble.journal.records import Record, SessionEnded, SessionResumed
from ensemble.journal.state import SessionState
from ensemble.mirrors.feeds import Mirrors
from ensemble.model.shape import RankShape, Shape
from ensemble.model.task import TaskSpec
from ensemble.session import store
from ensemble.session.directory import Epoch, Session
from ensemble.session.messages import Close
from ensemble.terminal import say
from ensemble.views import phrases, summary
from ensemble.workflow.pipeline import Pipeline
from ensemble.workflow.task import Task
from launch_methods.recipe import Program, Recipe


def _mock(task: TaskSpec) -> TaskSpec:
    return TaskSpec(task.uid, Shape((RankShape(),)), Recipe((Program(":"),)), task.name)


class ScriptRun:
    """Drives the session behind an `AppManager`: starts or resumes it, adds batches to it, and ends it."""

    def __init__(self, options: Options) -> None:
        self.session: Session | None = None
        self.changes = ScriptChanges(
            options.on_failure, options.retries, _mock if options.rts == "mock" else None
        )
        self._calls = Calls(
            Environments(options.python_envs, paths.current_directory(), lambda _: "AppManager: ")
        )
        if options.rts != "mock":
            self.changes.compiler.complete = self._calls.complete
            self.changes.objects.load = self._calls.result
        self._options = options
        self._signals = Signals()
        self._busy = threading.RLock()
        self._running = False
        self._follower: Follower | None = None
        self._heartbeat = ClientHeartbeat()
        self._mirrors = Mirrors()
        self._job_plan: JobPlan | None = None
        self._replay: Replay | None = None
        self._history: list[Record] = []
        self._reader: JournalReader
        self._last: Epoch
        """These two are set only for a session that is being resumed."""

    @property
    def is_running(self) -> bool:
        return self._running

    def begin(self, request: RunRequest, warnings: Sequence[str]) -> None:
        """Submits a new session with the first batch, and follows it."""
        job_plan = rehearse.resolve_as_asked(request)
        job_plan.warnings += warnings
        with self._while_running(job_plan):
            self.session = submit(request.workflow, job_plan, self._prepare, self._signals.stop)
            self._mirrors.start(self.session)
            self._connect(self.session, job_plan, None)
            self._follow()

    def extend(self, workflow: Collection[Pipeline], request: RunRequest) -> None:
        """Adds the pipelines of a further `run()` to the session, and follows it."""
        if self._replay:
            self._play(self._replay, workflow, request)
            return
        assert self._follower is not None and self.session is not None, (
            "an earlier run() has made the session"
        )
        self._follower.catch_up()
        for warning in self.changes.extend(workflow, request.origin):
            say(f"warning: {warning}")
        if self._job_plan is None:  # The session was resumed, and had needed no job so far.
            trial = SessionState(
                [*self._history, SessionResumed(0, automatic=True), *self.changes.additions()]
            )
            self._job_plan = resume.resolve(self.session, request, trial)
            self.changes.connect(self.session, self._job_plan.admission)
        with self._while_running(self._job_plan):
            self._follow(may_reopen=True)

    def resume_session(self, name: str, workflow: Collection[Pipeline] | None, request: RunRequest) -> None:
        """Waits for the end of a stored session's job, replays the session to the script, and runs what is left."""
        session = store.find(name)
        self._mirrors.start(session)
        with self._while_running(None):
            if resume.is_live(session):
                say(f"{session.name} is still running; the script takes over when that job has ended.")
                follower = Follower(session, self._signals)
                follower.skip_history()
                follower.follow()
                self._raise_if_interrupted()
            self._last = resume.await_the_end(session, self._signals.stop)
        self._reader = JournalReader(session.journal)
        self._history = self._reader.read()
        self._calls.open(session)
        self._calls.environments.build()
        replay = Replay(self.changes, deque(self._history))
        self.session = session
        self.changes.connect(session, None)
        if workflow is None:
            replay.skip()
            self._reopen(session, request, [SessionResumed(time.time(), self._options.retry_failed)])
        else:
            self._replay = replay
            self._play(replay, workflow, request)

    def end(self) -> bool:
        """Gives the allocation back. Returns False if `run()` is still to return, and will see to the rest."""
        if self._running:
            self._signals.stop.set()
        # The lock is reentrant: only another thread waits here.
        with self._busy:
            if self._running:
                return False
            try:
                if (follower := self._follower) and self.session:
                    follower.catch_up()
                    if not follower.state.is_over:
                        self._close(follower)
            finally:
                self.changes.disconnect()
                self._heartbeat.stop()
                self._follower = None
                self._mirrors.close()
        return True

    def _prepare(self, session: Session) -> None:
        self._calls.open(session)
        self._heartbeat.start(session)

    def _close(self, follower: Follower) -> None:
        if not self.changes.is_idle:
            self._signals.stop.set()
        self.changes.mute()
        with contextlib.suppress(OSError):
            follower.session.post(Close())
        with self._signals.caught(term=False):
            follower.follow()

    def _play(self, replay: Replay, workflow: Collection[Pipeline], request: RunRequest) -> None:
        assert self.session is not None
        if replay.play(workflow):
            self._replay = None
            repairs, later = replay.differences()
            resumed = SessionResumed(time.time(), self._options.retry_failed)
            self._reopen(self.session, request, [*repairs, resumed, *later])

    def _reopen(self, session: Session, request: RunRequest, records: Sequence[Record]) -> None:
        """Submits a job for what is left of a resumed session after `records`, if anything is, and follows it."""
        changes = self.changes
        trial = SessionState([*self._history, *records])
        if not changes.objects.pipelines:
            resume.check_needs_no_script(session, trial, request.on_failure)
        if not has_work(trial, self._options.on_failure):
            for warning in resume.update_without_job(session, request, records):
                say(f"warning: {warning}")
            changes.note(
                next(record for record in reversed(self._history) if isinstance(record, SessionEnded))
            )
            self._follower = Follower(session, self._signals, changes, self._reader)
            say(f"Nothing is left to run.\n{summary.render(session, changes.state)}")
            return
        job_plan = resume.resolve(session, request, trial)
        with self._while_running(job_plan):
            resume.reopen(session, self._last, self._reader, records, job_plan, self._heartbeat.start)
            self._connect(session, job_plan, self._reader)
            self._follow()

    def _connect(self, session: Session, job_plan: JobPlan, reader: JournalReader | None) -> None:
        self._job_plan = job_plan
        self.changes.connect(session, job_plan.admission)
        self._follower = Follower(session, self._signals, self.changes, reader)

    @contextlib.contextmanager
    def _while_running(self, job_plan: JobPlan | None) -> Iterator[None]:
        """Holds the lock, counts signals and sets `is_running` while the block runs."""
        with self._busy, self._signals.caught(term=job_plan is not None and job_plan.setting != "submitted"):
            self._running = True
            try:
                yield
            except Refused:
                self._raise_if_interrupted()  # A copy that Ctrl-C has stopped is no fault of the input.
                raise
            finally:
                self._running = False

    def _follow(self, may_reopen: bool = False) -> None:
        follower = self._follower
        changes = self.changes
        state = changes.state
        assert follower is not None and self._job_plan is not None

        def until() -> bool:
            return not self._options.autoterminate and changes.is_idle

        applied = state.updates
        if not (may_reopen and state.ended):
            follower.follow(until)
        # The allocation has ended between two runs, or as the new pipelines were on their way to it.
        missed = may_reopen and state.ended and changes.unconfirmed and state.updates == applied
        if missed and not self._signals.stop.is_set():
            resume.renew(follower, self._job_plan, self._heartbeat.start, changes.send_again)
            follower.follow(until)
        say(summary.render(follower.session, state))
        self._raise_if_interrupted()
        if state.cause and not self._signals.stop.is_set():
            raise EnTKError(f"the run ended early: {phrases.headline(state.cause)}")

    def _raise_if_interrupted(self) -> None:
        if self._signals.interrupts:
            raise Interrupted("the user pressed Ctrl-C")

    @property
    def was_stopped(self) -> bool:
        return self._signals.stop.is_set()

    def first_batch(
        self, workflow: Collection[Pipeline], services: Sequence[Task], request: RunRequest
    ) -> RunRequest:
        """Returns the request with the script's pipelines and services compiled into it."""
        batch = self.changes.begin(workflow, services)
        first = replace(request.workflow, pipelines=batch.pipelines, suspended=batch.suspended)
        return replace(request, workflow=replace(first, prepare=self._calls.environments.build))
