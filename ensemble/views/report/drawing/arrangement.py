"""Gives each job its place in the report's timeline: on the axis of time, and among the rows of nodes."""

from bisect import bisect_right
from collections.abc import Sequence
from math import inf
from operator import itemgetter
from typing import NamedTuple

from ensemble.views.spans import JobSpan

_WIDEST_QUEUE = 0.1
_ALL_QUEUES = 0.25
"""Both are shares of the run time. A day in the queue must leave room for an hour's work."""


class Place(NamedTuple):
    shift: float
    """What turns the job's times into those of the axis."""
    row: int
    """That of its first node."""
    is_after_a_gap: bool
    """Whether no job ran right before it."""


class Arrangement:
    """Lays jobs out on an axis that starts at 0.

    Of the times in which no job ran, it shortens those in which one was queued, and leaves out the others.
    Jobs that ran at once get different rows, also where they have shared a node.
    """

    def __init__(
        self, jobs: Sequence[JobSpan], queues: Sequence[tuple[float, float]], may_overlap: bool
    ) -> None:
        self.places: dict[JobSpan, Place] = {}
        self.queue_gaps: list[tuple[float, float]] = []
        """The parts of the axis in which jobs only waited."""
        self.length = 0.0
        self._knots: list[tuple[float, float]] = []
        stretches = _stretches(jobs, may_overlap)
        starts = [stretch[0].started for stretch in stretches]
        ends = [max(job.ended for job in stretch) for stretch in stretches]
        waits = [_wait(queues, *gap) for gap in zip([-inf, *ends], [*starts, inf], strict=True)]
        share = min(_WIDEST_QUEUE, _ALL_QUEUES / max(1, sum(map(bool, waits))))
        widest = share * sum(end - start for start, end in zip(starts, ends, strict=True))
        for number, wait in enumerate(waits):
            if wait:
                begin = self.length
                self._extend(*wait, min(wait[1] - wait[0], widest))
                self.queue_gaps.append((begin, self.length))
            if number < len(stretches):
                self._place(stretches[number], self.length - starts[number])
                self._extend(starts[number], ends[number], ends[number] - starts[number])

    def at(self, time: float) -> float:
        """Returns where a time lies on the axis."""
        position = bisect_right(self._knots, time, key=itemgetter(0))
        if position in (0, len(self._knots)):
            return self.length if position else 0
        (before, left), (after, right) = self._knots[position - 1 : position + 1]
        return left + (right - left) * (time - before) / (after - before)

    def _extend(self, start: float, end: float, width: float) -> None:
        latest = self._knots[-1][0] if self._knots else -inf  # A clock can step back between two jobs.
        self._knots += (max(latest, start), self.length), (max(latest, end), self.length + width)
        self.length += width

    def _place(self, stretch: Sequence[JobSpan], shift: float) -> None:
        running: list[JobSpan] = []
        for job in stretch:
            running = [other for other in running if other.ended > job.started]
            row = 0
            for other in sorted(running, key=lambda other: self.places[other].row):
                if self.places[other].row - row >= rows_of(job):
                    break
                row = self.places[other].row + rows_of(other)
            self.places[job] = Place(shift, row, is_after_a_gap=bool(self.places) and job is stretch[0])
            running.append(job)


def rows_of(job: JobSpan) -> int:
    """Returns how many rows a job takes. One whose nodes never came up has one, for its start-up."""
    return len(job.nodes) or 1


def _stretches(jobs: Sequence[JobSpan], may_overlap: bool) -> list[list[JobSpan]]:
    """Returns the jobs in groups, during each of which one of them always ran."""
    stretches: list[list[JobSpan]] = []
    reached = -inf
    for job in sorted(jobs, key=lambda job: job.started) if may_overlap else jobs:
        if job.started >= reached or not may_overlap:
            stretches.append([])
        stretches[-1].append(job)
        reached = max(reached, job.ended)
    return stretches


def _wait(queues: Sequence[tuple[float, float]], start: float, end: float) -> tuple[float, float] | None:
    """Returns the part of a gap between jobs in which any was queued."""
    parts = [(max(since, start), min(until, end)) for since, until in queues]
    parts = [(since, until) for since, until in parts if since < until]
    return (min(parts)[0], max(until for _, until in parts)) if parts else None
