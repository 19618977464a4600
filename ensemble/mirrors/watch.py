"""Tells `ensemble mirror` whether more is to come from a session."""

import contextlib
import time

from ensemble.journal.file import JournalReader
from ensemble.journal.records import SessionEnded, SessionResumed
from ensemble.session import liveness
from ensemble.session.directory import Session

_JOURNAL_LAG_SECONDS = 2


class SessionWatch:
    """Follows a session's journal, and polls the batch system while no client does."""

    def __init__(self, session: Session) -> None:
        self._session, self._reader = session, JournalReader(session.journal)
        self._poll_seconds = session.config().job.poll_seconds
        self._end: SessionEnded | None = None
        self._next_poll = 0.0

    def is_over(self) -> bool:
        """Returns whether the session has ended for good.

        It also records the end of a job that died without a client, which the mirrors would show as running
        for ever.
        """
        for record in self._reader.read():
            if isinstance(record, SessionEnded | SessionResumed):
                self._end = record if isinstance(record, SessionEnded) else None
        if self._end and not self._end.continues:
            return True
        session = self._session
        if time.monotonic() < self._next_poll or liveness.has_live_client(session):
            return False
        epoch = session.last_epoch()
        is_local = (job := epoch.job()) is None or job.system == "local"
        self._next_poll = time.monotonic() + (0.5 if is_local else self._poll_seconds)
        if not ((status := liveness.job_status(epoch)) and status.phase == "ended"):
            return False
        # On a shared file system the pilot's last records can arrive after the news of its end.
        time.sleep(0 if is_local else _JOURNAL_LAG_SECONDS)
        if not epoch.directory.exists() or session.last_epoch().number != epoch.number:
            return False
        with contextlib.suppress(OSError):  # The session may be another user's.
            liveness.close(session, epoch, status)
        return True
