"""One session of a script, from its first `run()` to `terminate()`."""

import contextlib
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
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
from ensemble.views import phrases, summary
from ensemble.workflow.pipeline import Pipeline
from ensemble.workflow.task import Task
from launch_methods.recipe import Program, Recipe


def _mock(task: TaskSpec) -> TaskSpec:
    return TaskSpec(task.uid, Shape((RankShape(),)), Recipe((Program(":"),)), task.name)


class ScriptRun:
    def __init__(self, options: Options) -> None:
        self.session: Session | None = None
        self.steering = ScriptChanges(
            options.on_failure, options.retries, _mock if options.rts == "mock" else None
        )
        self._calls = Calls(
            Environments(options.python_envs, paths.current_directory(), lambda _: "AppManager: ")
        )
        if options.rts != "mock":
            self.steering.compiler.complete = self._calls.complete
            self.steering.reflection.load = self._calls.result
        self._options = options
        self._signals = Signals()
        self._busy = threading.RLock()
        self._running = False
        self._follower: Follower | None = None
        self._attend = ClientHeartbeat()
        self._mirrors = Mirrors()
        self._where: JobPlan | None = None
        self._replay: Replay | None = None
        self._history: list[Record] = []
        self._reader: JournalReader
        self._last: Epoch
        """Of a session that is being resumed."""

    @property
    def is_running(self) -> bool:
        return self._running

    def begin(self, order: RunRequest, warnings: Sequence[str]) -> None:
        where = rehearse.resolve_as_asked(order)
        where.warnings += warnings
        with self._attending(where):
            self.session = submit(order.workflow, where, self._prepare, self._signals.stop)
            self._mirrors.start(self.session)
            self._connect(self.session, where, None)
            self._follow()

    def extend(self, workflow: Collection[Pipeline], order: RunRequest) -> None:
        if self._replay:
            self._play(self._replay, workflow, order)
            return
        assert self._follower is not None and self.session is not None, (
            "an earlier run() has made the session"
        )
        self._follower.catch_up()
        for warning in self.steering.extend(workflow, order.origin):
            print(f"warning: {warning}", file=sys.stderr)
        if self._where is None:  # The session was resumed, and had needed no job so far.
            trial = SessionState(
                [*self._history, SessionResumed(0, automatic=True), *self.steering.additions()]
            )
            self._where = resume.resolve(self.session, order, trial)
            self.steering.connect(self.session, self._where.admission)
        with self._attending(self._where):
            self._follow(may_reopen=True)

    def take_up(self, name: str, workflow: Collection[Pipeline] | None, order: RunRequest) -> None:
        session = store.find(name)
        self._mirrors.start(session)
        with self._attending(None):
            if resume.is_live(session):
                print(
                    f"{session.name} is still running; the script takes over when that job has ended.",
                    file=sys.stderr,
                )
                follower = Follower(session, self._signals)
                follower.skip_history()
                follower.follow()
                self._raise_if_interrupted()
            self._last = resume.await_the_end(session, self._signals.stop)
        self._reader = JournalReader(session.journal)
        self._history = self._reader.read()
        self._calls.open(session)
        self._calls.environments.build()
        self.session, replay = session, Replay(self.steering, deque(self._history))
        self.steering.connect(session, None)
        if workflow is None:
            replay.skip()
            self._go_on(session, order, [SessionResumed(time.time(), self._options.retry_failed)])
        else:
            self._replay = replay
            self._play(replay, workflow, order)

    def end(self) -> bool:
        """Gives the allocation back. False if `run()` is still to return, and will see to the rest."""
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
                self.steering.disconnect()
                self._attend.leave()
                self._follower = None
                self._mirrors.close()
        return True

    def _prepare(self, session: Session) -> None:
        self._calls.open(session)
        self._attend(session)

    def _close(self, follower: Follower) -> None:
        if not self.steering.is_at_rest:
            self._signals.stop.set()
        self.steering.mute()
        with contextlib.suppress(OSError):
            follower.session.post(Close())
        with self._signals.caught(term=False):
            follower.follow()

    def _play(self, replay: Replay, workflow: Collection[Pipeline], order: RunRequest) -> None:
        assert self.session is not None
        if replay.play(workflow):
            self._replay = None
            repairs, later = replay.changes()
            resumed = SessionResumed(time.time(), self._options.retry_failed)
            self._go_on(self.session, order, [*repairs, resumed, *later])

    def _go_on(self, session: Session, order: RunRequest, records: Sequence[Record]) -> None:
        steering, trial = self.steering, SessionState([*self._history, *records])
        if not steering.reflection.pipelines:
            resume.check_needs_no_script(session, trial, order.on_failure)
        if not has_work(trial, self._options.on_failure):
            steering.note(
                next(record for record in reversed(self._history) if isinstance(record, SessionEnded))
            )
            self._follower = Follower(session, self._signals, steering, self._reader)
            print(f"Nothing is left to run.\n{summary.render(session, steering.state)}", file=sys.stderr)
            return
        where = resume.resolve(session, order, trial)
        with self._attending(where):
            resume.reopen(session, self._last, self._reader, records, where, self._attend)
            self._connect(session, where, self._reader)
            self._follow()

    def _connect(self, session: Session, where: JobPlan, reader: JournalReader | None) -> None:
        self._where = where
        self.steering.connect(session, where.admission)
        self._follower = Follower(session, self._signals, self.steering, reader)

    @contextlib.contextmanager
    def _attending(self, where: JobPlan | None) -> Iterator[None]:
        with self._busy, self._signals.caught(term=where is not None and where.setting != "submitted"):
            self._running = True
            try:
                yield
            except Refused:
                self._raise_if_interrupted()  # A copy that Ctrl-C has stopped is no fault of the input.
                raise
            finally:
                self._running = False

    def _follow(self, may_reopen: bool = False) -> None:
        follower, steering, state = self._follower, self.steering, self.steering.state
        assert follower is not None and self._where is not None
        until: Callable[[], bool] = (
            (lambda: False) if self._options.autoterminate else lambda: steering.is_at_rest
        )
        applied = state.updates
        if not (may_reopen and state.ended):
            follower.follow(until)
        # The allocation has ended between two runs, or as the new pipelines were on their way to it.
        missed = may_reopen and state.ended and steering.unconfirmed and state.updates == applied
        if missed and not self._signals.stop.is_set():
            resume.renew(follower, self._where, self._attend, steering.send_again)
            follower.follow(until)
        print(summary.render(follower.session, state), file=sys.stderr)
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
        self, workflow: Collection[Pipeline], services: Sequence[Task], order: RunRequest
    ) -> RunRequest:
        batch = self.steering.begin(workflow, services)
        first = replace(order.workflow, pipelines=batch.pipelines, suspended=batch.suspended)
        return replace(order, workflow=replace(first, prepare=self._calls.environments.build))
