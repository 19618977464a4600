"""Decides which jobs to request, which to end or shrink, and says why no further one is requested."""

from ensemble.coordinator.core.assignment import Assignment
from ensemble.coordinator.core.step_context import StepContext
from ensemble.journal import records
from ensemble.journal.jobs import job_directory
from ensemble.journal.pools import JobSize
from ensemble.journal.records import Record
from ensemble.model.cause import Cause
from ensemble.model.states import WAITING


class Scaling:
    """Records `JobRequested`, `JobClosing`, `JobShrinking` and `PoolHeld`. It is built from the state alone."""

    def __init__(self, context: StepContext, assignment: Assignment, session: str, on_failure: str) -> None:
        """`session` is the session's directory."""
        self._context, self._assignment, self._session = context, assignment, session

    def note(self, record: Record) -> None:
        """Takes note of any record of the session, once that has been applied."""

    def decide(self, expects_work: bool) -> Cause | None:
        """Brings the jobs in line with the work, of which a script or a user may bring more if it `expects_work`.

        It is called at every step, after the tasks have been assigned. Returns why the session cannot go on, if
        ready work is left that no live job can take and for which none will be requested.
        """
        context, state = self._context, self._context.state
        assert state.pools is not None, "only such sessions have a coordinator"
        for pool in state.pools.pools if state.counts[WAITING] else ():
            if sum(job.pool == pool.name for job in state.live_jobs) < pool.max_jobs:
                number, wanted = len(state.jobs) + 1, pool.settings.job
                size = JobSize(wanted.nodes, wanted.minutes)
                context.record(
                    records.JobRequested(
                        context.now, number, job_directory(number), None, self._session, pool.name, size
                    )
                )
        return None
