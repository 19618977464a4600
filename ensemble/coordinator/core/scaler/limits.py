"""Says what keeps a pool from submitting a job, in words for the user."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from ensemble.coordinator.core.scaler.forecast import time_in
from ensemble.coordinator.core.scaler.setbacks import Setback, setback_of
from ensemble.journal import node_hours
from ensemble.journal.jobs import Job
from ensemble.journal.pools import HoldKind, Pool, Pools
from ensemble.journal.state import SessionState
from ensemble.model.cause import Cause
from ensemble.text import count, duration


class Hold(NamedTuple):
    """Holds why a pool submits no job."""

    kind: HoldKind
    message: str
    until: float | None = None
    job: Job | None = None
    """The one whose end has led to this."""
    is_final: bool = False
    """Whether it lasts when no job is live any more."""


class Limits:
    """Applies the user's and the site's limits to the jobs of a session, as they are at one moment."""

    def __init__(self, state: SessionState, pools: Pools, now: float) -> None:
        self._state, self._pools, self._now = state, pools, now
        self._jobs = [job for job in state.jobs[state.jobs_before :] if not job.is_joined]
        self._live = [job for job in state.live_jobs if not job.is_joined]
        self._counted = [job for job in self._jobs if _is_an_allocation(job, pools)]

    def hold(self, pool: Pool) -> Hold | None:
        """Returns what keeps the pool from a further job of any size."""
        own, request = [job for job in self._jobs if job.pool == pool.name], pool.settings.job
        last_end = max(
            (job.jobs_at_end for job in self._state.jobs if job.handle and not job.refusal), default=0
        )
        setback = setback_of(own, last_end)
        if setback and setback.kind == "paused":
            return _paused(setback)
        if not request.allows_chains and (first := next(filter(_is_used_up, own), None)):
            message = (
                f"{_queue(pool)} does not allow one job to follow another by itself; "
                "continue with `ensemble resume`, or choose another queue"
            )
            return Hold("site_limit", message, job=first, is_final=True)
        if sum(job.pool == pool.name for job in self._live) >= pool.max_jobs:
            return Hold("max_jobs", f"it has its max_jobs of {pool.max_jobs:,}; raise that for more at once")
        if not self.allocations_left:
            return self._out_of_allocations()
        if 0 < request.max_submitted <= len(self.in_queue_of(pool)):
            jobs = count(request.max_submitted, "job")
            return Hold(
                "site_limit", f"{_queue(pool)} allows a user {jobs}; the next follows when one has ended"
            )
        return self._after(setback, own) if setback else None

    def is_last_job(self, pool: Pool) -> bool:
        """Returns whether no other job of the pool could be submitted beside its next."""
        request = pool.settings.job
        return (
            sum(job.pool == pool.name for job in self._live) + 1 >= pool.max_jobs
            or self.allocations_left == 1
            or 0 < request.max_submitted <= len(self.in_queue_of(pool)) + 1
        )

    def in_queue_of(self, pool: Pool) -> list[Job]:
        queue = pool.settings.job.queue
        return [job for job in self._live if job.settings and job.settings.job.queue == queue]

    @property
    def allocations_left(self) -> float:
        return max(0, (self._pools.max_allocations or inf) - len(self._counted))

    @property
    def node_hours_left(self) -> float:
        budget = self._pools.max_node_hours
        return budget - node_hours.committed(self._state.jobs, self._now) if budget else inf

    def over_budget(self, smallest: float) -> Hold:
        """Returns the hold of a pool whose smallest useful job costs so many node hours."""
        message = f"the smallest useful job can cost {smallest:.3g} node hours, and of max_node_hours "
        message += f"({self._pools.max_node_hours:g}) "
        if self._live:
            message += "too little is left beside what the live jobs can cost; raise it for more at once"
        else:
            message += f"{max(0, self.node_hours_left):.3g} are left; raise it in the script, or in the file "
            message += "for `ensemble resume --update FILE`"
        return Hold("max_node_hours", message, is_final=True)

    def _out_of_allocations(self) -> Hold:
        message = f"the session has had its max_allocations of {self._pools.max_allocations:,}"
        ended = [job for job in self._counted if job.cause]
        last = max(ended, key=lambda job: job.jobs_at_end, default=None)
        if last:
            message += f" ({_how_it_ended(last)})"
        could_not_start = last and last.cause and last.cause.kind == "pilot" and not last.has_run_a_task
        remedy = "fix the cause of that failure, and" if could_not_start else "raise that, or"
        return Hold(
            "max_allocations", f"{message}; {remedy} continue with `ensemble resume`", None, last, True
        )

    def _after(self, setback: Setback, own: Sequence[Job]) -> Hold | None:
        """Returns the hold for the pause after a setback, and then while one job tries whether it is over."""
        job, is_limit = setback.job, setback.kind == "site_limit"
        if is_limit:
            message = "the site's limit on a user's jobs is reached; it keeps trying, and at once when a job has ended"
        else:
            message = f"{_how_it_ended(job)}; it tries again after {duration(setback.seconds)}"
        if any(
            each.number > job.jobs_at_end and each.ended is None and not (is_limit and each.handle)
            for each in own
        ):
            if not is_limit:
                message = f"{_how_it_ended(job)}; other jobs wait until the next one has run a task"
            return Hold(setback.kind, message, job=job)
        assert job.ended is not None, "it has been refused, or has failed"
        # The end may have been recorded by a clock that is ahead of this one.
        until = min(job.ended, self._now) + setback.seconds
        if (held := self._state.holds.get(job.pool)) and held.job == job.number and held.until is not None:
            until = min(until, held.until)
        return Hold(setback.kind, message, until, job) if self._now < until else None


def _is_an_allocation(job: Job, pools: Pools) -> bool:
    why = job.closing.why if job.closing else None
    never_submitted = job.ended is not None and job.handle is None and job.started is None
    if job.refusal or why == "unneeded" or never_submitted:
        return False
    cause = cause_of(job)
    return pools.counts_every_job or not (why == "idle" or (cause and cause.kind == "preempted"))


def _is_used_up(job: Job) -> bool:
    """Returns whether the job has been stopped or has run short of time, so that a further one would continue it."""
    if not job.has_run_a_task or (job.ended is None and job.closing is None):
        return False
    if not (job.closing and job.closing.why == "idle"):
        return True
    # A job also ends idle when the tasks that are left are too long for the rest of its time.
    last = time_in(job, job.closing.time)
    return job.deadline is not None and job.started is not None and job.deadline - last < last - job.started


def _paused(setback: Setback) -> Hold:
    message = f"it is paused after {count(setback.times, 'failure')} in a row: {_how_it_ended(setback.job)}"
    return Hold(
        "paused", f"{message}. Fix that, and continue with `ensemble resume`", None, setback.job, True
    )


def cause_of(job: Job) -> Cause | None:
    return job.cause or (job.closing.cause if job.closing else None)


def _how_it_ended(job: Job) -> str:
    cause = cause_of(job)
    why = f": {cause.message.rstrip('.')}" if cause else ""
    if job.refusal or job.id is None:
        return f"a job could not be submitted{why}"
    return f"job {job.id} has ended{why}"


def _queue(pool: Pool) -> str:
    return f"the queue {pool.settings.job.queue}" if pool.settings.job.queue else "the site"
