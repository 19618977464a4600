"""Ends a session with pools of which no job is left, for a process that does not go on with it."""

from collections.abc import Iterator

from ensemble.batch.base import JobStatus
from ensemble.journal import reports
from ensemble.journal.jobs import Job, outcome_of
from ensemble.journal.queries import has_work, lacks_nothing
from ensemble.journal.records import Record, SessionEnded
from ensemble.journal.state import SessionState
from ensemble.model.cause import Cause
from ensemble.model.states import DONE, FAILED
from ensemble.session import liveness
from ensemble.session.directory import Session
from ensemble.session.job_reports import JobReports
from ensemble.session.job_signs import Gone
from ensemble.session.job_statuses import UNCLAIMED, JobStatuses

_NOT_SUBMITTED = Cause("canceled", "nobody was left to submit the job")


def next_records(
    session: Session, state: SessionState, statuses: JobStatuses, cause: Cause | None = None
) -> list[Record]:
    """Returns the next of the records that end the jobs and then the session. Call it again once they are applied.

    It returns nothing when that is done, or while committed records of a job are out of sight.
    """
    if state.ended is not None:
        return []
    for job in state.live_jobs:
        report = JobReports(session, job).read(_gone(session, job, statuses))
        if report and report.records:
            return list(report.records)
        if report and report.end:
            return reports.ending(report.end, (t for t in state.tasks.values() if t.holder == job.number))
    if state.live_jobs:
        return []
    now = max(
        (job.ended or 0 for job in state.jobs if job.cause != _NOT_SUBMITTED), default=session.host.time()
    )
    if cause := cause or state.cancellation:
        return [SessionEnded(now, outcome_of(cause), cause)]
    if not has_work(state):
        return [SessionEnded(now, DONE if lacks_nothing(state) else FAILED)]
    return [SessionEnded(now, FAILED, _no_job_is_left(state))]


def _gone(session: Session, job: Job, statuses: JobStatuses) -> Gone:
    status = statuses.of(job).status or JobStatus("ended")
    if status == UNCLAIMED:
        return Gone(_NOT_SUBMITTED)
    known = job.with_handle(statuses.handle_of(job))
    return Gone(liveness.post_mortem(session.for_job(job), known, status))


def _no_job_is_left(state: SessionState) -> Cause:
    message = "; ".join(["no job is running or queued, and no client was left to submit one", *_why(state)])
    last = max((job for job in state.jobs if job.started), key=lambda job: job.ended or 0, default=None)
    kind = last.cause.kind if last and last.cause and last.cause.kind != "canceled" else "pilot"
    return Cause(kind, f"{message}. `ensemble resume` continues the session")


def _has_ended_early(job: Job) -> bool:
    is_ordered = job.closing is not None and job.closing.why != "own"
    return job.cause not in (None, _NOT_SUBMITTED) and job.refusal != "limit" and not is_ordered


def _why(state: SessionState) -> Iterator[str]:
    if state.jobs and state.jobs[-1].refusal == "limit":
        yield "the site's limit on your jobs had turned the last one away"
    elif causes := [job for job in state.jobs[state.jobs_before :] if _has_ended_early(job)]:
        job = max(causes, key=lambda each: each.ended or 0)
        assert job.cause is not None, "only those were chosen"
        yield f"of job {job.id or job.number}, {job.cause.message.rstrip('.')}"
