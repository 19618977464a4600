"""Has the nodes look at directories again, since a node of an NFS goes on finding a moved file under its old name."""

import asyncio
from collections.abc import Callable, Sequence

from ensemble.pilot.worker_connections import WorkerConnections
from ensemble.worker import protocol

_PATIENCE_SECONDS = 60
"""By then a node that does not answer has forgotten the names by itself, with NFS's default settings."""


class Refreshes:
    """Sends all workers one `Refresh` at a time, and waits for their answers."""

    def __init__(self, connections: WorkerConnections) -> None:
        self._connections = connections
        self._number = 0
        self._awaited: set[str] = set()
        self._then: Callable[[], None] | None = None

    def start(self, directories: Sequence[str], then: Callable[[], None]) -> None:
        """Calls `then` once, when each worker has answered or is lost."""
        self._number, self._then = self._number + 1, then
        self._awaited = set(filter(self._connections.has, self._connections.probes))
        order = protocol.Refresh(op="refresh", number=self._number, directories=list(directories))
        for worker in self._awaited:
            self._connections.send(worker, [order])
        patience = _PATIENCE_SECONDS if self._awaited else 0
        asyncio.get_running_loop().call_later(patience, self._finish, self._number)

    def on_answer(self, worker: str, number: int) -> None:
        if number == self._number:
            self._awaited.discard(worker)
            if not self._awaited:
                self._finish(number)

    def on_lost(self, worker: str) -> None:
        self.on_answer(worker, self._number)

    def _finish(self, number: int) -> None:
        if number == self._number and (then := self._then):
            self._then = None
            then()
