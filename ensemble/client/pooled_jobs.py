"""Does a client's part for a session with pools: it submits where pilots cannot, and coordinates while none does."""

import contextlib
import threading
from collections.abc import Callable

from ensemble import standby
from ensemble.batch.base import BatchError
from ensemble.coordinator.core.events import StopRequested
from ensemble.coordinator.role import Role
from ensemble.exceptions import EnTKError, Refused
from ensemble.journal.jobs import Job
from ensemble.model.cause import Cause
from ensemble.session import lifecycle, liveness
from ensemble.session.batch_duties import BatchDuties
from ensemble.session.job_statuses import UNCLAIMED
from ensemble.session.monitor import Monitor
from ensemble.text import duration

_CANCEL_SECONDS = 90
_PATIENCE_SECONDS = 25
"""How long a cancel is left to the pilots, before the batch system is told to end all jobs."""
_SETTLING_SECONDS = 3
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.3


class PooledJobs:
    """Acts on the state of a monitor, which it keeps up to date."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor, self._journal, self._state = monitor, monitor.journal, monitor.state
        self._session, self._host = monitor.session, monitor.session.host
        self._role = Role(self._journal)
        self._submits, self._is_starter = True, False
        self._duties = BatchDuties(self._session, self._state, self._may_submit, statuses=monitor.statuses)

    def attend(self) -> bool:
        """Does what is due, and returns whether there was anything. Raises `OSError`."""
        has_acted = self._coordinate()
        return self._duties.attend() or has_acted

    def start(self) -> None:
        """Submits the first jobs of a session that this process has made ready.

        If the site refuses one, it withdraws the others, and raises `Refused`.
        """
        standby.dismiss()  # It is for a sole job. These are told apart by their commands.
        first, self._is_starter = len(self._state.jobs), True
        self.settle()
        # A pilot that has started meanwhile may have been refused only because it is in a job.
        own = (job for job in self._state.jobs[first:] if job.number in self._duties.claimed)
        if refused := next((job for job in own if job.refusal == "other"), None):
            assert refused.cause is not None, "a refusal has one"
            error = Refused(f"pools.{refused.pool}: " * bool(refused.pool) + refused.cause.message)
            self.give_up(error)
            # A new session is removed next, and a pilot that is still clearing up would write into it again.
            with contextlib.suppress(Refused, OSError):
                self.await_the_end(threading.Event(), _PATIENCE_SECONDS)
            raise error

    def settle(self) -> None:
        """Attends until the jobs that are needed now are in the queue, so that this process can leave."""
        with contextlib.suppress(OSError):
            while self.attend() and not self._is_in_other_hands():
                pass
            # A pilot may be coordinating that cannot submit what it is about to request.
            if any(job.settings and not job.settings.job.submit_from_jobs for job in self._state.live_jobs):
                self._until(lambda: False, _SETTLING_SECONDS if self._is_in_other_hands() else 0)
        if self._role.is_held:
            self._journal.update_summary()

    def give_up(self, error: BaseException) -> None:
        """Ends the session, since its jobs could not be started."""
        cause = Cause(
            "pilot", f"the jobs could not be submitted: {str(error) or 'the client was interrupted'}"
        )
        self._role.tell(StopRequested(cause))
        with contextlib.suppress(EnTKError):
            self.await_cancellation(cause, lambda: False)

    def await_cancellation(self, cause: Cause, hurry: Callable[[], bool]) -> None:
        """Sees a stop through that has been asked for: until the session has ended, or `hurry()` is true."""

        def is_over() -> bool:
            return self._state.ended is not None or hurry()

        self._submits = False
        try:
            self._until(is_over, _PATIENCE_SECONDS)
            if self._state.ended is None:
                self._duties.cancel_all()
                self._until(is_over, _CANCEL_SECONDS)
        except BatchError as error:
            raise EnTKError(f"a job could not be canceled: {error}. Try `ensemble cancel` again.") from None
        finally:
            self._submits = True
        if not is_over():  # The request may not have been written.
            self._monitor.poll(at_once=True)
            with contextlib.suppress(OSError):
                lifecycle.close_dead_job(self._monitor, may_go_on=False, cause=cause)

    def await_the_pilots(self, stop: threading.Event, seconds: float) -> None:
        """Waits a little for the pilots of an ended session, which clear up after they have recorded their ends."""
        self._role.leave()
        deadline, pause = self._host.monotonic() + seconds, 0.005
        for job in self._monitor.statuses.lingering():
            files = self._session.job_files(job.directory)
            while not (files.has_finished() or self._monitor.statuses.of(job).has_ended):
                if self._host.wait(stop, pause := min(1.2 * pause, 0.1)) or self._host.monotonic() > deadline:
                    return
                if pause == 0.1:  # It is not about to end, so it may have been killed.
                    self._monitor.statuses.poll(job)

    def await_the_end(self, stop: threading.Event, seconds: float) -> bool:
        """Waits until all jobs are gone, and ends the session if nobody has. Returns False if it goes on."""
        monitor, jobs = self._monitor, len(self._state.jobs)
        deadline, pause = self._host.monotonic() + seconds, _SHORTEST_PAUSE
        self._role.leave()
        duties = BatchDuties(self._session, self._state, lambda job: False, statuses=monitor.statuses)
        while True:
            self._journal.read_all()
            monitor.poll(at_once=True)
            if len(self._state.jobs) != jobs or not self._state.pools:
                return False
            lifecycle.close_dead_job(monitor, may_go_on=False)
            if self._state.ended is not None and monitor.liveness.is_gone:
                return len(self._state.jobs) == jobs
            duties.attend()  # It gives back a job that has lost its pilot's node.
            if self._host.monotonic() > deadline:
                raise Refused(
                    f"{self._session.name}: after {duration(seconds)} there is no word that all its jobs have ended, "
                    "and their tasks must not run twice. Try again later, on the host where it was started."
                )
            if self._host.wait(stop, pause := min(1.5 * pause, 5)):
                raise KeyboardInterrupt

    def _coordinate(self) -> bool:
        self._journal.read()
        has_committed = self._role.attend()
        self._journal.read()
        return has_committed

    def _is_in_other_hands(self) -> bool:
        """Returns whether a pilot coordinates, and no job is left for this process to submit."""
        statuses = self._monitor.statuses
        is_open = (
            job.handle is None and statuses.of(job).status == UNCLAIMED for job in self._state.live_jobs
        )
        return not (self._role.is_held or any(is_open))

    def _may_submit(self, job: Job) -> bool:
        # A refusal in a job that merely joins, or in a task that submits, would count against the pool.
        is_barred = job.settings and not job.settings.job.submit_from_jobs and not self._is_starter
        if is_barred and self._host.enclosing_job():
            return False
        return self._submits and liveness.original_of_copy(self._session, job) is None

    def _until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline, pause = self._host.monotonic() + seconds, _SHORTEST_PAUSE
        while not condition() and self._host.monotonic() < deadline:
            has_acted = False
            with contextlib.suppress(OSError):
                has_acted = self.attend()
            if not has_acted:
                self._host.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE))
