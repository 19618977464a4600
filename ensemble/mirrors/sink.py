"""Defines the interface between a feeder and the code for one kind of server."""

from typing import ClassVar

from ensemble.mirrors.documents import Documents
from ensemble.mirrors.timeline import Change


class Sink:
    """Takes a session's changes and sends them to one server.

    Any call that reaches the server may raise. The feeder then makes it again, so nothing may be lost.
    """

    batch: ClassVar[int]
    """The most changes between two saves of the cursor."""

    def __init__(self, url: str, documents: Documents) -> None:
        """Keeps the URL for later; it does not connect."""
        self._url, self._documents = url, documents

    @staticmethod
    def check(url: str) -> None:
        """Raises anything if the library cannot use this URL. Uses no network."""
        raise NotImplementedError

    def begin(self) -> None:
        """Prepares for a session to be sent from its start."""
        raise NotImplementedError

    def add(self, change: Change) -> None:
        raise NotImplementedError

    def send(self) -> bool:
        """Sends some of what was added, and waits until the server has it. Returns whether that was all."""
        raise NotImplementedError

    def idle(self) -> None:
        """Keeps the connection alive. It is called often while there is nothing to send, and does not raise."""

    def close(self) -> None:
        raise NotImplementedError

    def describe_error(self, error: Exception) -> str:
        """Returns what went wrong, perhaps with the password in it."""
        return str(error)
