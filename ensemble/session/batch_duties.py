"""Does with the batch system what the journal of a session with pools asks for: submits, cancels, and confirms ends.

Any number of processes may do that at once. They only leave signs, which the coordinator turns into records.
"""

import contextlib
from collections.abc import Callable

from msgspec.structs import replace

from ensemble.batch.base import BatchError, JobRefused
from ensemble.exceptions import Refused
from ensemble.journal.jobs import Job
from ensemble.journal.state import SessionState
from ensemble.model.cause import Cause
from ensemble.model.job import JobHandle, JobRequest
from ensemble.session import liveness, submission
from ensemble.session.directory import Session
from ensemble.session.job_signs import GIVEN_UP, GONE, SUBMITTED, Gone, JobSigns
from ensemble.session.job_statuses import UNCLAIMED, JobStatuses

_CLOSING_SECONDS = 25
"""How long a pilot gets to end its job by itself, once it has been told to."""
_SILENT_SECONDS = 900
"""How long a running job may give no sign of life. A shared file system can stand still for minutes."""
_SILENCE_LOOK_SECONDS = 60
_CANCEL_AGAIN_SECONDS = 10
_UNNEEDED = Cause("canceled", "the job was no longer needed")


class BatchDuties:
    """Acts on a `state` that its caller keeps up to date, perhaps in another thread."""

    def __init__(
        self,
        session: Session,
        state: SessionState,
        may_submit: Callable[[Job], bool] = lambda job: True,
        own_job: int = 0,
        statuses: JobStatuses | None = None,
    ) -> None:
        """`own_job` is the number of the job that this process is the pilot of."""
        self.statuses = statuses or JobStatuses(session, state)
        self.may_submit = may_submit
        self._session, self._host, self._state, self._own_job = session, session.host, state, own_job
        self._submitted: dict[int, JobHandle] = {}
        """The jobs that this process has submitted, until the journal has their ids."""
        self.claimed: set[int] = set()
        """The jobs whose submission has fallen to this process."""
        self._unsent: dict[int, JobHandle | Gone] = {}
        """The outcomes of submissions that could not be written yet."""
        self._closing_since: dict[int, float] = {}
        self._canceled_at: dict[int, float] = {}
        self._signs_of_life: dict[int, tuple[float, float, float]] = {}
        """For each job its last sign, when that was first seen, and when it was last looked at."""

    def attend(self) -> bool:
        """Does what is due, and returns whether it has left a sign."""
        has_acted = False
        for job in self._state.live_jobs:
            # The session may have been resumed without pools since the caller looked.
            if job.number != self._own_job and job.size:
                with contextlib.suppress(OSError, BatchError):  # It is tried again at the next call.
                    has_acted |= self._attend_to(job)
        for number, handle in list(self._submitted.items()):
            job = self._state.jobs[number - 1]
            with contextlib.suppress(BatchError):
                if job.started is None and job.ended is not None:  # It may have been given up meanwhile.
                    self._host.systems[handle.system].cancel(handle)
                if job.handle or job.ended is not None:
                    del self._submitted[number]
        return has_acted

    def cancel_all(self) -> None:
        """Has the batch system end each job at once, but for those that are the user's own. Raises `BatchError`."""
        problem = None
        for job in self._state.live_jobs:
            try:
                self.statuses.poll(job, at_once=job.handle is None)
                if (handle := self.statuses.handle_of(job)) and not job.is_joined:
                    self._host.systems[handle.system].cancel(handle)
            except BatchError as error:
                problem = error
        if problem:
            raise problem

    def _attend_to(self, job: Job) -> bool:
        if outcome := self._unsent.get(job.number):
            JobSigns(self._session, job).leave(outcome)
            del self._unsent[job.number]
            return True
        is_fresh = self.statuses.poll(job)
        answer, handle = self.statuses.of(job), self.statuses.handle_of(job)
        if answer.status == UNCLAIMED:
            return self._submit_or_drop(job)
        if (
            is_fresh
            and handle
            and not job.handle
            and SUBMITTED not in (signs := JobSigns(self._session, job)).names
        ):
            signs.leave(handle)  # It has been found by its mark.
            return True
        if answer.is_gone:
            return self._confirm_end(job, handle) if is_fresh or handle else False
        if handle is None:
            return job.closing is not None and self._has_had_its_time(job) and self._give_up(job)
        if job.closing and job.started is None:
            # It never gets a task, so there is no need to wait until it has left.
            if not job.is_joined:
                self._host.systems[handle.system].cancel(handle)
            return self._leave_gone(job, job.closing.cause or _UNNEEDED)
        if answer.status and answer.status.has_lost_its_script:
            self._cancel_as_lost(job, handle)
        elif job.closing and job.closing.why != "own":
            is_suspended = bool(answer.status and answer.status.is_suspended)
            if self._has_had_its_time(job) or is_suspended:
                self._cancel(job, handle)
        elif job.ready and self._is_silent(job):
            self._cancel_as_lost(job, handle)
        return False

    def _has_had_its_time(self, job: Job) -> bool:
        """Returns whether a job that is closing has been so for too long, counted from the first call."""
        now = self._host.monotonic()
        return now > self._closing_since.setdefault(job.number, now) + _CLOSING_SECONDS

    def _give_up(self, job: Job) -> bool:
        """Ends a closing job whose submitter is slow, or may have died. It never gets a task."""
        assert job.closing is not None, "the caller has asked"
        if not job.is_joined and (found := submission.find(self._session, job)):
            self._host.systems[found.system].cancel(found)
        return self._leave_gone(job, job.closing.cause or _UNNEEDED)

    def _submit_or_drop(self, job: Job) -> bool:
        if job.closing is None and not (self.may_submit(job) and self._is_next_in_turn(job)):
            return False
        signs = JobSigns(self._session, job)
        if not signs.claim():
            return False
        self.claimed.add(job.number)
        outcome = Gone(job.closing.cause or _UNNEEDED) if job.closing else self._submit(job)
        self._unsent[job.number] = outcome
        signs.leave(outcome)
        del self._unsent[job.number]
        self.statuses.forget(job)
        return True

    def _is_next_in_turn(self, job: Job) -> bool:
        """Returns False while the job that this one has to follow has no id."""
        before = self._state.jobs[job.size.after - 1] if job.size and job.size.after else None
        return before is None or before.ended is not None or self._handle(before) is not None

    def _handle(self, job: Job) -> JobHandle | None:
        return self.statuses.handle_of(job) or self._submitted.get(job.number)

    def _submit(self, job: Job) -> JobHandle | Gone:
        session, wanted = self._session.for_job(job), self._request(job)
        try:
            handle: JobHandle | None = submission.start(session, job.number, wanted, session.config().origin)
        except JobRefused as error:
            return Gone(Cause("pilot", str(error)), "limit" if error.is_at_limit else "other")
        except (Refused, OSError) as error:
            handle = None
            with contextlib.suppress(BatchError):
                handle = submission.find(self._session, job)
            if handle is None:
                return Gone(Cause("pilot", f"the job could not be submitted: {error}"), "other")
        assert handle is not None, "it has been submitted or found"
        self._submitted[job.number] = handle
        return handle

    def _request(self, job: Job) -> JobRequest:
        assert job.settings is not None and job.size is not None, "it is a pool's"
        size, before = job.size, None
        if size.after and (earlier := self._state.jobs[size.after - 1]).ended is None:
            before = self._handle(earlier)
        return replace(
            job.settings.job,
            nodes=size.nodes,
            minutes=size.minutes,
            min_nodes=size.min_nodes,
            min_minutes=size.min_minutes,
            after=before.id if before else "",
        )

    def _confirm_end(self, job: Job, handle: JobHandle | None) -> bool:
        signs, status = JobSigns(self._session, job), self.statuses.of(job).status
        if GONE in signs.names or status is None or (handle is None and GIVEN_UP in signs.names):
            return False
        # The site may have put it back into the queue.
        if handle and (status.is_requeued or status.ending == "preempted"):
            with contextlib.suppress(BatchError):
                self._host.systems[handle.system].cancel(handle)
        gone = Gone(liveness.post_mortem(self._session.for_job(job), job.with_handle(handle), status))
        (signs.leave if handle else signs.give_up)(gone)
        return True

    def _leave_gone(self, job: Job, cause: Cause) -> bool:
        JobSigns(self._session, job).leave(Gone(cause))
        self.statuses.forget(job)
        return True

    def _cancel_as_lost(self, job: Job, handle: JobHandle) -> None:
        """Ends a job that would hold its nodes without a pilot. The sign gives its true cause."""
        if not job.is_joined:
            self._session.job_files(job.directory).mark_as_lost()
            self._cancel(job, handle)

    def _cancel(self, job: Job, handle: JobHandle) -> None:
        now = self._host.monotonic()
        if (
            not job.is_joined
            and now >= self._canceled_at.get(job.number, -_CANCEL_AGAIN_SECONDS) + _CANCEL_AGAIN_SECONDS
        ):
            self._canceled_at[job.number] = now
            self._host.systems[handle.system].cancel(handle)

    def _is_silent(self, job: Job) -> bool:
        """Returns whether a job that the batch system lets run has long given no sign of life."""
        now, status = self._host.monotonic(), self.statuses.of(job).status
        sign, since, looked = self._signs_of_life.get(job.number, (0, now, now))
        if now >= looked + _SILENCE_LOOK_SECONDS:
            latest = self._session.job_files(job.directory).last_sign_of_life()
            # If this process has stood still itself, it cannot tell who else has.
            has_slept = now > looked + 3 * _SILENCE_LOOK_SECONDS
            if latest != sign or has_slept or status is None or status.is_suspended:
                sign, since = latest, now
            looked = now
        self._signs_of_life[job.number] = sign, since, looked
        return looked > since + _SILENT_SECONDS
