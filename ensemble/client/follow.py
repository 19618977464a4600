"""Follows a session's journal to its end, from one job to the next."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from ensemble import standby
from ensemble.batch.base import BatchError
from ensemble.client.session_client import SessionClient
from ensemble.journal.records import Notice, Record
from ensemble.journal.state import SessionState
from ensemble.views.progress import Progress

_LONGEST_PAUSE = 0.25
_FAR_FROM_THE_END = 200
_AT_THE_LIMIT = (
    "You have as many jobs as the site allows. The next job is submitted when one of them has ended."
)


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

    Each record is applied to `state`, and then passed to `note`. Between reads the follower calls `act`, which
    returns whether it has done anything.
    """

    state: SessionState

    def note(self, record: Record) -> None: ...

    def act(
        self, say: Callable[[str], None], interruptible: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> bool: ...


class Follower:
    """Keeps a client at its session until that has ended: shows the progress, and cancels the run on Ctrl-C."""

    def __init__(
        self,
        client: SessionClient,
        signals: Signals,
        listener: Listener | None = None,
        warnings: Iterable[str] = (),
        progress: type[Progress] = Progress,
        wake: threading.Event | None = None,
    ) -> None:
        """Shows the `warnings`, and what the client reads from now on. `wake` ends a pause."""
        self.client, self.session, self.state = client, client.session, client.state
        self.signals = signals
        self._listener, self._warnings = listener, list(warnings)
        self._told_of_limit: object = None
        """The last job after which it has said that the next one waits for the site's limit."""
        self._wake = wake or threading.Event()
        self._progress = progress(self.session, self.state)
        client.journal.listeners.append(self._progress.note)

    def follow(self, until: Callable[[], bool] = lambda: False) -> None:
        """Follows the session until it has ended or `until()` is true. Cancels it if `signals.stop` is set."""
        standby.dismiss()
        with self._progress as progress:
            try:
                self._show_job()
                while self._warnings:
                    progress.note(Notice(0, self._warnings.pop(0)))
                self._until(until)
            except KeyboardInterrupt:
                self.signals.interrupt()
            if self.signals.stop.is_set() and self.state.ended is None:
                by_user = self.signals.interrupts > 0
                words = "Interrupted: canceling the run." if by_user else "Canceling the run."
                progress.say("Ending the idle job." if self.state.idle_until else words)
                reason = "the user pressed Ctrl-C" if by_user else "the script ended the run"
                self.client.cancel(reason, hurry=lambda: self.signals.interrupts > 1)
        if self.state.ended is not None:
            self.client.await_the_pilot(self.signals.stop)

    def _until(self, done: Callable[[], bool]) -> None:
        client, pause = self.client, self._shortest_pause
        while not self.signals.stop.is_set():
            self._show_job()
            pause = self._shortest_pause if client.read() else min(1.2 * pause, _LONGEST_PAUSE)
            if self.state.ended is not None:
                return
            if self._listener and self._listener.act(self._progress.say, self.signals.interruptible):
                pause = 0.004
                continue
            if done():
                return
            if self.state.pools:
                pause = self._attend_to_the_pools(pause)
                continue
            if self.signals.terminated and self.state.continues:  # There is no job to hand the signal on to.
                self.signals.stop.set()
                return
            if self.signals.terminated and (handle := client.job.handle):
                self.signals.terminated = False
                with contextlib.suppress(BatchError):
                    self.session.host.systems[handle.system].cancel(handle)
            job = client.job
            if client.attend() and client.job is job:
                self._progress.job_status(client.monitor.liveness.status)
            if client.waits_for_room and self._told_of_limit is not client.job:
                self._told_of_limit = client.job
                self._progress.say(_AT_THE_LIMIT)
            self._progress.tick()
            if self.state.ended is None:
                self._wake.wait(pause)
                self._wake.clear()

    def _attend_to_the_pools(self, pause: float) -> float:
        """Does one turn for a session with pools, and returns the pause that it has made."""
        if self.signals.terminated:
            self.signals.stop.set()
        elif self.client.attend():
            pause = 0.004
        self._progress.jobs(self.client.monitor.status_of)
        self._progress.tick()
        if self.state.ended is None:
            self._wake.wait(pause)
            self._wake.clear()
        return pause

    def _show_job(self) -> None:
        if not self.state.pools and (handle := self.client.job.handle):
            self._progress.job(handle)

    @property
    def _shortest_pause(self) -> float:
        """Returns the pause after a read that has brought records.

        Only a script's callbacks and the end are waited for, and each look is a request to the file system. Only
        a job on this computer can be over so soon that milliseconds count.
        """
        if self.state.unfinished > _FAR_FROM_THE_END:
            return 0.01 if self._listener else 0.1
        handle = self.state.job and self.state.job.handle
        return 0.002 if handle and handle.system == "local" else 0.01
