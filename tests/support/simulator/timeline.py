"""Keeps the simulated time, and what is to happen when."""

import heapq
import math
from itertools import count


class Timeline:
    """Calls functions in the order of their times. Time passes only between two calls."""

    def __init__(self, now=0.0):
        self.now = now
        self._due, self._numbers = [], count()

    @property
    def next_time(self):
        return self._due[0][0] if self._due else math.inf

    def after(self, seconds, act, *arguments):
        if seconds != math.inf:
            heapq.heappush(self._due, (self.now + seconds, next(self._numbers), act, arguments))

    def run_next(self):
        time, _, act, arguments = heapq.heappop(self._due)
        self.now = max(self.now, time)
        act(*arguments)

    def run_until(self, time):
        while self.next_time <= time:
            self.run_next()
        self.now = max(self.now, time)
