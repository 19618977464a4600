"""Reads a session for the views, once or continuously. It writes nothing."""

import gc
import time
from collections.abc import Sequence

from ensemble.batch.base import JobStatus
from ensemble.journal import records
from ensemble.journal.file import JournalReader
from ensemble.journal.queries import ended_early
from ensemble.journal.state import SessionState
from ensemble.session import liveness
from ensemble.session.directory import Session
from ensemble.summary.census import Census

_LOCAL_POLL_SECONDS = 0.5
# On a shared file system the pilot's last records can arrive after the news of its end.
_JOURNAL_LAG_SECONDS = 5


class Observer:
    """Holds a session's state and the batch system's latest report, as read from outside.

    If the job has ended and the journal does not say so, it ends the session in its own copy of the state.
    """

    def __init__(self, session: Session, patient: bool = False) -> None:
        """Replays the journal.

        A `patient` observer will `refresh`, and so need not conclude at once that a pilot has died.
        """
        self.session, self.config = session, session.config()
        self.job: JobStatus | None = None
        """The batch system's latest report on the job, while the session waits or runs."""
        self._grace_seconds = _JOURNAL_LAG_SECONDS if patient else 0
        self._reader = JournalReader(session.journal)
        self._next_poll, self._epoch = 0.0, 0
        self._gone_since: float | None = None
        self._has_presumed_end = False
        # Nothing that a replay makes is garbage, yet looking for some would take most of its time.
        collecting = gc.isenabled()
        gc.disable()
        try:
            self.state = self._reader.replay()[0]
            gc.freeze()
        finally:
            if collecting:
                gc.enable()
        self.refresh()

    @property
    def is_over(self) -> bool:
        return self.state.is_over

    def census(self) -> Census:
        return Census(self.state)

    def refresh(self) -> None:
        """Reads only what is new, and asks the batch system no more often than the machine file allows."""
        self._catch_up()
        if self.state.ended is None:
            self._poll()
        else:
            self.job = None

    def _poll(self) -> None:
        """Asks the batch system about the job when that is due, and notices a pilot that has died."""
        epoch, now = self.session.last_epoch(), time.monotonic()
        if epoch.number != self._epoch:  # What is known of one job says nothing of the next.
            self._epoch, self._next_poll, self._gone_since = epoch.number, 0, None
        job = epoch.job()
        cheap = job is None or job.system == "local"
        exited = self._gone_since is None and epoch.exit_status() is not None
        if now >= self._next_poll or exited:
            self._next_poll = now + (_LOCAL_POLL_SECONDS if cheap else self.config.job.poll_seconds)
            self.job = liveness.job_status(epoch)
            self._catch_up()
        if self.state.ended is not None:
            self.job = None
        elif not (
            self.job and self.job.phase == "ended" and self.session.last_epoch().number == epoch.number
        ):
            self._gone_since = None
        else:
            self._gone_since = self._gone_since or now
            if cheap or now >= self._gone_since + self._grace_seconds:
                cause = liveness.post_mortem(self.session, epoch, self.state, self.job)
                last_write = self.session.journal.stat().st_mtime
                self._apply([ended_early(self.state, last_write, cause, max_allocations=1)])
                self._has_presumed_end = True
                self.job = None

    def _catch_up(self) -> None:
        news = self._reader.read()
        if news and self._has_presumed_end:  # They cannot follow an end that is not in the journal.
            self._reader, self._has_presumed_end = JournalReader(self.session.journal), False
            self.state = SessionState()
            news = self._reader.read()
        self._apply(news)

    def _apply(self, news: Sequence[records.Record]) -> None:
        for record in news:
            self.state.apply(record)
