"""Times each round of a pilot's loop, from inside the pilot. `many_workers.py` adds this to a session's code."""

import cProfile
import json
import selectors
import time
from typing import Any

_SHORTEST_KEPT = 0.001


def install(file: str, profile: str) -> None:
    """Has the loop write its longer rounds to `file` as it closes: when each began, its seconds and its CPU seconds."""
    rounds: list[tuple[float, float, float]] = []
    profiler = cProfile.Profile(time.thread_time)

    class TimedSelector(selectors.EpollSelector):
        woken = time.time(), time.thread_time()

        def select(self, timeout: float | None = None) -> Any:
            began, used = self.woken
            if (seconds := time.time() - began) > _SHORTEST_KEPT:
                rounds.append((began, seconds, time.thread_time() - used))
            ready = super().select(timeout)
            self.woken = time.time(), time.thread_time()
            return ready

        def close(self) -> None:
            super().close()
            if profile:
                profiler.dump_stats(profile)
            with open(file, "w") as stream:
                json.dump(rounds, stream)

    selectors.DefaultSelector = TimedSelector  # type: ignore[misc,assignment]
    if profile:
        profiler.enable()
