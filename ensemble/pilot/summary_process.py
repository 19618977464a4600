"""Runs the process that keeps a large session's summary up to date while the pilot runs."""

import contextlib
import subprocess

from ensemble.journal.state import SessionState
from ensemble.session import snapshot
from ensemble.session.directory import Session
from ensemble.summary import FEWEST_TASKS


class SummaryProcess:
    """Starts that process once the session is large enough. Without it, readers only take longer."""

    def __init__(self, session: Session, state: SessionState) -> None:
        self._session, self._state = session, state
        self._process: subprocess.Popen[bytes] | None = None
        self._is_wanted = True

    def start_if_due(self) -> None:
        if self._is_wanted and len(self._state.tasks) >= FEWEST_TASKS:
            self._is_wanted = False
            command = snapshot.command(self._session.code, "summary", str(self._session.directory))
            with contextlib.suppress(OSError):
                # Not in a session of its own: Linux would give that a full share of the CPU, however nice it is.
                self._process = subprocess.Popen(command, stdin=subprocess.PIPE)

    def stop(self) -> None:
        """Kills it. A file that it has not finished is never read, and the next writer removes it."""
        self._is_wanted = False
        if self._process:
            self._process.kill()  # Not waited for: at its priority, even ending can take a second.
