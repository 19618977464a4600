"""Works out the node hours that a session's jobs have used, and the most that they can come to."""

from collections.abc import Iterable

from ensemble.journal.jobs import Job
from ensemble.journal.pools import JobSize
from ensemble.model.job import closing_seconds

_LONGEST_FAILED_SETUP = 600
"""The most seconds that are counted for a job that has failed before its pilot started. Nobody saw it begin."""


def greatest_cost(size: JobSize) -> float:
    """Returns the node hours of such a job if it gets all that it asks for. They are 0 without a time limit."""
    return size.nodes * size.node_share * (size.minutes or 0) / 60


def used_by(job: Job, now: float) -> float:
    """Returns the node hours that a job has held, from before its pilot started until its end, or `now`."""
    if job.started is None:
        return nodes_held(job) * _share(job) * _seconds_without_pilot(job) / 3600
    return _cost_until(job, held_until(job, now))


def held_until(job: Job, now: float) -> float:
    """Returns when a job whose pilot has started has ended, or `now`, as nearly as may be by the job's own clock."""
    assert job.started is not None, "its pilot has started"
    end = now if job.ended is None else job.ended
    # That time may be by another clock than the job's own.
    end = max(end, job.heard.latest if job.heard else job.started)
    return min(end, _latest_end(job) or end)


def most_for(job: Job, now: float) -> float:
    """Returns the node hours that a budget has to allow for a job, be it queued, running or over."""
    if job.started is None:
        return greatest_cost(job.size) if job.size and job.ended is None else used_by(job, now)
    latest = _latest_end(job)
    return _cost_until(job, latest) if latest and job.ended is None else used_by(job, now)


def used(jobs: Iterable[Job], now: float) -> float:
    """Returns the node hours that count against `max_node_hours` so far. Jobs that have joined do not."""
    return sum(used_by(job, now) for job in jobs if not job.is_joined)


def committed(jobs: Iterable[Job], now: float) -> float:
    """Returns what `used` can come to without a further job."""
    return sum(most_for(job, now) for job in jobs if not job.is_joined)


def _cost_until(job: Job, end: float) -> float:
    assert job.started is not None, "its pilot has started"
    begin = job.started - job.setup_seconds

    def seconds_until(time: float) -> float:
        suspended = sum(max(0, min(until or time, time) - since) for since, until in job.suspensions)
        return max(0, time - begin - suspended)

    kept = max(0, nodes_held(job) - len(job.released)) * seconds_until(end)
    released = sum(seconds_until(min(time, end)) for time in job.released.values())
    return (kept + released) * _share(job) / 3600


def _latest_end(job: Job) -> float | None:
    """Returns when the batch system ends a job whose pilot has started, if the job has asked for a time limit."""
    if job.started is None or not (job.size and job.size.minutes):
        return None
    if job.deadline is None:
        return job.started - job.setup_seconds + 60 * job.size.minutes
    asked = job.started - job.setup_seconds + 60 * job.size.minutes
    # It may have got less than it asked for, or have been extended since.
    return max(job.deadline, min(asked, job.deadline + closing_seconds(60 * job.size.minutes)))


def _seconds_without_pilot(job: Job) -> float:
    if job.ended is None or job.handle is None or job.refusal or job.closing:
        return 0
    if job.cause is None or job.cause.kind == "canceled":
        return 0
    limit = 60 * job.size.minutes if job.size and job.size.minutes else _LONGEST_FAILED_SETUP
    if job.cause.kind == "walltime":
        return limit
    return min(max(1, job.ended - job.submitted), limit, _LONGEST_FAILED_SETUP)


def nodes_held(job: Job) -> int:
    """Returns the nodes that a job has got. One that has never come up is paid for too."""
    if job.size and not (job.size.min_nodes and job.nodes):
        return job.size.nodes
    return len(job.nodes) or (job.handle.nodes if job.handle else 0)


def _share(job: Job) -> float:
    return job.size.node_share if job.size else 1
