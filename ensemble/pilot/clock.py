"""Gives the pilot a time that no change of the computer's clock moves, and notices when the pilot stood still."""

import time
from typing import NamedTuple

from ensemble.session.host import Host

TICK_SECONDS = 0.25
_STANDSTILL_SECONDS = 2 * TICK_SECONDS


class SteadyHost(Host):
    """Counts Unix seconds at an even pace, from what the computer's clock showed when this was made."""

    def __init__(self) -> None:
        self._origin = time.time() - time.monotonic()

    def time(self) -> float:
        return self._origin + time.monotonic()


def by_the_computers_clock(moment: float | None, host: Host) -> float | None:
    """Returns a moment of the host's time as tasks see it, whose clock may have been set since the pilot started."""
    return moment and moment + time.time() - host.time()


class Standstill(NamedTuple):
    """A time in which the pilot did nothing: it was suspended or frozen, or waited for a file system."""

    since: float
    until: float

    @property
    def seconds(self) -> float:
        return self.until - self.since


class StandstillMeter:
    """Finds standstills as gaps between ticks, which have to come at least every `TICK_SECONDS`."""

    def __init__(self, now: float) -> None:
        self._ticked = now

    def tick(self, now: float, is_held: bool) -> Standstill | None:
        """Returns the time since the last tick, if that was a standstill or `is_held` says to count it as one."""
        since, self._ticked = self._ticked, now
        return Standstill(since, now) if is_held or now - since > _STANDSTILL_SECONDS else None
