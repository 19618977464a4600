"""Requests jobs for the work that the live ones will not take."""

from msgspec.structs import replace

from ensemble.coordinator.core.scaler import sizes
from ensemble.coordinator.core.scaler.backlog import Backlog, Kind, Work
from ensemble.coordinator.core.scaler.limits import Hold, Limits
from ensemble.coordinator.core.scaler.live_jobs import LiveJobs
from ensemble.coordinator.core.scaler.room import NewJobs
from ensemble.coordinator.core.scaler.shares import Shares
from ensemble.coordinator.core.scaler.work_to_come import WorkToCome
from ensemble.coordinator.core.step_context import StepContext
from ensemble.journal.jobs import Job, job_directory
from ensemble.journal.pools import JobSize
from ensemble.journal.records import JobRequested

NO_WORK = Hold("no_work", "no task that it could run is ready")
ENOUGH = Hold("enough", "the jobs that run or are queued can take all its work")


class Growth:
    """Records `JobRequested`."""

    def __init__(
        self, context: StepContext, backlog: Backlog, jobs: LiveJobs, to_come: WorkToCome, session: str
    ) -> None:
        self._context, self._backlog, self._jobs = context, backlog, jobs
        self._to_come, self._session = to_come, session

    def grow(self, new: NewJobs, shares: Shares, expects_work: bool) -> Hold:
        """Requests the jobs that the pool needs and may have. Returns why it requests no further one."""
        jobs, name, suits = self._jobs, new.pool.name, new.room().suits
        while True:
            queued = list(filter(jobs.is_on_its_way, jobs.all))
            own = [job for job in queued if job.pool == name]
            others = [job for job in queued if job.pool != name and not jobs.is_overdue(job)]
            work = shares.left_for(own, others)
            if not any(map(suits, work)):
                is_at_work = any(
                    shares.taken.get(job.number) or jobs.holds_tasks(job) for job in jobs.of_pool(name)
                )
                return ENOUGH if is_at_work or any(map(suits, shares.ready)) else NO_WORK
            if hold := self._request(new, work, expects_work):
                return hold

    def request_ahead(self, new: NewJobs, shares: Shares) -> None:
        """Queues jobs behind the live ones, for a pool whose jobs only a client can submit."""
        jobs, pool, suits = self._jobs, new.pool, new.room().suits
        work = self._backlog.work("running", "ending", "held", "free", "soon", "pending")
        work = Work({kind: number for kind, number in work.items() if suits(kind)})
        # A job starts a task of known duration only if it can finish it.
        if not pool.settings.job.allows_chains or all(
            kind.seconds and not kind.count("pending") for kind in work
        ):
            return

        def has_work(job: Job) -> bool:
            has_a_share = jobs.holds_tasks(job) or shares.taken.get(job.number) or jobs.is_behind_another(job)
            return bool(has_a_share) and not (job.closing or job.is_joined)

        if not jobs.of_pool(pool.name):
            # Its work is yet to come, and may be ready when the latest job of another pool has ended.
            work = Work({kind: number for kind, number in work.items() if not self._is_served(kind)})
            if (
                work
                and not self._has_come_too_early(pool.name)
                and (before := list(filter(has_work, jobs.all)))
            ):
                self._request(new, work, expects_work=False, after=before[-1].number)
        elif any(kind.count("running", "ending", "held", "free") for kind in work):
            while True:
                own = jobs.of_pool(pool.name)
                followed = {job.size.after for job in own if job.size}
                last = next((job for job in own if job.number not in followed and has_work(job)), None)
                if last is None or self._request(new, work, expects_work=False, after=last.number):
                    return

    def _has_come_too_early(self, pool: str) -> bool:
        """Returns whether the pool's latest job was queued ahead, and has started only to find no work."""
        state = self._context.state
        started = (
            job for job in reversed(state.jobs[state.jobs_before :]) if job.pool == pool and job.started
        )
        last = next(started, None)
        return last is not None and bool(last.size and last.size.after) and not last.has_run_a_task

    def _is_served(self, kind: Kind) -> bool:
        return any(
            self._jobs.of_pool(name) and new.room().suits(kind) for name, new in self._jobs.new.items()
        )

    def _request(self, new: NewJobs, work: Work, expects_work: bool, after: int = 0) -> Hold | None:
        """Requests one job for this work, or returns why the pool may not."""
        context, state, pool = self._context, self._context.state, new.pool
        limits = Limits(state, self._jobs.pools, context.now)
        if hold := limits.hold(pool):
            return hold
        node_hours, is_alone = limits.node_hours_left, not self._jobs.of_pool(pool.name)
        # What the live jobs leave unused may yet pay for one of full length.
        may_shorten = all(job.is_joined for job in self._jobs.all)
        if node_hours + 1e-9 < (least := sizes.least_cost(new, work, may_shorten)):
            return limits.over_budget(least)
        if after:
            present = self._backlog.work("running", "ending", "held", "free")
            wanted = sizes.size_for(new, present, self._peak(new, beside=[]), work)
        elif limits.is_last_job(pool):
            # No other job could be had for the work to come.
            peak = None if expects_work else self._peak(new, beside=self._jobs.of_pool(pool.name))
            needs_all = is_alone or limits.allocations_left == 1
            later = self._backlog.work("soon", "pending") if needs_all else Work()
            wanted = sizes.size_for(new, work, peak, later)
        else:
            wanted = sizes.size_for(new, work, Work())
        if (size := sizes.within(node_hours, wanted, new, work, may_shorten)) is None:
            return limits.over_budget(least)
        self._record(pool.name, replace(size, after=after))
        return None

    def _record(self, pool: str, size: JobSize) -> None:
        context, state = self._context, self._context.state
        number = len(state.jobs) + 1
        context.record(
            JobRequested(context.now, number, job_directory(number), None, self._session, pool, size)
        )
        self._jobs.all.append(state.jobs[-1])

    def _peak(self, new: NewJobs, beside: list[Job]) -> Work | None:
        """Returns the most of the pool's work that can be ready at once, less what those jobs hold. None if unknown."""
        if not any(map(new.room().suits, self._backlog.work("soon", "pending"))):
            return Work()
        if (peak := self._to_come.peak(new)) is None:
            return None
        for job in beside:
            if not job.closing and (room := self._jobs.room_in(job)):
                room.take(peak)
        return peak
