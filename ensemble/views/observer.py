"""Reads a session for the views, once or continuously. It writes nothing."""

import gc

from ensemble import terminal
from ensemble.batch.base import JobStatus
from ensemble.session.directory import Session
from ensemble.session.monitor import Monitor
from ensemble.session.ownership import SessionJournal
from ensemble.summary.census import Census


class Observer(Monitor):
    """Is a monitor that has had its first `look` at a session, and that never writes."""

    def __init__(self, session: Session) -> None:
        super().__init__(SessionJournal(session, read_only=True))
        # Nothing that a replay makes is garbage, yet looking for some would take most of its time.
        collecting = gc.isenabled()
        gc.disable()
        try:
            self.journal.read()
            gc.freeze()
        finally:
            if collecting:
                gc.enable()
        if not self.state.jobs:  # Nothing can be shown until the journal's start can be seen.
            self.journal.read_all()
        self.look()
        if missing := self.journal.reader.missing:
            terminal.say(
                f"warning: this is not the latest state, since this host cannot see all of {missing} yet."
            )

    @property
    def job(self) -> JobStatus | None:
        """Returns the batch system's latest report on the job, while the session waits or runs."""
        return self.liveness.status if self.state.ended is None else None

    def census(self) -> Census:
        return Census(self.state)
