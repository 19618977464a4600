"""Submits a run and follows its journal to the end."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

from ensemble.batch import outcome
from ensemble.batch.base import Status
from ensemble.batch.registry import SYSTEMS
from ensemble.client.cancel import cancel
from ensemble.journal.file import JournalReader
from ensemble.journal.records import Record
from ensemble.journal.state import SessionState
from ensemble.session.directory import Session
from ensemble.views.progress import Progress

_LONGEST_PAUSE = 0.25
_CLEAN_UP_SECONDS = 30


class Signals:
    """Counts signals, so that none can come between the submission of a job and the note of its id."""

    def __init__(self) -> None:
        self.interrupts = 0
        self.terminated = False

    @contextlib.contextmanager
    def caught(self, term: bool) -> Iterator[None]:
        wanted = [signal.SIGINT, *([signal.SIGTERM] if term else [])]
        if threading.current_thread() is not threading.main_thread():
            wanted = []
        # A handler of the script's own, or a signal that its caller ignores, stays as it is.
        usual = (signal.default_int_handler, signal.SIG_DFL)
        previous = {n: signal.signal(n, self._count) for n in wanted if signal.getsignal(n) in usual}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _count(self, number: int, _frame: object) -> None:
        self.interrupts += number == signal.SIGINT
        self.terminated |= number == signal.SIGTERM


class Follower:
    def __init__(
        self,
        session: Session,
        signals: Signals,
        on_record: Callable[[Record, SessionState], None] | None = None,
    ) -> None:
        self.session, self.state = session, SessionState()
        self._signals, self._on_record = signals, on_record
        self._reader = JournalReader(session.journal)
        self._epoch = session.last_epoch()
        job = self._epoch.job()
        assert job is not None, "a session is followed after it has been submitted"
        self._job, self._system = job, SYSTEMS[job.system]
        self._longest_poll = 0.5 if job.system == "local" else session.config().job.poll_seconds
        self._poll_pause, self._next_poll = 0.3, 0.0

    def follow(self) -> None:
        with Progress(self.session, self.state, self._job) as progress:
            try:
                self._until_the_end(progress)
            except KeyboardInterrupt:
                self._signals.interrupts += 1
            if self._signals.interrupts and not self.state.ended:
                progress.say("Interrupted: canceling the run.")
                cancel(self.session, "the user pressed Ctrl-C", hurry=lambda: self._signals.interrupts > 1)
                self._catch_up(progress)
        # The journal is closed first, in case time is short. The pilot then clears its processes away.
        deadline = time.monotonic() + _CLEAN_UP_SECONDS
        while time.monotonic() < deadline and not (self._signals.interrupts or self._job_has_ended(None)):
            time.sleep(0.01)

    def _until_the_end(self, progress: Progress) -> None:
        pause = 0.01
        while not self._signals.interrupts:
            pause = 0.02 if self._catch_up(progress) else min(1.2 * pause, _LONGEST_PAUSE)
            if self.state.ended:
                return
            if self._signals.terminated:
                self._signals.terminated = False
                self._system.cancel(self._job.id)
            if status := self._job_has_ended(progress):
                self._close(status, progress)
                return
            progress.tick()
            time.sleep(pause)

    def _catch_up(self, progress: Progress) -> bool:
        records = self._reader.read()
        for record in records:
            self.state.apply(record)
            progress.note(record)
            if self._on_record:
                self._on_record(record, self.state)
        return bool(records)

    def _job_has_ended(self, progress: Progress | None) -> Status | None:
        if self._epoch.exit_status() is not None:
            return Status("ended")
        if time.monotonic() < self._next_poll:
            return None
        # Sites ask for few questions, but a job that fails does so mostly in its first moments.
        self._poll_pause = min(1.5 * self._poll_pause, self._longest_poll)
        self._next_poll = time.monotonic() + self._poll_pause
        status = self._system.status(self._job.id)
        if progress:
            progress.job_status(status)
        return status if status and status.phase == "ended" else None

    def _close(self, status: Status, progress: Progress) -> None:
        # On a shared file system the pilot's last words can arrive after the news of its end.
        for pause in (0,) if self._job.system == "local" else (0, 0.5, 1.5):
            time.sleep(pause)
            self._catch_up(progress)
            if self.state.ended:
                return
        status = outcome.job_status(self.session) or status
        with contextlib.suppress(OSError):  # A full disk may be what ended the pilot.
            outcome.close(self.session, status)
        self._catch_up(progress)
        if not self.state.ended:
            record = outcome.post_mortem(self.session, self.state, status, time.time())
            self.state.apply(record)
            if self._on_record:
                self._on_record(record, self.state)
