"""Asks the batch system about the jobs of a session with pools, as often as the site allows. It writes nothing."""

import contextlib
from dataclasses import dataclass

from ensemble.batch.base import JobStatus
from ensemble.journal.jobs import Job
from ensemble.journal.state import SessionState
from ensemble.model.job import JobHandle
from ensemble.session import liveness
from ensemble.session.directory import Session
from ensemble.session.job_signs import CLAIM, GONE, JobSigns
from ensemble.session.liveness import Liveness

UNCLAIMED = JobStatus("queued", "not submitted yet")
"""The status of a job that has been requested, and that nobody has begun to submit."""
BEING_SUBMITTED = JobStatus("queued", "being submitted")
UNCONFIRMED = JobStatus("ended", "its submitter has died")
"""The status of a job whose id nobody has noted. It may be in the queue."""

_GONE = Liveness(JobStatus("ended"), is_gone=True)
_LOOK_SECONDS = 0.5
_FIRST_PAUSE = 1.0
_CLEARING_UP_PAUSE = 2.0
_LINGERING_JOBS = 5
"""A pilot stays for a moment after its job's end is recorded, so the last few that have ended are asked about."""
_CLAIM_SECONDS = 15
"""How long whoever has requested a job may take to claim it."""


@dataclass
class _Known:
    answer: Liveness = Liveness()  # noqa: RUF009
    handle: JobHandle | None = None
    has_exited: bool = False
    next_look: float = 0
    next_question: float = 0
    pause: float = 0


class JobStatuses:
    """Remembers the last answer about each job."""

    def __init__(self, session: Session, state: SessionState) -> None:
        self._session, self._state = session, state
        self._known: dict[int, _Known] = {}

    def of(self, job: Job) -> Liveness:
        known = self._known.get(job.number)
        return known.answer if known else Liveness()

    def handle_of(self, job: Job) -> JobHandle | None:
        """Returns the job's id, which its submitter may have left before the journal has it."""
        known = self._known.get(job.number)
        return job.handle or (known.handle if known else None)

    def forget(self, job: Job) -> None:
        """Has the next poll look anew, since this process has just left a sign."""
        self._known.pop(job.number, None)

    def poll(self, job: Job, at_once: bool = False) -> bool:
        """Brings the answer about a job up to date if that is due, and returns whether it has looked."""
        host, known = self._session.host, self._known.setdefault(job.number, _Known())
        if (known.answer.is_gone and known.handle) or not (at_once or host.monotonic() >= known.next_look):
            return False
        known.next_look = host.monotonic() + _LOOK_SECONDS
        signs = JobSigns(self._session, job)
        handle = job.handle or signs.handle
        # The script's end shows in the job's directory long before the batch system would tell of it.
        has_exited = signs.files.has_exited(signs.names)
        if GONE in signs.names or (job.ended is not None and has_exited):
            known.answer = _GONE
        elif handle is None:
            known.answer = self._before_its_id(job, signs)
        elif (handle, has_exited) != (known.handle, known.has_exited):
            self._ask(job, handle, signs, _FIRST_PAUSE)
        elif at_once or host.monotonic() >= known.next_question:
            self._ask(job, handle, signs, 2 * known.pause)
        known.handle, known.has_exited = handle, has_exited
        return True

    def poll_all(self, at_once: bool = False) -> bool:
        """Polls all jobs on which `overall` depends."""
        polled = [self.poll(job, at_once) for job in self._state.live_jobs]
        if not any(map(self._is_alive, self._state.live_jobs)):
            polled += (self.poll(job, at_once) for job in self.lingering())
        return any(polled)

    def overall(self) -> Liveness:
        """Returns the jobs' liveness as that of one job, which has ended if nobody is left to go on."""
        jobs = [*self._state.live_jobs, *self.lingering()]
        if alive := next(filter(self._is_alive, jobs), None):
            return Liveness(self.of(alive).status)
        is_gone = all(self.of(job).is_gone or self.of(job).status == UNCLAIMED for job in jobs)
        return Liveness(JobStatus("ended"), is_gone)

    def _is_alive(self, job: Job) -> bool:
        answer = self.of(job)
        if answer.status == UNCLAIMED:
            return abs(self._session.host.time() - job.submitted) < _CLAIM_SECONDS and job.closing is None
        return not answer.has_ended

    def lingering(self) -> list[Job]:
        """Returns the jobs whose pilots may be alive although their ends are recorded."""
        ended = (job for job in self._state.jobs if job.ended is not None and job.started is not None)
        return sorted(ended, key=lambda job: job.ended or 0)[-_LINGERING_JOBS:]

    def _ask(self, job: Job, handle: JobHandle, signs: JobSigns, pause: float) -> None:
        host, known = self._session.host, self._known[job.number]
        known.answer = liveness.of_submitted(host, handle, signs.files)
        longest = job.settings.job.poll_seconds if job.settings else _CLEARING_UP_PAUSE
        known.pause = min(pause, longest, _CLEARING_UP_PAUSE if known.answer.has_ended else longest)
        known.next_question = host.monotonic() + known.pause

    def _before_its_id(self, job: Job, signs: JobSigns) -> Liveness:
        host, is_claimed = self._session.host, CLAIM in signs.names
        if not (is_claimed or job.submitter):
            return Liveness(UNCLAIMED)
        since = job.submitted
        with contextlib.suppress(OSError):
            since = host.disk.modified(signs.files.directory / CLAIM) if is_claimed else since
        if liveness.is_submitting(host, signs.claimer or job.submitter, since):
            return Liveness(BEING_SUBMITTED)
        # Should the job have been queued, its pilot gets no task once the journal has its end.
        return Liveness(UNCONFIRMED, is_gone=True)
