"""Reads what clients tell the pilot: their messages, and whether the script is still there."""

import time

from ensemble.model.cause import Cause
from ensemble.pilot.core import events
from ensemble.session import messages
from ensemble.session.directory import Session

_LOOK_SECONDS = 1
# Long, since a shared file system can stand still for minutes. A script that ends is noticed at once.
_SILENCE_SECONDS = 600


class Inbox:
    """Turns the session's messages, and the end of the client's heartbeat, into events for the core."""

    def __init__(self, session: Session, ends_with_client: bool = False) -> None:
        self._session = session
        orphaned = events.StopRequested(
            Cause("canceled", "the script has ended, and nobody can take the results")
        )
        self._on_leaving: events.Event = orphaned if ends_with_client else events.ClientGone()
        self._heartbeat = ""
        self._looked = self._changed = time.monotonic()
        self._watching = session.client_heartbeat.exists()

    def news(self) -> list[events.Event]:
        # In this order, so that a script's last message is not missed.
        gone = self._watching and self._is_gone()
        if gone:
            self._watching = False
        news = [_event(message) for message in self._session.collect()]
        return [*news, self._on_leaving] if gone else news

    def _is_gone(self) -> bool:
        if (now := time.monotonic()) < self._looked + _LOOK_SECONDS:
            return False
        self._looked = now
        try:
            heartbeat = self._session.client_heartbeat.read_text().strip()
        except (OSError, UnicodeDecodeError):
            heartbeat = self._heartbeat
        if heartbeat != self._heartbeat:
            self._heartbeat, self._changed = heartbeat, now
        return heartbeat == "gone" or now > self._changed + _SILENCE_SECONDS


def _event(message: messages.Message) -> events.Event:
    if not isinstance(message, messages.Cancel):
        return message
    cause = Cause("canceled", message.reason)
    return events.TaskCanceled(message.uid, cause) if message.uid else events.StopRequested(cause)
