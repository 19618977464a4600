"""Tells `ensemble mirror` whether more is to come from a session."""

from ensemble.session import lifecycle
from ensemble.session.directory import Session
from ensemble.session.monitor import Monitor
from ensemble.session.ownership import SessionJournal


class SessionWatch:
    """Follows a session, and records the end of a job that has died without a client.

    The mirrors are fed from the journal, and would show such a session as running for ever.
    """

    def __init__(self, session: Session) -> None:
        self._monitor = Monitor(SessionJournal(session))

    def is_over(self) -> bool:
        monitor = self._monitor
        monitor.journal.read()
        monitor.ask()
        if monitor.state.ended is None and monitor.is_abandoned():
            try:
                lifecycle.close_dead_job(monitor, may_go_on=False)
            except OSError:  # The session may be another user's.
                return True
        return monitor.state.ended is not None
