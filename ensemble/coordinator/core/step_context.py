"""Holds what the parts of a core share: the state, the time, and the actions of the current step."""

import heapq
from collections.abc import Callable
from itertools import count
from typing import Any

from ensemble.journal.records import Notice, Record
from ensemble.journal.state import SessionState


class StepContext:
    """Collects the actions of a step, applies records to the state, and keeps the timers."""

    def __init__(self, state: SessionState) -> None:
        self.state = state
        self.now = 0.0
        self.actions: list[Any] = []
        """The records, and in a pilot also the commands of `pilot/core/events.py`."""
        self._topics: set[str] = set()
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = count()

    def record(self, record: Record) -> None:
        self.state.apply(record)
        self.actions.append(record)

    def notice(self, topic: str, message: str) -> None:
        """Records a message for the user, unless this core has recorded one on the topic."""
        if topic not in self._topics:
            self._topics.add(topic)
            self.record(Notice(self.now, message, topic))

    def at(self, time: float, act: Callable[[], None]) -> None:
        """Sets a timer. Timers cannot be taken back, so `act` checks that it is still wanted."""
        heapq.heappush(self._timers, (time, next(self._numbers), act))

    @property
    def next_timer(self) -> float | None:
        return self._timers[0][0] if self._timers else None

    def fire_timers(self) -> None:
        while self._timers and self._timers[0][0] <= self.now:
            _, _, act = heapq.heappop(self._timers)
            act()
