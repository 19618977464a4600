"""Chooses `MASTER_PORT`: a port for each task of several ranks that no other has."""

from collections.abc import Container

from ensemble.worker.protocol import TASK_PORTS


class PortPool:
    """Gives out the ports of `TASK_PORTS`, and remembers which are in use."""

    def __init__(self, start: int) -> None:
        """Begins at `start`, which is any number. Sessions that share a node should differ in it."""
        self._position = start
        self._given: set[int] = set()

    def take(self, taken: Container[int]) -> int:
        """Returns a port that is neither given out nor `taken`.

        Ports are given in turn, since a port lingers for a minute after its use. With none left, two tasks
        share one.
        """
        for _ in TASK_PORTS:
            port = TASK_PORTS[self._position % len(TASK_PORTS)]
            self._position += 1
            if port not in self._given and port not in taken:
                break
        self._given.add(port)
        return port

    def give_back(self, port: int) -> None:
        self._given.discard(port)
