"""Divides the idle time of a job's nodes by its reason.

At each moment, the tasks that have yet to start claim the idle part of the job, each no more than it would fill.
Those that are nearest to starting claim first. What none of them would fill is the tail.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import inf
from operator import itemgetter
from typing import Any, Literal

from ensemble.model.shape import Shape
from ensemble.views.report.findings.backlog import Need, Steps
from ensemble.views.report.findings.job_room import JobRoom
from ensemble.views.spans import AttemptSpan, JobSpan

Reason = Literal[
    "launcher_cap", "packing", "max_running", "walltime", "staging", "retry_pause", "dependencies",
    "tail", "no_tasks", "lost", "unknown",
]  # fmt: skip
_CLAIMS: tuple[Reason, ...] = ("packing", "max_running", "walltime", "staging", "retry_pause", "dependencies")
_Event = tuple[float, Literal["attempt", "claim", "capped", "node", "closing", "end"], Any, Any]
"""A time, what changes then, and which one and how."""


@dataclass
class Idle:
    """Holds the idle node seconds of one job after its start-up. They add up to those of its account."""

    seconds: defaultdict[Reason, float] = field(default_factory=lambda: defaultdict(float))
    most_nodes: int = 0
    """The most nodes that have had a task at once."""


def divide(job: JobSpan, attempts: Sequence[AttemptSpan], backlog: Sequence[tuple[Need, Steps]]) -> Idle:
    idle, room = Idle(), JobRoom(job)
    if job.absent_nodes:
        reason: Reason = "lost" if job.nodes else "unknown"
        idle.seconds[reason] += job.absent_nodes * job.seconds(job.ready, job.ended)
    if job.nodes:
        events: list[_Event] = [*_of_the_job(job, attempts), *_of_the_backlog(job, room, backlog)]
        events.sort(key=itemgetter(0))
        _walk(job, room, events, idle)
    for reason in idle.seconds:
        idle.seconds[reason] *= job.node_share
    return idle


def _of_the_job(job: JobSpan, attempts: Sequence[AttemptSpan]) -> Iterator[_Event]:
    for span in attempts:
        yield span.started, "attempt", span, 1
        yield span.ended, "attempt", span, -1
    yield from ((min(time, job.ended), "node", name, "lost") for name, time in job.job.lost.items())
    yield from ((job.end_of(name), "node", name, "released") for name in job.job.released)
    if job.job.closing:
        yield min(job.job.closing.time, job.ended), "closing", None, None
    yield job.ended, "end", None, None


def _of_the_backlog(job: JobSpan, room: JobRoom, backlog: Sequence[tuple[Need, Steps]]) -> Iterator[_Event]:
    for need, steps in backlog:
        if not (job.job.may_take(need.pool) and any(_changes(steps, job.ready, job.ended))):
            continue
        if not (worth := room.worth(need.shape)):
            continue
        if need.standing != "ready":
            for time, more in _changes(steps, job.ready, job.ended):
                yield time, "claim", need.standing, more * worth
            continue
        too_late = min(max((job.job.deadline or inf) - need.seconds, job.ready), job.ended)
        has_cap = room.has_cap_on(need.shape)
        for time, more in _changes(steps, job.ready, too_late):
            yield time, "claim", "packing", more * worth
            if has_cap:
                yield time, "capped", need.shape, more
        for time, more in _changes(steps, too_late, job.ended):
            yield time, "claim", "walltime", more * worth


def _changes(steps: Steps, start: float, end: float) -> Iterator[tuple[float, int]]:
    """Yields the changes of a number as if it were 0 before `start` and after `end`."""
    number = 0
    for position in range(bisect_right(steps, start, key=itemgetter(0)) - 1, len(steps)):
        time, new = steps[position]
        if max(time, start) >= end:
            break
        if new != number:
            yield max(time, start), new - number
            number = new
    if number:
        yield end, -number


def _walk(job: JobSpan, room: JobRoom, events: Sequence[_Event], idle: Idle) -> None:
    seconds, claims = idle.seconds, dict.fromkeys(_CLAIMS, 0.0)
    capped: dict[Shape, int] = {}
    since, is_closing = job.ready, False
    for time, what, which, how in events:
        if time > since:
            length, since = job.seconds(since, time), time
            idle.most_nodes = max(idle.most_nodes, room.nodes_in_use)
            if room.idle["lost"] > 1e-9:
                seconds["lost"] += room.idle["lost"] * length
            if (left := room.idle["live"]) > 1e-9:
                kept = room.kept_by_caps(capped) if capped and not is_closing else 0
                if kept:
                    seconds["launcher_cap"] += kept * length
                    left -= kept
                for reason, claim in () if is_closing else claims.items():
                    if claim > 1e-7 and (part := min(left, claim - kept * (reason == "packing"))) > 1e-9:
                        seconds[reason] += part * length
                        left -= part
                if left > 1e-9:
                    seconds["tail" if room.attempts else _of_an_empty_job(claims, is_closing)] += (
                        left * length
                    )
        if what == "attempt":
            room.add(which, how)
        elif what == "claim":
            claims[which] += how
        elif what == "capped":
            capped[which] = capped.get(which, 0) + how
            if not capped[which]:
                del capped[which]
        elif what == "node":
            room.give_up(which, how)
        elif what == "closing":
            is_closing = True


def _of_an_empty_job(claims: dict[Reason, float], is_closing: bool) -> Reason:
    """Returns what a job waits for while nothing runs in it, which no tail can explain."""
    waiting = (reason for reason, claim in claims.items() if claim > 1e-7)
    return "no_tasks" if is_closing else next(waiting, "no_tasks")
