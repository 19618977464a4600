"""Asks the batch system about the jobs of a session with pools, as often as the site allows. It writes nothing."""

import contextlib
from dataclasses import dataclass

from ensemble.batch.base import BatchError, JobStatus
from ensemble.journal.jobs import Job
from ensemble.journal.state import SessionState
from ensemble.model.job import JobHandle
from ensemble.session import liveness, submission
from ensemble.session.directory import Session
from ensemble.session.job_signs import CLAIM, GONE, JobSigns
from ensemble.session.liveness import Liveness

UNCLAIMED = JobStatus("queued", "not submitted yet")
"""The status of a job that has been requested, and that nobody has begun to submit."""
BEING_SUBMITTED = JobStatus("queued", "being submitted")
UNCONFIRMED = JobStatus("ended", "its submitter has died")
"""The status of a job whose id nobody has noted, and that is not in the queue. It may yet appear there."""

_GONE = Liveness(JobStatus("ended"), is_gone=True)
_LOOK_SECONDS = 0.5
_FIRST_PAUSE = 1.0
_CLEARING_UP_PAUSE = 2.0
_WORKERS_SECONDS = 6
"""Longer than workers give their tasks from TERM to KILL, once they have lost their pilot."""
_LINGERING_JOBS = 5
"""A pilot stays for a moment after its job's end is recorded, so the last few that have ended are asked about."""
_CLAIM_SECONDS = 3
"""How long whoever has requested a job may take to claim it."""
_SEARCH_SECONDS = 10
"""How often a job is looked for by its mark while its submitter, who may have died on another host, says nothing."""


@dataclass
class _Known:
    answer: Liveness = Liveness()  # noqa: RUF009
    handle: JobHandle | None = None
    has_exited: bool = False
    gone_from: float = 0
    next_look: float = 0
    next_question: float = 0
    pause: float = 0
    next_search: float | None = None


class JobStatuses:
    """Remembers the last answer about each job."""

    def __init__(self, session: Session, state: SessionState) -> None:
        self._session, self._state = session, state
        self._known: dict[int, _Known] = {}

    def of(self, job: Job) -> Liveness:
        known = self._known.get(job.number)
        # What was found before the job had an id says nothing once the journal has one.
        return known.answer if known and (known.handle or not job.handle) else Liveness()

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
        handle = job.handle or signs.handle or known.handle
        # The script's end shows in the job's directory long before the batch system would tell of it.
        has_exited = signs.files.has_exited(signs.names)
        if GONE in signs.names or (job.ended is not None and has_exited):
            known.answer = _GONE
        elif handle is None:
            known.answer, handle = self._before_its_id(job, signs)
        elif (handle, has_exited) != (known.handle, known.has_exited) or not known.pause:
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
        answer = liveness.of_submitted(host, handle, signs.files)
        if answer.is_gone and handle.system == "local" and job.ended is None:
            # No batch system vouches for its tasks. If its pilot was killed, the workers are still ending them.
            known.gone_from = known.gone_from or host.monotonic() + _WORKERS_SECONDS
            answer = answer._replace(is_gone=host.monotonic() >= known.gone_from)
        known.answer = answer
        longest = job.settings.job.poll_seconds if job.settings else _CLEARING_UP_PAUSE
        known.pause = min(pause, longest, _CLEARING_UP_PAUSE if known.answer.has_ended else longest)
        known.next_question = host.monotonic() + known.pause

    def _before_its_id(self, job: Job, signs: JobSigns) -> tuple[Liveness, JobHandle | None]:
        """Returns how the job's submission stands, and its id if that has been found by its mark."""
        host, known, is_claimed = self._session.host, self._known[job.number], CLAIM in signs.names
        if not (is_claimed or job.submitter):
            return Liveness(UNCLAIMED), None
        if known.answer.status == UNCONFIRMED:
            return known.answer, None
        since = job.submitted
        with contextlib.suppress(OSError):
            since = host.disk.modified(signs.files.directory / CLAIM) if is_claimed else since
        is_submitting = liveness.is_submitting(host, signs.claimer or job.submitter, since)
        if known.next_search is None:
            known.next_search = host.monotonic() + _SEARCH_SECONDS * is_submitting
        if host.monotonic() < known.next_search:
            return Liveness(BEING_SUBMITTED), None
        known.next_search = host.monotonic() + _SEARCH_SECONDS
        try:
            handle = None if job.is_joined else submission.find(self._session, job)
        except BatchError:
            return Liveness(), None
        if handle or is_submitting:
            return Liveness(BEING_SUBMITTED), handle
        # Should the job appear after all, its pilot finds it ended in the journal, and gets no task.
        return Liveness(UNCONFIRMED, is_gone=True), None
