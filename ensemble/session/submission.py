"""Submits a session's jobs.

A job is asked for in the journal before it is submitted, so of all who try at once, one wins. If that one dies, the
job is recorded as ended, and should it have been queued all the same, its pilot runs nothing.
"""

import contextlib

from msgspec.structs import replace

from ensemble.batch.base import BatchError
from ensemble.journal import queries
from ensemble.journal.jobs import Job, job_directory
from ensemble.journal.records import JobRequested, JobSubmitted
from ensemble.model.cause import Cause
from ensemble.model.job import JobHandle, JobRequest
from ensemble.session import job_script
from ensemble.session.directory import Session
from ensemble.session.ownership import SessionJournal


def request(session: Session, number: int) -> JobRequested:
    """Returns the record by which this process takes it upon itself to submit a job."""
    host, directory = session.host, job_directory(number)
    host.disk.make_directory(session.directory / directory)  # Before any host can have missed it.
    return JobRequested(host.time(), number, directory, host.this_process(), str(session.directory))


def own_request(journal: SessionJournal) -> Job | None:
    """Returns the job that this process has asked for and has yet to submit, if there is one."""
    job = journal.state.job
    is_open = job is not None and job.handle is None and job.ended is None
    is_own = (
        job is not None
        and job.submitter is not None
        and job.submitter.id == journal.session.host.process_id()
    )
    return job if is_open and is_own else None


def submit(
    journal: SessionJournal, job: Job, wanted: JobRequest, origin: str, attached: bool = False
) -> None:
    """Submits a job that this process has asked for, and records its id. Raises `Refused` or `OSError`."""
    session = journal.session
    handle = start(session, job.number, wanted, origin, attached)
    submitted = JobSubmitted(session.host.time(), handle, job=job.number)
    try:
        journal.commit(lambda: [submitted] if job.handle is None and job.ended is None else [])
    finally:
        if job.handle is None:  # It has been canceled or given up meanwhile, or nobody could ever find it.
            with contextlib.suppress(BatchError):
                session.host.systems[handle.system].cancel(handle)


def give_up(journal: SessionJournal, job: Job, error: BaseException) -> None:
    """Ends the session because a job that this process has asked for could not be submitted."""
    cause = Cause(
        "pilot", f"a further job could not be submitted: {str(error) or 'the client was interrupted'}"
    )
    now = journal.session.host.time()
    with contextlib.suppress(OSError):  # Then the job counts as ended once this process has.
        journal.commit(
            lambda: queries.ended_early(journal.state, now, cause, 0) if own_request(journal) is job else []
        )


def start(
    session: Session, number: int, wanted: JobRequest, origin: str, attached: bool = False
) -> JobHandle:
    """Writes the batch script and hands it to the batch system, without a word to the journal.

    If `attached`, the script is started here, inside the user's own job.
    """
    host, files = session.host, session.job_files(job_directory(number))
    text = job_script.render(wanted, session, number, origin).encode()
    # The job's own is submitted, since a rival that has taken this process for dead may replace the session's.
    for script in (session.script, files.script):
        host.disk.write_whole(script, text, mode=0o700)
    if attached:
        handle = host.start_here(files.script, session.log)
    else:
        handle = host.systems[wanted.system].submit(
            replace(wanted, mark=files.mark), files.script, session.log
        )
    return replace(handle, inside=host.enclosing_job()) if handle.system == "local" else handle
