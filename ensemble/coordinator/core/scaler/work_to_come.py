"""Finds how much of the work that is not ready yet can run at once, and which jobs that needs."""

from collections.abc import Sequence

from ensemble.coordinator.core.scaler.backlog import Backlog, Work
from ensemble.coordinator.core.scaler.live_jobs import LiveJobs
from ensemble.coordinator.core.scaler.room import NewJobs
from ensemble.coordinator.core.step_context import StepContext
from ensemble.journal.jobs import Job
from ensemble.journal.task_state import TaskState
from ensemble.session import sizing

_TASKS_A_SECOND = 2_000
"""Finding a peak takes a walk over the workflow. The larger that is, the longer the answer is kept."""


class WorkToCome:
    """Answers by the widest stage or step of the graph that is left."""

    def __init__(self, context: StepContext, backlog: Backlog, jobs: LiveJobs, on_failure: str) -> None:
        self._context, self._backlog, self._jobs, self._on_failure = context, backlog, jobs, on_failure
        self._peaks: dict[str, tuple[float, int, Work | None]] = {}
        """By pool: when its peak was found, how many records had been applied, and that peak."""

    def peak(self, new: NewJobs) -> Work | None:
        """Returns the most tasks that suit the pool and can run at once. None if that is not known."""
        state, suits = self._context.state, new.room().suits

        def is_suited(task: TaskState) -> bool:
            return (kind := self._backlog.kind_of(task)) is not None and suits(kind)

        tasks = sizing.peak_of(state, self._on_failure, new.pool.node, is_suited)
        return None if tasks is None else Work(filter(None, map(self._backlog.kind_of, tasks)))

    def shares(self, jobs: Sequence[Job], pool: str | None) -> dict[int, Work]:
        """Returns by job what it would run at the pool's peak, the first served first. None stands for any pool.

        It is empty if no pending task suits the pool.
        """
        backlog, new = self._backlog, None if pool is None else self._jobs.new.get(pool)
        pending = Work(filter(new.room().suits if new else None, backlog.work("soon", "pending")))
        if not pending:
            return {}
        work = self._recent_peak(new) if new else None
        if work is None:
            work = backlog.work("running", "ending", "held", "free", "soon", "pending")
        # A task off the peak may be one that only few of the jobs can run.
        work = work | pending
        rooms = ((job.number, self._jobs.room_in(job)) for job in jobs)
        found = ((number, room, room.take(work)) for number, room in rooms if room)
        return {number: taken for number, room, taken in found if taken and any(map(room.suits, pending))}

    def _recent_peak(self, new: NewJobs) -> Work | None:
        state, now = self._context.state, self._context.now
        if kept := self._peaks.get(new.pool.name):
            time, applied, peak = kept
            due = time + len(state.tasks) // _TASKS_A_SECOND
            if applied == state.applied or (time <= now and not self._jobs.has_come(due)):
                return peak
        peak = self.peak(new)
        self._peaks[new.pool.name] = now, state.applied, peak
        return peak
