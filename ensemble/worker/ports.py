"""Finds out which of the ports that the pilot gives to tasks are taken on this node."""

import contextlib
import time

from ensemble.worker.protocol import TASK_PORTS, TakenPorts

_LOOK_SECONDS = 30
_FRESH_SECONDS = 1
_looked_ahead: list[tuple[float, set[int]]] = []


def bound_ports() -> set[int]:
    found = set()
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError, IndexError, ValueError), open(f"/proc/net/{table}") as stream:
            found |= {int(line.split()[1].rpartition(":")[2], 16) for line in stream.readlines()[1:]}
    return found


def look_ahead() -> None:
    """Takes the first look now, for a worker that is about to start. The kernel needs milliseconds for it."""
    _looked_ahead.append((time.monotonic() + _FRESH_SECONDS, bound_ports()))


class PortWatch:
    def __init__(self) -> None:
        self._taken: list[int] = []
        self._due = 0.0

    def news(self) -> list[TakenPorts]:
        if time.monotonic() < self._due:
            return []
        self._due = time.monotonic() + _LOOK_SECONDS
        before = self._taken
        fresh_until, bound = _looked_ahead.pop() if _looked_ahead else (0, set())
        bound = bound if time.monotonic() < fresh_until else bound_ports()
        self._taken = sorted(port for port in bound if port in TASK_PORTS)
        return [TakenPorts(op="ports", taken=self._taken)] if self._taken != before else []
