"""Estimates how much work a job gets through while a report travels to the coordinator and an order back."""

import heapq
from collections import deque
from statistics import median_low

_FIRST_GUESS, _SHORTEST_TRIP, _LONGEST_TRIP = 1.0, 0.3, 60.0
_TRIPS_KEPT = 7
_TRIPS_COVERED = 3
"""A backlog lasts for so many round trips, since their times vary, and so that it can grow from one to the next."""
_LEAST_BACKLOG = 0.05
"""The part of a task that is rounded up to a whole one. Below it, a place loses under 2% by waiting for orders."""
_LONG_TASK = 200
"""A task that runs for so many horizons needs no backlog."""


class Turnover:
    """Follows one job's round trips, and the tasks that end in it. All times are by the coordinator's clock."""

    def __init__(self) -> None:
        self.horizon = _TRIPS_COVERED * _FIRST_GUESS
        """The seconds for which the backlog is meant to last."""
        self._trips = deque([_FIRST_GUESS], maxlen=_TRIPS_KEPT)
        self._rate = 0.0
        """The jobfuls of tasks that end within a horizon."""
        self._terms: dict[float, float] = {}
        """What `_rate` is the sum of, by the time until which each counts."""
        self._expiries: list[float] = []
        self._last_share = 0.0

    def note_trip(self, seconds: float) -> None:
        """Takes the time from an order for a free place to the report of the task's start."""
        self._trips.append(seconds)
        self.horizon = _TRIPS_COVERED * min(max(median_low(self._trips), _SHORTEST_TRIP), _LONGEST_TRIP)

    def note_end(self, now: float, share: float, seconds: float) -> None:
        """Takes the end of an attempt that had this share of the job for so long.

        A long one is spread over a time as long as itself. So a wave of them, which end together, is not taken
        for a quick turnover.
        """
        if seconds > _LONG_TASK * self.horizon:
            return
        span = max(seconds, self.horizon)
        if (until := now + span) not in self._terms:
            self._terms[until] = 0
            heapq.heappush(self._expiries, until)
        term = share * self.horizon / span
        self._terms[until] += term
        self._rate += term
        self._last_share = share

    def backlog(self, now: float) -> float:
        """Returns how many jobfuls of tasks the job should hold, beyond those that it can run."""
        while self._expiries and self._expiries[0] < now:
            self._rate -= self._terms.pop(heapq.heappop(self._expiries))
        if not self._expiries:
            self._rate = 0
        return max(self._rate, self._last_share) if self._rate >= _LEAST_BACKLOG * self._last_share else 0
