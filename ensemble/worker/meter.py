"""Samples what the ranks of launched tasks use. They are not this worker's children, so it cannot wait for them."""

import os
import re
import time

from ensemble.worker import process_tags, process_tree

_LEAST_PAUSE, _LONGEST_PAUSE = 1, 30


class _Reading:
    ticks: int = 0
    after: float = 0
    """The seconds that it had run when it had used those."""
    peak_kb: int = 0

    def __init__(self, began: float, due: float) -> None:
        self.began, self.due = began, due


class Meter:
    """Keeps the CPU time and the peak memory of each launched task's ranks on this node."""

    def __init__(self, node: str | None) -> None:
        self._node = node
        self._readings: dict[int, _Reading] = {}
        self._next = 0.0

    @property
    def pause(self) -> float | None:
        if not self._readings:
            return None
        return max(self._next, min(each.due for each in self._readings.values())) - time.monotonic()

    def add(self, tag: int) -> None:
        now = time.monotonic()
        self._readings[tag] = _Reading(began=now, due=now + _LEAST_PAUSE)

    def step(self) -> None:
        if (pause := self.pause) is None or pause > 0:
            return
        ranks: dict[int, list[int]] = {tag: [] for tag in self._readings}
        for process in process_tags.find(ranks.__contains__, self._node):
            if process.is_rank():
                for tag in process.tags & ranks.keys():
                    ranks[tag].append(process.pid)
        now = time.monotonic()
        self._next = now + _LEAST_PAUSE
        for tag, reading in self._readings.items():
            reading.due = now + min((now - reading.began) / 10, _LONGEST_PAUSE)
            pids = process_tree.trees(ranks[tag])
            ticks = sum(status.ticks for pid in pids if (status := process_tree.status(pid)))
            # Ranks that have ended take their count with them.
            if pids and ticks >= reading.ticks:
                reading.ticks, reading.after = ticks, now - reading.began
            peaks = (re.search(rb"VmHWM:\s*(\d+)", process_tree.read(pid, "status")) for pid in pids)
            reading.peak_kb = max([reading.peak_kb, *(int(peak[1]) for peak in peaks if peak)])

    def finish(self, tag: int) -> tuple[float, float] | None:
        """Stops sampling a task, and returns its CPU seconds and MB; or None, if there is no sample.

        The CPU seconds are carried on at their rate over the time since the last sample.
        """
        if (reading := self._readings.pop(tag, None)) is None or not reading.after:
            return None
        unseen = min(time.monotonic() - reading.began - reading.after, max(_LEAST_PAUSE, reading.after / 10))
        return reading.ticks / os.sysconf("SC_CLK_TCK") * (1 + unseen / reading.after), reading.peak_kb / 1024
