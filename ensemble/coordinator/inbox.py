"""Reads what clients tell a session's owner: their requests, and whether the script is still there."""

from collections.abc import Mapping

from ensemble.coordinator.core import events
from ensemble.model.cause import Cause
from ensemble.session import requests
from ensemble.session.directory import Session
from ensemble.session.messages import Request, Revise

_LOOK_SECONDS = 1
# Long, since a shared file system can stand still for minutes. A script that ends is noticed at once.
_SILENCE_SECONDS = 600
_LONGEST_GAP_SECONDS = 30
"""The most that one look adds to the silence. A pilot that has stood still cannot tell who else has."""

News = Request | events.StopRequested | events.ClientGone


class Inbox:
    """Turns the session's requests, and the end of the client's heartbeat, into events for the core."""

    def __init__(self, session: Session, answered: Mapping[str, int], ends_with_client: bool = False) -> None:
        self._seen = dict(answered)
        self._session = session
        orphaned = events.StopRequested(
            Cause("canceled", "the script has ended, and nobody can take the results")
        )
        self._on_leaving: News = orphaned if ends_with_client else events.ClientGone()
        self._heartbeat = ""
        self._looked, self._silence = self._session.host.monotonic(), 0.0
        self._watching = session.client_heartbeat.name in session.host.disk.names(session.directory)

    def news(self) -> list[News]:
        # In this order, so that a script's last message is not missed.
        gone = self._watching and self._is_gone()
        if gone:
            self._watching = False
        news = requests.after(self._session, self._seen)
        self._seen.update((request.sender, request.number) for request in news)
        if any(isinstance(each.message, Revise) and each.message.by_script for each in news):
            gone, self._watching, self._silence = False, True, 0.0  # Another script has taken over.
        return [*news, self._on_leaving] if gone else [*news]

    def _is_gone(self) -> bool:
        if (now := self._session.host.monotonic()) < self._looked + _LOOK_SECONDS:
            return False
        self._silence += min(now - self._looked, _LONGEST_GAP_SECONDS)
        self._looked = now
        disk, file = self._session.host.disk, self._session.client_heartbeat
        try:
            heartbeat = disk.read(file).decode().strip()
            if heartbeat == "gone":  # This host may remember that from the script before.
                heartbeat = disk.read_uncached(file, 0).decode().strip()
        except (OSError, UnicodeDecodeError):
            heartbeat = self._heartbeat
        if heartbeat != self._heartbeat:
            self._heartbeat, self._silence = heartbeat, 0.0
        return heartbeat == "gone" or self._silence > _SILENCE_SECONDS
