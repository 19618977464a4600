"""Runs one session of a script, from its first `run()` to `terminate()`."""

import contextlib
import threading
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from ensemble import paths
from ensemble.client import plan_hook, resume
from ensemble.client.follow import Follower, Signals
from ensemble.client.heartbeat import ClientHeartbeat
from ensemble.client.job import rehearse
from ensemble.client.job.request import RunRequest
from ensemble.client.job.target import JobPlan
from ensemble.client.manager.options import Options
from ensemble.client.manager.replay import Replay
from ensemble.client.manager.revised_replay import RevisedReplay
from ensemble.client.manager.script_changes import ScriptChanges
from ensemble.client.manager.script_uids import ScriptUids
from ensemble.client.python.calls import Calls
from ensemble.client.python.environments import Environments
from ensemble.client.session_client import AnotherClient, SessionClient
from ensemble.client.submit import submit
from ensemble.exceptions import EnTKError, Interrupted, Refused
from ensemble.journal.records import Record, SessionEnded, SessionResumed
from ensemble.journal.state import SessionState
from ensemble.mirrors.feeds import Mirrors
from ensemble.model.shape import RankShape, Shape
from ensemble.model.task import TaskSpec
from ensemble.session import store
from ensemble.session.directory import Session
from ensemble.session.messages import Close
from ensemble.session.ownership import SessionJournal
from ensemble.terminal import say
from ensemble.views import summary
from ensemble.workflow.matching import first_unused
from ensemble.workflow.pipeline import Pipeline
from ensemble.workflow.task import Task
from launch_methods.recipe import Program, Recipe


