"""Submits a session's jobs.

A job is asked for in the journal before it is submitted, so of all who try at once, one wins. If that one dies, the
job is recorded as ended, and should it have been queued all the same, its pilot runs nothing.
"""

import contextlib
from collections.abc import Sequence

from msgspec.structs import replace

from ensemble.batch.base import BatchError, JobRefused
from ensemble.exceptions import Refused
from ensemble.journal import queries
from ensemble.journal.jobs import Job, job_directory
from ensemble.journal.records import JobRequested, JobSubmitted, JobWithdrawn, Notice
from ensemble.model.cause import Cause
from ensemble.model.job import JobHandle, JobRequest
from ensemble.session import job_script, successors
from ensemble.session.config import Config
from ensemble.session.directory import Session
from ensemble.session.ownership import SessionJournal
from ensemble.text import count

_SUCCESSORS_SECONDS = 60
"""After so long no further one is begun, since the job's id is not in the journal yet."""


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
    journal: SessionJournal,
    job: Job,
    wanted: JobRequest,
    origin: str,
    attached: bool = False,
    notices: Sequence[Notice] = (),
) -> None:
    """Submits a job that this process has asked for, and records its id with the `notices`.

    Raises `Refused` or `OSError`.
    """
    session = journal.session
    successors.cancel_needless(session, journal.state)  # First, since they count against the site's limit.
    handle = start(session, job.number, wanted, origin, attached)
    submitted = JobSubmitted(session.host.time(), handle, job=job.number)
    try:
        # Before the commit, for which the pilot waits: after it, no other process may write.
        if not wanted.submit_from_jobs:
            notices = [*notices, *queue_successors(journal, session.config(), handle)]
        journal.commit(lambda: [*notices, submitted] if job.handle is None and job.ended is None else [])
    finally:
        if job.handle is None:  # It has been canceled or given up meanwhile, or nobody could ever find it.
            successors.cancel(session, journal.state, successors.queued_behind(session, journal.state, job))
            with contextlib.suppress(BatchError):
                session.host.systems[handle.system].cancel(handle)


def queue_successors(journal: SessionJournal, config: Config, handle: JobHandle) -> list[Notice]:
    """Queues successors behind the latest job, which has this `handle`. Returns a warning if the site takes too few."""
    session, state, host = journal.session, journal.state, journal.session.host
    wanted = replace(config.job, nodes=handle.nodes or config.job.nodes)
    deadline = host.monotonic() + _SUCCESSORS_SECONDS
    for queued in range(successors.most_queued(config, state.allocations)):
        if host.monotonic() > deadline:
            return [_too_few_successors(session, wanted, queued, "the batch system is slow to answer")]
        try:
            handle = _queue_successor(
                session, state.jobs[-1], queued + 1, replace(wanted, after=handle.id), config.origin
            )
        except (Refused, OSError) as error:
            why = " ".join((error.words if isinstance(error, JobRefused) else str(error)).split())
            if isinstance(error, JobRefused) and error.is_at_limit:
                why = "you have as many jobs as the site allows"
            return [_too_few_successors(session, wanted, queued, why)]
    return []


def _queue_successor(session: Session, job: Job, position: int, wanted: JobRequest, origin: str) -> JobHandle:
    successor = successors.announce(session, job, position)
    try:
        handle = replace(start(session, successor.name, wanted, origin), nodes=wanted.nodes)
    except (JobRefused, OSError):
        successors.forget(session, successor)
        raise
    with contextlib.suppress(OSError):  # Then it is found by its mark.
        successors.note_handle(session, successor, handle)
    return handle


def _too_few_successors(session: Session, wanted: JobRequest, queued: int, why: str) -> Notice:
    what = f"Only {count(queued, 'job')}" if queued else "No job"
    which = "Any later one" if queued else "The next job"
    how = "may need" if wanted.submit_from_jobs else "needs"
    return Notice(
        session.host.time(),
        f"{what} could be queued ahead ({why}). {which} {how} `ensemble run` or your script to be there, "
        "or else `ensemble resume`.",
    )


def withdraw(journal: SessionJournal, job: Job) -> None:
    """Takes back a further job that this process has asked for, and that the site's limit on jobs has refused."""
    now = journal.session.host.time()
    with contextlib.suppress(OSError):  # Then the job counts as ended once this process has.
        journal.commit(lambda: [JobWithdrawn(now, job.number)] if own_request(journal) is job else [])


def give_up(journal: SessionJournal, job: Job, error: BaseException) -> None:
    """Ends the session because a job that this process has asked for could not be submitted."""
    cause = Cause(
        "pilot", f"the next job could not be submitted: {str(error) or 'the client was interrupted'}"
    )
    now = journal.session.host.time()
    with contextlib.suppress(OSError):  # Then the job counts as ended once this process has.
        journal.commit(
            lambda: queries.ended_early(journal.state, now, cause, 0) if own_request(journal) is job else []
        )


def find(session: Session, job: Job) -> JobHandle | None:
    """Returns the id of a pool's job, if the batch system has one with its mark. Raises `BatchError`."""
    if job.settings is None:
        return None
    wanted = replace(job.settings.job, mark=session.job_files(job.directory).mark)
    if job.size:
        wanted = replace(wanted, nodes=job.size.nodes)
    return session.host.systems[wanted.system].find(wanted)


def start(
    session: Session, job: int | str, wanted: JobRequest, origin: str, attached: bool = False
) -> JobHandle:
    """Writes the batch script and hands it to the batch system, without a word to the journal.

    `job` is a job's number or a successor's name. If `attached`, the script is started here, inside the user's own job.
    """
    host, files = session.host, session.job_files(job_directory(job))
    text = job_script.render(wanted, session, job, origin).encode()
    # The job's own is submitted, since a rival that has taken this process for dead may replace the session's.
    for script in (session.script, files.script) if isinstance(job, int) else (files.script,):
        host.disk.write_whole(script, text, mode=0o700)
    if attached:
        handle = host.start_here(files.script, session.log)
    else:
        handle = host.systems[wanted.system].submit(
            replace(wanted, mark=files.mark), files.script, session.log
        )
    return replace(handle, inside=host.enclosing_job()) if handle.system == "local" else handle
