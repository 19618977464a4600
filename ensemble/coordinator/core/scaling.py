"""Decides which jobs to request, which to end or shrink, and says why no further one is requested.

At each step the work is shared out among the live jobs, by what the scheduler says that each could run. What is left
over calls for new jobs, and a job that gets nothing is spare. The parts are in `scaler`.
"""

from math import inf

from msgspec.structs import replace

from ensemble.coordinator.core.assignment import Assignment
from ensemble.coordinator.core.scaler import forecast
from ensemble.coordinator.core.scaler.backlog import Backlog, Work
from ensemble.coordinator.core.scaler.growth import ENOUGH, NO_WORK, Growth
from ensemble.coordinator.core.scaler.limits import Hold, cause_of
from ensemble.coordinator.core.scaler.live_jobs import LiveJobs
from ensemble.coordinator.core.scaler.shares import Shares
from ensemble.coordinator.core.scaler.spare_jobs import SpareJobs
from ensemble.coordinator.core.scaler.tails import Tails
from ensemble.coordinator.core.scaler.work_to_come import WorkToCome
from ensemble.coordinator.core.step_context import StepContext
from ensemble.journal import records
from ensemble.journal.pools import Pools
from ensemble.journal.records import Record
from ensemble.model.cause import Cause
from ensemble.model.states import RUNNING
from ensemble.text import count

_PAIRS_A_SECOND, _FEW_PAIRS = 5_000, 100
"""The more pairs of a job and a kind of task there are, the less often the work is shared out."""
_SATURATED_PAUSE = 60
"""Little is to be decided while all pools have their most jobs, these are at work, and more than that waits."""
_TASKS_FORESEEN_A_SECOND, _MOST_TASKS_FORESEEN = 2_000, 20_000
"""The forecast goes through the unfinished tasks, so it too is made less often, and for very many not at all."""
_JOB_CHANGES = records.JobEnded, records.NodesReady, records.PoolsDefined