def _mock(task: TaskSpec) -> TaskSpec:
    return TaskSpec(task.uid, Shape((RankShape(),)), Recipe((Program(":"),)), task.name, after=task.after)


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
        self._client: SessionClient | None = None
        self._end: SessionEnded | None = None
        """The last end of a session that is being resumed."""

    @property
    def is_running(self) -> bool:
        return self._running

    def start(
        self,
        workflow: Collection[Pipeline],
        services: Sequence[Task],
        request: RunRequest,
        warnings: Sequence[str],
    ) -> None:
        """Submits a new session with the first batch, and follows it."""
        request = self._first_batch(workflow, services, request)
        if plan_hook.on_run:
            plan_hook.on_run(request)
            return
        job_plan = rehearse.resolve_as_asked(request)
        job_plan.warnings += warnings
        with self._while_running(job_plan):
            client = submit(request.workflow, job_plan, self._prepare, self._signals.stop, self.changes)
            self.session = client.session
            self._mirrors.start(self.session)
            self._connect(client, job_plan, job_plan.warnings)
            self._follow()

    def extend(self, workflow: Collection[Pipeline], request: RunRequest) -> None:
        """Adds the pipelines of a further `run()` to the session, and follows it."""
        if self._replay:
            self._play(self._replay, workflow, request)
            return
        assert self._follower is not None and self.session is not None, (
            "an earlier run() has made the session"
        )
        self._follower.client.read()
        for warning in self.changes.extend(workflow, request.origin):
            say(f"warning: {warning}")
        if self._follower.state.ended:
            self._further_job(request)
        with self._while_running(self._job_plan):
            self._follow(reopen_for=request)

    def _further_job(self, request: RunRequest) -> JobPlan:
        """Returns the job for a batch that has come after the session's end. It is like the script's last, if any."""
        assert self._follower is not None and self.session is not None, "there has been a run()"
        if self._job_plan is None:  # The script has submitted none so far.
            records = [SessionResumed(0, automatic=True), *self.changes.additions()]
            self._job_plan = resume.resolve(self.session, request, resume.trial_state(self.session, records))
            self.changes.connect(self._follower.client, self._job_plan.admission)
        return self._job_plan

    def resume_session(self, name: str, workflow: Collection[Pipeline] | None, request: RunRequest) -> None:
        """Waits for the end of a stored session's job, replays the session to the script, and runs what is left."""
        session = store.find_own(name)
        self._mirrors.start(session)
        with self._while_running(None):
            client = SessionClient.open(session)
            if client.is_live():
                say(f"{session.name} is still running; the script takes over when that job has ended.")
                Follower(client, self._signals).follow()
                self._raise_if_interrupted()
            client.await_the_end(self._signals.stop)
            client.journal.release()
        stored, history = SessionJournal(session), deque[Record]()
        stored.listeners.append(history.append)
        stored.read_all()
        self._end = next(record for record in reversed(history) if isinstance(record, SessionEnded))
        self._calls.open(session)
        self._calls.environments.build()
        replay = Replay(self.changes, history)
        if stored.state.revisions:
            self._keep_uids(session, stored.state)
            replay = RevisedReplay(self.changes, history)
        self.session = session
        self._client = SessionClient(stored.handed_to(self.changes.state, self.changes.note))
        self.changes.connect(self._client, None)
        if workflow is None:
            replay.skip()
            self._reopen(session, request, resume.Changes(retry_failed=self._options.retry_failed))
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
                    follower.client.read()
                    if follower.state.ended is None:
                        self._close(follower)
            finally:
                self.changes.disconnect()
                self._heartbeat.stop()
                if self._follower:
                    self._follower.client.journal.release()
                self._follower = None
                self._mirrors.close()
        return True

    def _keep_uids(self, session: Session | None, state: SessionState) -> None:
        """Has the script's objects fit into a session whose uids are not those that they are made with."""
        self.changes.uids = ScriptUids(
            str(session.shared) if session else "",
            first_unused(state),
            self._calls.uid_words,
            lambda text: say(f"warning: {text}"),
        )

    def _prepare(self, session: Session) -> None:
        self._calls.open(session)
        self._heartbeat.start(session)

    def _close(self, follower: Follower) -> None:
        if not self.changes.is_idle:
            self._signals.stop.set()
        self.changes.mute()
        with contextlib.suppress(OSError):
            follower.client.send(Close())
        with self._signals.caught(term=False):
            follower.follow()

    def _play(self, replay: Replay, workflow: Collection[Pipeline], request: RunRequest) -> None:
        assert self.session is not None
        if replay.play(workflow):
            self._replay = None
            repairs, later = replay.differences(self.session)
            self._reopen(self.session, request, resume.Changes(repairs, self._options.retry_failed, later))

    def _reopen(self, session: Session, request: RunRequest, changed: resume.Changes) -> None:
        """Submits a job for what is left of a resumed session, if anything is, and follows it."""
        changes, client = self.changes, self._client
        assert client is not None and self._end is not None, "`resume_session` has read the session"
        with contextlib.ExitStack() as stack:
            resumed = resume.go_on(
                client,
                request,
                changed,
                self._heartbeat.start,
                lambda job_plan: stack.enter_context(self._while_running(job_plan)),
                has_script=bool(changes.objects.pipelines),
            )
            if resumed:
                self._connect(client, *resumed)
                self._follow()
                return
        changes.note(self._end)
        self._follower = Follower(client, self._signals, changes)
        say(f"Nothing is left to run.\n{summary.render(session, changes.state)}")

    def _connect(self, client: SessionClient, job_plan: JobPlan, warnings: Sequence[str]) -> None:
        self._job_plan = job_plan
        self.changes.connect(client, job_plan.admission)
        self._follower = Follower(client, self._signals, self.changes, warnings)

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

    def _follow(self, reopen_for: RunRequest | None = None) -> None:
        """Follows the session through a batch. `reopen_for` is the request of a batch that may need another job."""
        follower = self._follower
        changes = self.changes
        state = changes.state
        assert follower is not None
        # A job that the script has taken over may be one that waits for more.
        job_waits = not self._options.autoterminate or follower.session.config().idle_seconds > 0

        def until() -> bool:
            return job_waits and changes.is_idle

        waiting = changes.unanswered[:1]
        if not (reopen_for and state.ended):
            follower.follow(until)
        # The allocation has ended between two runs, or as the new pipelines were on their way to it.
        missed = state.ended and waiting and changes.unanswered[:1] == waiting
        if reopen_for and missed and not self._signals.stop.is_set():
            try:
                resume.renew(follower, self._further_job(reopen_for), self._heartbeat.start)
            except AnotherClient:
                if changes.unanswered[:1] != waiting:
                    # The job of an `ensemble submit` would have taken them.
                    raise
            follower.follow(until)
        say(summary.render(follower.session, state))
        self._raise_if_interrupted()
        if state.cause and not self._signals.stop.is_set():
            raise EnTKError(f"the run ended early: {state.cause.message}")

    def _raise_if_interrupted(self) -> None:
        if self._signals.interrupts:
            raise Interrupted("the user pressed Ctrl-C")

    @property
    def was_stopped(self) -> bool:
        return self._signals.stop.is_set()

    def _first_batch(
        self, workflow: Collection[Pipeline], services: Sequence[Task], request: RunRequest
    ) -> RunRequest:
        """Returns the request with the script's pipelines and services compiled into it."""
        batch = self.changes.begin(workflow, services)
        first = replace(
            request.workflow,
            pipelines=batch.pipelines,
            suspended=batch.suspended,
            groups=batch.groups,
            entry_graph=batch.entry_graph,
        )
        request = replace(request, warnings=[*request.warnings, *self.changes.new_warnings()])
        return replace(request, workflow=replace(first, prepare=self._calls.environments.build))
