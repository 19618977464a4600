"""Tells whoever follows a session with pools what becomes of its jobs, a line at a time."""

import time
from collections.abc import Callable

from ensemble.batch.base import JobStatus
from ensemble.journal import records
from ensemble.journal.jobs import Job
from ensemble.journal.state import SessionState
from ensemble.text import count
from ensemble.views import job_phrases, phrases, pool_phrases

_HOLDS_TOLD = ("site_limit", "max_allocations", "max_node_hours")
"""The others come with a warning of their own, or are those of a pool that works as it was asked to."""
_BRIEF_WAIT_SECONDS = 5
"""A job that starts within this time is not said to have waited."""
_SILENT_SECONDS = 120


class JobNews:
    """Says when a job is submitted, waits, starts, shrinks and ends, and when a pool is held back."""

    def __init__(self, state: SessionState, say: Callable[[str], None]) -> None:
        self._state, self._say = state, say
        self._announced: set[int] = set()
        self._queued_for: dict[int, tuple[str, bool]] = {}
        """By job, the reason that was last shown, and whether that had an estimate."""
        self._silent_since: dict[int, float] = {}
        self._warned: set[str] = set()
        self._holds: dict[str, str] = {}

    def look(self, status_of: Callable[[Job], JobStatus | None]) -> None:
        """Tells of the live jobs that are new, and of changes in the batch system's word on them."""
        for job in self._state.live_jobs:
            self._announce(job)
            if job_phrases.batch_handle(job) and not job.is_joined:
                self._note_status(job, status_of(job))

    def note(self, record: records.Record) -> None:
        if isinstance(record, records.Notice):
            self._warn_once(record)
        elif isinstance(record, records.PoolHeld):
            self._note_hold(record)
        elif isinstance(record, records.JobSubmitted):
            self._announce(self._state.jobs[record.job - 1])
        elif isinstance(record, records.NodesReady):
            self._tell(self._state.jobs[record.job - 1], f"is running on {count(len(record.nodes), 'node')}.")
        elif isinstance(record, records.NodesReleased):
            self._tell(
                self._state.jobs[record.job - 1], f"has given back {count(len(record.nodes), 'node')}."
            )
        elif isinstance(record, records.JobEnded):
            self._note_end(self._state.jobs[record.job - 1])

    def _warn_once(self, notice: records.Notice) -> None:
        """Shows a warning, unless another job has given it before."""
        if (gist := phrases.gist_of(notice)) not in self._warned:
            self._warned.add(gist)
            self._say(f"warning: {notice.message}")

    def _announce(self, job: Job) -> None:
        if job.handle is None or job.number in self._announced:
            return
        self._announced.add(job.number)
        if job.is_joined:
            self._say(f"{job_phrases.capitalized(job_phrases.name(job))} has joined the session.")
        elif job_phrases.batch_handle(job):
            self._say(f"Submitted {job_phrases.with_pool(job)} for {job_phrases.request(job)}.")

    def _note_status(self, job: Job, status: JobStatus | None) -> None:
        if status is None:
            now = time.monotonic()
            if now - self._silent_since.setdefault(job.number, now) > _SILENT_SECONDS:
                self._silent_since[job.number] = float("inf")
                self._say(f"warning: no usable answer about {job_phrases.name(job)}; still trying.")
            return
        self._silent_since.pop(job.number, None)
        # The estimates of many jobs move all the time, so only a job's first is shown. `status` has the latest.
        reason = status.words, bool(status.start)
        if (
            status.phase != "queued"
            or job.started is not None
            or time.time() < job.submitted + _BRIEF_WAIT_SECONDS
        ):
            return
        if self._queued_for.get(job.number) != reason:
            self._queued_for[job.number] = reason
            self._tell(job, f"is {phrases.queue(status).replace('Waiting', 'waiting', 1)}")

    def _note_end(self, job: Job) -> None:
        if job.refusal == "limit" or self._state.ended is not None or not (job.handle or job.refusal):
            return
        ending = job_phrases.ending(job)
        if job.refusal:
            pool = f" of pool {job.pool}" if job.pool else ""
            self._say(f"warning: a job{pool} was refused: {job.cause.full_message if job.cause else ''}")
        elif ending == "not needed":
            self._tell(job, "is no longer needed, and has left the queue.")
        elif ending == "idle":
            self._tell(job, "has ended, since it was idle.")
        elif job.cause and not (job.closing and job.closing.why == "session"):
            self._tell(job, f"has ended: {phrases.cause(job.cause)}")

    def _note_hold(self, hold: records.PoolHeld) -> None:
        # A pool at the site's limit tries again and again, and is not held in between.
        if hold.kind in _HOLDS_TOLD and self._holds.get(hold.pool) != hold.kind:
            self._holds[hold.pool] = hold.kind
            pool = f" of pool {hold.pool}" if hold.pool else ""
            self._say(
                f"{time.strftime('%H:%M:%S')} No more jobs{pool} for now: {pool_phrases.hold_in_words(hold)}."
            )

    def _tell(self, job: Job, news: str) -> None:
        self._announce(job)
        self._say(f"{time.strftime('%H:%M:%S')} {job_phrases.capitalized(job_phrases.with_pool(job))} {news}")
