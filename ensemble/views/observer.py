"""Reads a session for the views, once or continuously. It writes nothing."""

import gc
from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

from ensemble import terminal
from ensemble.batch.base import JobStatus
from ensemble.exceptions import Refused
from ensemble.journal.jobs import Job
from ensemble.journal.state import SessionState
from ensemble.session.directory import Session
from ensemble.session.job_statuses import JobStatuses
from ensemble.session.liveness import Liveness
from ensemble.session.monitor import Monitor
from ensemble.session.ownership import SessionJournal
from ensemble.session.store import other_owner
from ensemble.summary import store
from ensemble.summary.census import Census
from ensemble.summary.files import Unusable
from ensemble.summary.partial import PartialState
from ensemble.summary.totals import census_of

T = TypeVar("T")
_SILENT_SECONDS = 120


class _Statuses(JobStatuses):
    """Gives the answers about jobs as somebody has to read them who may not be their owner."""

    def of(self, job: Job) -> Liveness:
        return self.unless_hidden(job, super().of(job))

    def unless_hidden(self, job: Job, answer: Liveness) -> Liveness:
        """Returns the answer about a job, or none where a colleague's job may only be hidden.

        Sites hide other users' jobs and processes, which then seem to have ended for no reason.
        """
        if answer.status and answer.has_ended and not answer.status.ending and self._is_a_colleagues:
            files = self._session.job_files(job.directory)
            is_silent = (
                job.started and self._session.host.time() > files.last_sign_of_life() + _SILENT_SECONDS
            )
            if not (job.ended or is_silent or files.has_exited()):
                return Liveness()
        return answer

    def move_on_to(self, state: SessionState) -> None:
        """Goes on with a later state of the same session, and keeps what it knows."""
        self._state = state

    @cached_property
    def _is_a_colleagues(self) -> bool:
        return other_owner(self._session.directory) is not None


class Observer(Monitor):
    """Is a monitor that has had its first `look` at a session, and that never writes."""

    def __init__(
        self,
        session: Session,
        from_summary: bool = False,
        packs_copies: bool = False,
        before_reading: Callable[[SessionJournal], None] | None = None,
    ) -> None:
        """Replays the journal, or starts `from_summary` if there is one. Any use of it can then raise `Unusable`.

        Only a replay `packs_copies`, and only on request: most views keep tasks, or look at all of them.
        `before_reading` is given the journal, so that a view can listen to the replay.
        """
        self._census: Census | None = None
        start = store.open_latest(session.directory, session.host.disk) if from_summary else None
        super().__init__(_read(session, start, packs_copies and not start, before_reading))
        self.statuses = self._statuses = _Statuses(session, self.state)
        super().look()
        if missing := self.journal.reader.missing:
            terminal.say(
                f"warning: this is not the latest state, since this host cannot see all of {missing} yet."
            )

    @property
    def job(self) -> JobStatus | None:
        """Returns the batch system's latest report on the job, while the session waits or runs."""
        return self.liveness.status if self.state.ended is None else None

    @property
    def liveness(self) -> Liveness:
        answer, job = super().liveness, self.state.job
        return self._statuses.unless_hidden(job, answer) if job and not self.state.pools else answer

    def census(self) -> Census:
        """Returns the census of the state at the last `look`."""
        self._census = self._census or census_of(self.state)
        return self._census

    def look(self) -> None:
        """Looks again. If it started from a summary, it moves on to the latest, and `state` is then another object."""
        self._census = None
        if isinstance(state := self.state, PartialState) and not (state.is_whole or self.has_concluded):
            latest = store.open_latest(self.session.directory, self.session.host.disk)
            if latest and latest.position.records > state.position.records:
                gc.unfreeze()
                self.journal = _read(self.session, latest)
                self.state = self.journal.state
                self._statuses.move_on_to(self.state)
        super().look()


def briefly(session: Session, use: Callable[[Observer], T]) -> T:
    """Calls `use` with an observer that starts from the session's summary, and so is quick about a few tasks.

    If the summary turns out to be unusable, `use` is called once more, with an observer that has replayed the journal.
    """
    try:
        return use(Observer(session, from_summary=True))
    except Unusable:
        return use(Observer(session))


def _read(
    session: Session,
    start: PartialState | None,
    packs_copies: bool = False,
    before_reading: Callable[[SessionJournal], None] | None = None,
) -> SessionJournal:
    """Returns a journal that has been read to its end, from its beginning or from a summary."""
    journal = SessionJournal(session, start, read_only=True)
    journal.provenance = []
    journal.state.packs_copies = packs_copies
    if start:
        journal.reader.position, journal.latest = start.position, start.latest
    if before_reading:
        before_reading(journal)
    # Nothing that a replay makes is garbage, yet looking for some would take most of its time.
    collecting = gc.isenabled()
    gc.disable()
    try:
        journal.read()
        gc.freeze()
    except Refused as error:
        if start:  # Only a replay can tell whether the journal or the summary is at fault.
            raise Unusable(str(error)) from None
        raise
    finally:
        if collecting:
            gc.enable()
    if not journal.state.jobs:  # Nothing can be shown until the journal's start can be seen.
        journal.read_all()
    return journal
