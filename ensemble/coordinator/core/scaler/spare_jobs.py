"""Ends the jobs that have no work."""

from collections.abc import Mapping

from ensemble.coordinator.core.scaler import forecast
from ensemble.coordinator.core.scaler.backlog import Backlog, Work
from ensemble.coordinator.core.scaler.limits import Hold
from ensemble.coordinator.core.scaler.live_jobs import LiveJobs
from ensemble.coordinator.core.scaler.shares import Shares
from ensemble.coordinator.core.scaler.work_to_come import WorkToCome
from ensemble.coordinator.core.step_context import StepContext
from ensemble.journal.jobs import Job
from ensemble.journal.pools import Closing
from ensemble.journal.records import JobClosing
from ensemble.model.cause import Cause
from ensemble.model.states import QUEUED


class SpareJobs:
    """Records `JobClosing`. A spare job is idle or queued, and has no share of the ready work."""

    def __init__(self, context: StepContext, backlog: Backlog, jobs: LiveJobs, to_come: WorkToCome) -> None:
        self._context, self._backlog, self._jobs, self._to_come = context, backlog, jobs, to_come
        self._queued_since: dict[int, float] = {}
        """Since when each queued job has been spare."""

    def end(self, shares: Shares, holds: Mapping[str, Hold], expects_work: bool) -> None:
        """Closes the spare jobs, unless they may wait for work to come. The `holds` are by pool."""
        jobs, now = self._jobs, self._context.now
        for job in jobs.all:
            if (
                not job.closing
                and jobs.is_behind_another(job)
                and not jobs.suits_any(job, self._backlog.kinds)
            ):
                self._close(job)
        live = [job for job in jobs.all if not (job.closing or jobs.is_behind_another(job))]
        idle = [job for job in live if job.number in jobs.idle_since and not shares.taken.get(job.number)]
        queued = [
            job for job in live if job.state == QUEUED and not (job.is_joined or shares.taken.get(job.number))
        ]
        self._queued_since = {job.number: min(now, self._queued_since.get(job.number, now)) for job in queued}
        if not (spare := idle + queued):
            return
        numbers = {job.number for job in spare}
        others = [job for job in live if job.number not in numbers]
        to_come = {pool: self._to_come.shares([*others, *spare], pool) for pool in set(map(_pool_of, spare))}
        since = jobs.idle_since | self._queued_since
        # Nothing will end and so release other tasks, and what is ready suits none of these jobs.
        is_stuck = bool(shares.ready) and not others and not any(map(jobs.holds_tasks, jobs.all))
        for job in reversed(spare):
            has_no_future = not expects_work and (is_stuck or job.number not in to_come[_pool_of(job)])
            if has_no_future or self._is_in_the_way(job, holds) or (is_stuck and _are_final(holds)):
                self._close(job, self._failure_of(job, shares.ready))
            elif job.state == QUEUED and job.settings and not job.settings.job.submit_from_jobs:
                continue  # There may be no client to submit it again.
            elif jobs.has_come(since[job.number] + jobs.pools.idle_seconds):
                self._close(job, self._failure_of(job, shares.ready))

    def _is_in_the_way(self, job: Job, holds: Mapping[str, Hold]) -> bool:
        """Returns whether a spare job keeps one that has work from being submitted, or from starting."""
        jobs = self._jobs
        if job.is_joined:
            return False
        behind = (each for each in jobs.all if each.size and each.size.after == job.number)
        if any(jobs.suits_any(each, self._backlog.work("free")) for each in behind):
            return True
        if any(each.closing and each.closing.why in ("idle", "unneeded") for each in jobs.all):
            return False  # The end of that one may be enough.
        frees_an_allocation = job.state == QUEUED or not jobs.pools.counts_every_job
        for name, hold in holds.items():
            queue = jobs.new[name].pool.settings.job.queue
            # A refusal does not say which of the user's jobs the site counts.
            is_counted = hold.job is not None or (
                job.settings is not None and job.settings.job.queue == queue
            )
            if (
                (hold.kind == "max_jobs" and job.pool == name)
                or (hold.kind == "site_limit" and is_counted and not hold.is_final)
                or (hold.kind == "max_allocations" and frees_an_allocation)
                or hold.kind == "max_node_hours"
            ):
                return True
        return False

    def _failure_of(self, job: Job, ready: Work) -> Cause | None:
        """Returns the cause for a job that could start none of the tasks which one like it should be able to."""
        new, size = self._jobs.new.get(job.pool), job.size
        if job.has_run_a_task or job.ready is None or job.is_joined or new is None or size is None:
            return None
        least = new.room(size.min_nodes or size.nodes, size.min_minutes or size.minutes)
        suited = (
            kind for kind in ready if kind.count("free") and not kind.is_colocated and least.suits(kind)
        )
        if (kind := next(suited, None)) is None:
            return None
        if kind.seconds > forecast.seconds_left(job, self._context.now):
            remedy = "ask for a longer walltime"
            return Cause("walltime", f"it had too little time left for {kind.example.path}; {remedy}")
        remedy = "check that the queue's nodes are as the machine file describes them"
        return Cause("pilot", f"its nodes could not run {kind.example.path}; {remedy}")

    def _close(self, job: Job, cause: Cause | None = None) -> None:
        why: Closing = "unneeded" if job.state == QUEUED else "idle"
        self._context.record(JobClosing(self._context.now, why, cause, job=job.number))


def _pool_of(job: Job) -> str | None:
    return None if job.is_joined else job.pool


def _are_final(holds: Mapping[str, Hold]) -> bool:
    """Returns whether no pool that has work is going to submit a job."""
    return all(hold.is_final or hold.kind in ("no_work", "enough") for hold in holds.values())
