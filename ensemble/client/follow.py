"""Follows a session's journal to its end, from one job to the next."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from ensemble.batch.base import BatchError, JobStatus
from ensemble.batch.registry import SYSTEMS
from ensemble.client.cancel import cancel
from ensemble.journal.file import JournalReader
from ensemble.journal.queries import ended_early
from ensemble.journal.records import Record
from ensemble.journal.state import SessionState
from ensemble.session import liveness, submission
from ensemble.session.directory import Epoch, Session
from ensemble.views.progress import Progress

_LONGEST_PAUSE = 0.25
_FAR_FROM_THE_END = 200
_CLEAN_UP_SECONDS = 30


class Signals:
    """Counts signals, so that none can come between the submission of a job and the note of its id."""

    def __init__(self) -> None:
        self.interrupts = 0
        self.terminated = False
        self.stop = threading.Event()
        """Set by Ctrl-C, or by a script that wants its run ended."""

    @contextlib.contextmanager
    def caught(self, term: bool) -> Iterator[None]:
        """Counts SIGINT, and with `term` also SIGTERM, while the block runs."""
        wanted = [signal.SIGINT, signal.SIGTERM] if term else [signal.SIGINT]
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

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Lets Ctrl-C raise again while the block runs, since the user's code would not look at a count."""
        own = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) == self._count
        )
        if own:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            yield
        finally:
            if own:
                signal.signal(signal.SIGINT, self._count)

    def interrupt(self) -> None:
        self.interrupts += 1
        self.stop.set()

    def _count(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT:
            self.interrupt()
        elif number == signal.SIGTERM:
            self.terminated = True


class Listener(Protocol):
    """A listener is a script's part in the run.

    The follower applies each record to `state`, and then passes it to `note`. Between reads it calls `act`, which
    returns whether it has done anything.
    """

    state: SessionState

    def note(self, record: Record) -> None: ...

    def act(
        self, say: Callable[[str], None], interruptible: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> bool: ...


class Follower:
    """Reads a session's journal as it grows, shows the progress, and watches the job.

    It cancels the run on Ctrl-C, closes the journal if the pilot dies, and moves on to the session's next job.
    """

    def __init__(
        self,
        session: Session,
        signals: Signals,
        listener: Listener | None = None,
        reader: JournalReader | None = None,
        state: SessionState | None = None,
        progress: type[Progress] = Progress,
        wake: threading.Event | None = None,
    ) -> None:
        """Starts at the session's last epoch.

        With a `reader`, `state` or the listener's is as far as that has read. `wake` ends a pause.
        """
        self._wake = wake or threading.Event()
        self.session = session
        self.signals = signals
        self._listener = listener
        self.state = listener.state if listener else (state or SessionState())
        self.reader = reader or JournalReader(session.journal)
        self._progress = progress(session, self.state)
        self._poll_seconds = session.config().job.poll_seconds
        self.switch_to(session.last_epoch())

    def switch_to(self, epoch: Epoch) -> None:
        self.epoch, self._job = epoch, epoch.job()
        self._poll_pause, self._next_poll = 0.3, 0.0

    def skip_history(self) -> None:
        """Applies the records that were written before this client came, without showing them."""
        for record in self.reader.read():
            self._apply(record)

    def follow(self, until: Callable[[], bool] = lambda: False) -> None:
        """Follows the session until it is over or `until()` is true. Cancels it if `signals.stop` is set."""
        with self._progress as progress:
            try:
                self._until(until)
            except KeyboardInterrupt:
                self.signals.interrupt()
            if self.signals.stop.is_set() and not self.state.is_over:
                by_user = self.signals.interrupts > 0
                progress.say("Interrupted: canceling the run." if by_user else "Canceling the run.")
                reason = "the user pressed Ctrl-C" if by_user else "the script ended the run"
                cancel(self.session, reason, hurry=lambda: self.signals.interrupts > 1)
                self.catch_up()
        # The journal is closed first, in case time is short. The pilot then clears its processes away.
        deadline, pause = time.monotonic() + _CLEAN_UP_SECONDS, 0.001
        while self.state.ended and time.monotonic() < deadline:
            if self.signals.stop.is_set() or self._job_has_ended():
                return
            pause = min(1.2 * pause, 0.01)
            time.sleep(pause)

    def catch_up(self) -> bool:
        """Applies and shows the new records, and returns whether there were any."""
        records = self.reader.read()
        for record in records:
            self._apply(record)
            self._progress.note(record)
        return bool(records)

    def _until(self, done: Callable[[], bool]) -> None:
        pause = 0.01
        while not self.signals.stop.is_set():
            self._job = self._job or self.epoch.job()
            if self._job:
                self._progress.job(self._job)
            pause = self._shortest_pause if self.catch_up() else min(1.2 * pause, _LONGEST_PAUSE)
            if self.state.is_over:
                return
            if self._listener and self._listener.act(self._progress.say, self.signals.interruptible):
                pause = 0.004
                continue
            if done():
                return
            if self.signals.terminated and self._job:
                self.signals.terminated = False
                with contextlib.suppress(BatchError):
                    SYSTEMS[self._job.system].cancel(self._job)
            if status := self._job_has_ended():
                self._after_the_job(status)
            self._progress.tick()
            self._wake.wait(pause)
            self._wake.clear()

    @property
    def _shortest_pause(self) -> float:
        """Returns the pause after a read that has brought records.

        Only a script's callbacks and the end are waited for, and each look is a request to the file system.
        """
        return 0.1 if self._listener is None and self.state.unfinished > _FAR_FROM_THE_END else 0.01

    def _apply(self, record: Record) -> None:
        self.state.apply(record)
        if self._listener:
            self._listener.note(record)

    def _job_has_ended(self) -> JobStatus | None:
        if self.epoch.exit_status() is not None:
            return JobStatus("ended")
        status = self._poll(trust_script=True)
        return status if status and status.phase == "ended" else None

    def _poll(self, trust_script: bool) -> JobStatus | None:
        """Asks the batch system about the job. Returns None if it is too soon to ask again, or there is no answer."""
        if time.monotonic() < self._next_poll:
            return None
        # Sites ask for few questions, but a job that fails does so mostly in its first moments.
        longest = self._poll_seconds if self._job and self._job.system != "local" else 0.5
        self._poll_pause = min(1.5 * self._poll_pause, longest)
        self._next_poll = time.monotonic() + self._poll_pause
        status = liveness.job_status(self.epoch, trust_script)
        self._progress.job_status(status)
        return status

    def _after_the_job(self, status: JobStatus) -> None:
        """Deals with a job's end: moves on to a later epoch, closes the journal, or submits the next job."""
        if not self.epoch.directory.exists():  # It was only the brief claim of another client.
            self.switch_to(self.session.last_epoch())
            return
        # On a shared file system the pilot's last records can arrive after the news of its end.
        pauses = (0, 0.5, 1.5) if self._job and self._job.system != "local" else (0,)
        for pause in pauses:
            time.sleep(pause)
            self.catch_up()
            if (last := self.session.last_epoch()).number != self.epoch.number:
                self.switch_to(last)
                return
            if self.state.ended:
                break
        if not self.state.ended:
            self._poll_pause, self._next_poll = 0.3, 0.0
            self._close(liveness.job_status(self.epoch) or status)
        elif self.state.continues and (now := self._poll(trust_script=False)) and now.phase == "ended":
            submission.submit_next_job(self.session, self.epoch)

    def _close(self, status: JobStatus) -> None:
        try:
            liveness.close(self.session, self.epoch, status)
        except OSError:  # A full disk may be what ended the pilot.
            self.catch_up()
            if not self.state.ended:
                cause = liveness.post_mortem(self.session, self.epoch, self.state, status)
                self._apply(ended_early(self.state, time.time(), cause, max_allocations=1))
