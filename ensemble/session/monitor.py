"""Answers "is this session alive?", for commands that only look and for those that act on the answer."""

import contextlib

from msgspec.structs import replace

from ensemble.batch.base import JobStatus
from ensemble.journal import queries
from ensemble.journal.jobs import Job
from ensemble.journal.records import Record, SessionEnded
from ensemble.model.cause import Cause
from ensemble.model.job import JobRequest
from ensemble.model.states import FAILED
from ensemble.session import abandonment, liveness, successors
from ensemble.session.job_statuses import JobStatuses
from ensemble.session.liveness import Liveness
from ensemble.session.ownership import SessionJournal

_FIRST_PAUSE = 0.3
_LOCAL_PAUSE = 0.5
_CLEARING_UP_PAUSE = 5


class Monitor:
    """Follows a session's journal, and asks the batch system about its jobs, as often as the site allows."""

    def __init__(self, journal: SessionJournal) -> None:
        self.journal, self.session, self.state = journal, journal.session, journal.state
        self.config = self.session.config()
        self.has_concluded = False
        """Whether `state` has an end that the journal lacks."""
        self.statuses = JobStatuses(self.session, self.state)
        """Only for a session with pools."""
        self._is_being_prepared = True
        self._answer = Liveness()
        self._asked_about: object = None
        self._had_exited = False
        self._pause = self._next_poll = 0.0
        self._successor: tuple[object, float, successors.Waiting | None] = None, 0, None
        """What was asked about, until when the answer holds, and the successor that was found."""

    @property
    def liveness(self) -> Liveness:
        """Returns the last answer about the latest job. What is known of one job says nothing of the next.

        With pools it is that of all jobs together.
        """
        if self.state.pools:
            has_preparer = self._is_being_prepared and self.state.role and self.state.role.preparer
            return Liveness() if has_preparer or self.journal.reader.missing else self.statuses.overall()
        return self._answer if self._asked_about == self._subject() else Liveness()

    def status_of(self, job: Job) -> JobStatus | None:
        """Returns the batch system's last word on a job whose end is not recorded."""
        return (self.statuses.of(job) if self.state.pools else self.liveness).status

    def poll(self, at_once: bool = False) -> bool:
        """Brings `liveness` up to date if a question is due, and returns whether one was asked.

        An end is reported only when all that the job has committed is in `state`.
        """
        host, job = self.session.host, self.state.job
        if self.state.pools:
            self._is_being_prepared = liveness.is_being_prepared(host, self.state)
            has_asked, role = self.statuses.poll_all(at_once), self.state.role
            self.journal.read()
            self._is_being_prepared |= self.state.role is not role
            return has_asked
        if job is None or self.journal.reader.missing:
            return False
        # The script's end shows in the job's directory long before the batch system would tell of it.
        subject, has_exited = self._subject(), self.session.job_files(job.directory).has_exited()
        if (subject, has_exited) != (self._asked_about, self._had_exited):
            self._pause = _FIRST_PAUSE
        elif self._answer.is_gone or not (at_once or host.monotonic() >= self._next_poll):
            return False
        answer = liveness.of_job(self.session, job)
        # Sites ask for few questions, but a job that fails does so mostly in its first moments.
        self._pause = min(1.5 * self._pause, self._longest_pause(job, answer))
        self._next_poll = host.monotonic() + self._pause
        self.journal.read()
        self._answer, self._had_exited = answer, has_exited
        self._asked_about = None if self.journal.reader.missing else subject
        return True

    def ask(self) -> None:
        """Polls, and again for as long as another job has followed meanwhile."""
        while self.state.pools and self.state.ended is None:
            jobs = len(self.state.jobs), len(self.state.live_jobs)
            self.poll()
            if jobs == (len(self.state.jobs), len(self.state.live_jobs)):
                return
        while self.state.ended is None and self.poll() and self._asked_about != self._subject():
            pass

    def look(self) -> None:
        """Reads what is new, and writes nothing. A session that nobody will go on with is ended in `state` alone."""
        if self.has_concluded:
            return
        self.journal.read()
        self.ask()
        if self.state.ended is None and self.is_abandoned():
            self.conclude()

    def is_abandoned(self) -> bool:
        """Returns whether the latest job has ended, and neither a client nor a successor is there to go on."""
        may_go_on = self.state.pools or self.state.allocations < self.config.max_allocations
        if not (self.liveness.has_ended and may_go_on):
            return self.liveness.has_ended
        if liveness.has_live_client(self.session) or self._is_left_to_a_successor():
            return False
        if self.state.pools:
            return True
        self.journal.read()  # A successor that is no longer waiting may have become the next job.
        return self.liveness.has_ended and not self.journal.reader.missing

    def successor(self) -> successors.Waiting | None:
        """Returns the job that is queued to follow the latest one. It asks no more often than the site allows."""
        now, (subject, until, found) = self.session.host.monotonic(), self._successor
        usable = successors.usable(self.session, self.state)
        if subject != (latest := (usable, self.liveness.has_ended)) or now >= until:
            found = successors.first_waiting(self.session, self.state) if usable else None
            self._successor = latest, now + self.config.job.poll_seconds, found
        return found

    def _is_left_to_a_successor(self) -> bool:
        if self.successor() is None:
            return False
        return not any(isinstance(each, SessionEnded) for each in self.closing_records(may_go_on=True))

    def conclude(self) -> None:
        """Ends the session in `state` as its next owner will, for a process that cannot or must not write."""
        if self.state.pools:
            while records := self.closing_records(may_go_on=False):
                self.journal.assume(records)
                self.has_concluded = True
            return
        if (job := self.state.job) and job.has_pilot:  # What a client has not committed never counts.
            with contextlib.suppress(OSError):
                self.journal.assume(self.journal.reader.uncommitted()[0])
        self.journal.assume(self.closing_records(may_go_on=False))
        self.has_concluded = True

    def conclude_for(self, cause: Cause) -> None:
        """Ends the latest job and the session in `state` alone, for a process that knows why but cannot write."""
        self.journal.assume(queries.ended_early(self.state, self.session.host.time(), cause, 0))
        self.has_concluded = True

    def closing_records(self, may_go_on: bool, cause: Cause | None = None) -> list[Record]:
        """Returns the records that are due since the latest job is dead: for its post-mortem, or for `cause`."""
        state, job, status = self.state, self.state.job, self.liveness.status
        if state.pools:
            is_due = status and status.phase == "ended" and not may_go_on
            return abandonment.next_records(self.session, state, self.statuses, cause) if is_due else []
        if state.ended is not None or job is None or status is None or status.phase != "ended":
            return []
        if job.ended is None:
            cause = cause or liveness.post_mortem(self.session, job, status)
            # Its pilot may have died between the last failure that is allowed and the session's end.
            is_over_limit = 0 < self.config.max_failures <= state.failures and not self.config.keeps_open
            allowed = self.config.max_allocations if may_go_on and not is_over_limit else 0
            return queries.ended_early(state, self._time_of_end(job), cause, allowed)
        if cause:
            return queries.ended_early(state, job.ended, cause, 0)
        return [] if may_go_on else [SessionEnded(job.ended, FAILED, _not_submitted(job, self.config.job))]

    def _subject(self) -> object:
        job = self.state.job
        # A number is requested again after the site's limit has refused it.
        return job and (job.number, job.submitted, job.handle)

    def _longest_pause(self, job: Job, answer: Liveness) -> float:
        if job.handle is None or (job.handle.system == "local" and (answer.status or not job.handle.inside)):
            return _LOCAL_PAUSE
        longest = self.config.job.poll_seconds
        return min(longest, _CLEARING_UP_PAUSE) if answer.has_ended else longest

    def _time_of_end(self, job: Job) -> float:
        """Returns a dead job's last sign of life. Its end may be recorded days later."""
        if job.started is None:
            return max(self.journal.latest, self.session.host.time())
        return max(
            self.journal.latest, job.started, self.session.job_files(job.directory).last_sign_of_life()
        )


def _not_submitted(job: Job, request: JobRequest) -> Cause:
    cause = job.cause or Cause("pilot", "the job has ended")
    remedy = (
        "Another job is allowed, but no client was left to submit it. `ensemble resume` continues the session"
    )
    if job.next_was_refused or request.max_submitted == 1:
        remedy = (
            "The site's limit on jobs left no room for the next one, and no client was left to submit it later. "
            "`ensemble resume` continues the session"
        )
    return replace(cause, message=f"{cause.message.rstrip('.')}. {remedy}")