class Scaling:
    """Records `JobRequested`, `JobClosing`, `JobShrinking` and `PoolHeld`. It is built from the state alone."""

    def __init__(self, context: StepContext, assignment: Assignment, session: str, on_failure: str) -> None:
        """`session` is the session's directory."""
        self._context, self._assignment = context, assignment
        self._session, self._on_failure = session, on_failure
        self._backlog = Backlog(context.state, assignment)
        self._decided = self._foreseen = -inf
        self._use(context.state.pools)

    def note(self, record: Record) -> None:
        """Takes note of any record of the session, once that has been applied."""
        self._backlog.note(record)
        if isinstance(record, _JOB_CHANGES):
            self._decided = -inf

    def decide(self, expects_work: bool) -> Cause | None:
        """Brings the jobs in line with the work, of which a script or a user may bring more if it `expects_work`.

        It is called at every step, after the tasks have been assigned. Returns why the session cannot go on, if
        ready work is left that no live job can take and for which none will be requested.
        """
        state, now = self._context.state, self._context.now
        if state.pools is not self._jobs.pools:
            self._use(state.pools)
        jobs, backlog = self._jobs, self._backlog
        backlog.settle()
        jobs.look()
        if (pause := self._pause()) and now >= self._decided and not jobs.has_come(self._decided + pause):
            return None
        self._decided, wait = now, forecast.expected_wait(state.jobs)
        self._foresee(wait)
        shares = Shares(backlog, jobs, wait)
        jobs.note_shares(shares.taken)
        holds = {name: self._growth.grow(new, shares, expects_work) for name, new in jobs.new.items()}
        self._spare_jobs.end(shares, holds, expects_work)
        for name, new in jobs.new.items():
            if not new.pool.settings.job.submit_from_jobs and holds[name] in (NO_WORK, ENOUGH):
                self._growth.request_ahead(new, shares)
            if new.pool.shrink:
                self._tails.shrink(new, shares, expects_work)
            self._announce(name, holds[name])
        return None if jobs.all else _dead_end(shares.ready, holds)

    def _pause(self) -> float:
        """Returns the seconds from one decision to the next, unless a job comes or goes."""
        state, jobs = self._context.state, self._jobs
        if (pairs := len(self._backlog.kinds) * len(jobs.all)) <= _FEW_PAIRS:
            return 0
        is_saturated = (
            self._assignment.ready_count > state.counts[RUNNING] > 0
            and not jobs.idle_since
            and all(hold.kind == "max_jobs" for hold in state.holds.values())
        )
        return max(pairs / _PAIRS_A_SECOND, _SATURATED_PAUSE if is_saturated else 0)

    def _use(self, pools: Pools | None) -> None:
        assert pools is not None, "only such sessions have a coordinator"
        context, backlog = self._context, self._backlog
        self._jobs = jobs = LiveJobs(context, self._assignment, pools)
        to_come = WorkToCome(context, backlog, jobs, self._on_failure)
        self._growth = Growth(context, backlog, jobs, to_come, self._session)
        self._spare_jobs = SpareJobs(context, backlog, jobs, to_come)
        self._tails = Tails(context, jobs, to_come)

    def _foresee(self, wait: float) -> None:
        backlog, now = self._backlog, self._context.now
        if 0 <= now - self._foreseen < len(backlog) / _TASKS_FORESEEN_A_SECOND:
            return
        can_tell = any(kind.seconds and kind.count("running", "ending") for kind in backlog.kinds)
        if can_tell and len(backlog) <= _MOST_TASKS_FORESEEN:
            self._foreseen = now
            backlog.foresee(forecast.changing(self._context.state, backlog.tasks(), now, wait))
        elif any(kind.count("soon", "ending") for kind in backlog.kinds):
            backlog.foresee(())

    def _announce(self, pool: str, hold: Hold) -> None:
        """Records why the pool submits no further job, if that has changed."""
        context, number = self._context, hold.job.number if hold.job else 0
        record = records.PoolHeld(context.now, pool, hold.kind, hold.message, hold.until, number)
        last = context.state.holds.get(pool)
        if hold.until is not None:
            self._jobs.has_come(hold.until)
        if last and replace(last, time=record.time) == record:
            return
        context.record(record)
        if hold.kind in ("backing_off", "paused") and not (
            last and (last.kind, last.job) == (hold.kind, number)
        ):
            subject, when = (
                f"Pool {pool}" if pool else "The session",
                "" if hold.is_final else " for the moment",
            )
            context.record(
                records.Notice(context.now, f"{subject} submits no job{when}: {hold.message}.", "pools")
            )


def _dead_end(ready: Work, holds: dict[str, Hold]) -> Cause | None:
    """Returns why the ready tasks will never run, in a session that has no live job."""
    needed = {name: hold for name, hold in holds.items() if hold not in (NO_WORK, ENOUGH)}
    if not ready or not all(hold.is_final for hold in needed.values()):
        return None
    left = f"no job is left for {count(sum(kind.count('free') for kind in ready), 'task')}"
    if not holds:
        remedy = "continue with `ensemble join` in another job"
        return Cause("walltime", f"{left}: the jobs that had joined the session have ended; {remedy}")
    if not needed:
        remedy = "change the task or the pools, and continue with `ensemble resume`"
        example = next(iter(ready)).example
        return Cause("pilot", f"{left}: no pool has the nodes and the walltime for {example.path}; {remedy}")
    reasons = dict.fromkeys(
        hold.message if hold.kind == "max_allocations" or not name else f"pool {name}: {hold.message}"
        for name, hold in needed.items()
    )
    causes = (cause_of(hold.job) for hold in needed.values() if hold.job)
    cause = next(filter(None, causes), Cause("walltime", ""))
    return replace(cause, message=f"{left}: {'; '.join(reasons)}", topic="")
