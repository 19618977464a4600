"""Has jobs give back the nodes that the rest of their work cannot use."""

from typing import NamedTuple

from ensemble.coordinator.core.scaler import forecast
from ensemble.coordinator.core.scaler.backlog import Work
from ensemble.coordinator.core.scaler.live_jobs import LiveJobs
from ensemble.coordinator.core.scaler.room import NewJobs
from ensemble.coordinator.core.scaler.shares import Shares
from ensemble.coordinator.core.scaler.work_to_come import WorkToCome
from ensemble.coordinator.core.step_context import StepContext
from ensemble.journal.jobs import Job
from ensemble.journal.records import JobShrinking

_STEADY_SECONDS, _LONGEST_DELAY = 3, 30
"""Tasks tend to end in waves, and Slurm without an accounting database resizes a job only once."""


class _Intent(NamedTuple):
    nodes: int
    first: float
    """Since when the job has had too many nodes."""
    last: float
    """When that number last fell, or was about to."""


class Tails:
    """Records `JobShrinking`. It lowers an order only once the need has stopped falling, and raises one at once."""

    def __init__(self, context: StepContext, jobs: LiveJobs, to_come: WorkToCome) -> None:
        self._context, self._jobs, self._to_come = context, jobs, to_come
        self._intents: dict[int, _Intent] = {}

    def shrink(self, new: NewJobs, shares: Shares, expects_work: bool) -> None:
        """Orders the pool's jobs to keep only the nodes that their work and the work to come can use."""
        jobs, suits, now = self._jobs, new.room().suits, self._context.now
        # A job that holds no task ends, or is about to get some.
        busy = [job for job in jobs.of_pool(new.pool.name) if job.takes_work and jobs.holds_tasks(job)]
        waiting = [kind.seconds for kind in shares.left_now if suits(kind)]
        in_the_tail = {
            job.number
            for job in (() if expects_work else busy)
            if not waiting or forecast.seconds_left(job, now) < min(waiting)
        }
        later = self._to_come.shares(busy, new.pool.name) if in_the_tail else {}
        for job in busy:
            keeps = nodes = len(job.nodes) - len(job.lost.keys() | job.released.keys())
            if job.number in in_the_tail:
                present = shares.running.get(job.number, Work()) + shares.taken.get(job.number, Work())
                keeps = max(new.nodes_for(present), new.nodes_for(later.get(job.number, Work())))
                keeps = new.nodes_for_each(shares.held.get(job.number, Work()), keeps)
            ordered = min(job.shrinks_to or nodes, nodes)
            if keeps < ordered and not self._is_due(job, keeps, job.number in shares.ending):
                continue
            self._intents.pop(job.number, None)
            if min(keeps, nodes) != ordered:
                self._context.record(JobShrinking(now, keeps if keeps < nodes else 0, job=job.number))

    def _is_due(self, job: Job, nodes: int, has_ending_tasks: bool) -> bool:
        now = self._context.now
        intent = self._intents.get(job.number)
        if intent is None or now < intent.last:
            intent = _Intent(nodes, now, now)
        elif nodes != intent.nodes or has_ending_tasks:
            intent = _Intent(nodes, intent.first, now)
        self._intents[job.number] = intent
        return nodes == 1 or self._jobs.has_come(
            min(intent.last + _STEADY_SECONDS, intent.first + _LONGEST_DELAY)
        )
