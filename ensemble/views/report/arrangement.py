"""Gives each job its place in the report's timeline: on the axis of time, and among the rows of nodes."""

from collections.abc import Sequence
from typing import NamedTuple

from ensemble.views.spans import JobSpan


class Place(NamedTuple):
    shift: float
    """What turns the job's times into those of the axis."""
    row: int
    """That of its first node."""
    is_after_a_gap: bool
    """Whether the axis leaves out some time right before it."""


def arrange(jobs: Sequence[JobSpan], may_overlap: bool) -> dict[JobSpan, Place]:
    """Returns the places on an axis that starts at 0, and leaves out the times in which no job ran.

    Jobs that ran at once get different rows, also where they have shared a node.
    """
    places: dict[JobSpan, Place] = {}
    running: list[JobSpan] = []
    shift = length = 0.0
    for job in sorted(jobs, key=lambda job: job.started) if may_overlap else jobs:
        running = [other for other in running if may_overlap and other.ended > job.started]
        if not running:
            shift = length - job.started
        row = 0
        for other in sorted(running, key=lambda other: places[other].row):
            if places[other].row - row >= rows_of(job):
                break
            row = places[other].row + rows_of(other)
        places[job] = Place(shift, row, is_after_a_gap=bool(places) and not running)
        running.append(job)
        length = max(length, job.ended + shift)
    return places


def rows_of(job: JobSpan) -> int:
    """Returns how many rows a job takes. One whose nodes never came up has one, for its start-up."""
    return len(job.nodes) or 1
