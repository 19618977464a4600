"""Finds out whether a session's job and its client are alive, and why a job has died."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from ensemble.batch.base import FORGOTTEN, SYSTEM_LOG, JobStatus
from ensemble.journal.jobs import Job
from ensemble.journal.state import SessionState
from ensemble.model.cause import Cause
from ensemble.model.cause_kinds import CauseKind
from ensemble.model.job import JobHandle
from ensemble.session.directory import JobFiles, Session
from ensemble.session.host import Host
from ensemble.session.tail import last_lines

# Longer than any submission takes. It counts only where nobody can be asked about the submitter.
_SUBMISSION_SECONDS = 400
_STALE_SECONDS = 120


class Liveness(NamedTuple):
    status: JobStatus | None = None
    """None without a usable answer. A job has ended here as soon as its script has, or its pilot's node."""
    is_gone: bool = False
    """Whether the batch system has confirmed the end, so that no task of the job can be alive."""

    @property
    def has_ended(self) -> bool:
        return self.status is not None and self.status.phase == "ended"


def of_job(session: Session, job: Job) -> Liveness:
    """Asks about a job. The journal has to be read again before an end is acted on."""
    if job.handle:
        return of_submitted(session.host, job.handle, session.job_files(job.directory))
    if job.ended is None and job.submitter and is_submitting(session.host, job.submitter, job.submitted):
        return Liveness(JobStatus("queued", "being submitted"))
    # Should the job have been queued all the same, its pilot finds it ended in the journal, and runs nothing.
    return Liveness(JobStatus("ended"), is_gone=True)


def is_submitting(host: Host, process: JobHandle | None, since: float) -> bool:
    """Returns whether a process may still be at the submission that it has begun at that time."""
    status = _status(host, process) if process else None
    return status.phase != "ended" if status else host.time() <= since + _SUBMISSION_SECONDS


def is_being_prepared(host: Host, state: SessionState) -> bool:
    """Returns whether another process is making a session with pools ready for its jobs."""
    role = state.role
    if (
        role is None
        or role.preparer is None
        or role.preparer.id == host.process_id()
        or state.ended is not None
    ):
        return False
    return is_submitting(host, role.preparer, role.time)


def of_submitted(host: Host, handle: JobHandle, files: JobFiles) -> Liveness:
    status = _status(host, handle)
    is_gone = status is not None and status.phase == "ended"
    if files.is_lost() or (status and status.has_lost_its_script):
        return Liveness(JobStatus("ended", ending="node_lost", has_lost_its_script=True), is_gone)
    if not is_gone and files.exit_status() is not None:
        ended = JobStatus("ended", ending=status.ending if status else None)
        return Liveness(ended, is_gone=status is None and handle.system == "local")
    return Liveness(status, is_gone)


def _status(host: Host, handle: JobHandle) -> JobStatus | None:
    """Asks the batch system. A process on another host has ended if the job around it has."""
    status = host.systems[handle.system].status(handle)
    if status is None and handle.inside:
        outer = host.systems[handle.inside.system].status(handle.inside)
        return outer if outer and outer.phase == "ended" else None
    return status


def original_of_copy(session: Session, job: Job) -> str | None:
    """Returns the session that a job works for, if this one is only a copy of that."""
    with contextlib.suppress(OSError):
        if job.session and not session.host.disk.is_same(Path(job.session), session.directory):
            return job.session
    return None


def post_mortem(session: Session, job: Job, status: JobStatus) -> Cause:
    """Returns why a job has ended without its pilot having recorded that."""
    files = session.job_files(job.directory)
    if original := original_of_copy(session, job):
        return Cause("pilot", f"the session was copied from {original} before its job had ended")
    if files.is_lost() or status.has_lost_its_script:
        return Cause("node_lost", "the node that ran the pilot was lost")
    ending = status.ending
    if ending is None and job.handle:
        # It may have killed the pilot, and be too busy clearing up to say so yet.
        log = "\n".join(last_lines(session.log, 50, session.host.disk))
        ending = session.host.systems[job.handle.system].ending_in(log, job.handle.id)
    if ending == "canceled":
        return Cause("canceled", "the batch job was canceled")
    if ending == "walltime":
        return Cause("walltime", "the batch job reached its walltime")
    if ending == "preempted":
        return Cause("preempted", "the batch job was preempted")
    if ending == "refused":
        return Cause(
            "pilot",
            f"the batch system refused the job after it had taken it ({status.words}). "
            "The queue may have fewer nodes than the job needs: check `nodes` and `queue`",
        )
    if job.handle is None:
        return Cause("pilot", "the client ended while it was submitting the job")
    return _from_the_log(session, job, status, "node_lost" if ending else "pilot")


def _from_the_log(session: Session, job: Job, status: JobStatus, kind: CauseKind) -> Cause:
    """Returns the cause of a job's end where the batch system has not ended it on purpose."""
    files = session.job_files(job.directory)
    code = files.exit_status()
    file, log = _log_tail(session)
    unfinished = [] if job.started else last_lines(files.setup_file, 3, session.host.disk)
    if status == FORGOTTEN and code is None and not (job.started or log or unfinished):
        # A script that starts leaves its exit status, so this one most likely never did.
        return Cause(
            "canceled",
            "the batch job left the queue without a trace of a start, so it was canceled there. If nobody did "
            f"that, the site has dropped it, or the compute nodes cannot write to {session.directory}.",
        )
    details = ", ".join(filter(None, [f"exit status {code}" if code else "", status.words]))
    message = "the pilot died" if job.started else "the pilot could not start"
    message += f" ({details})" if details else ""
    if unfinished:
        message += f", since the job's script ended in this setup line: {'; '.join(unfinished)}"
    elif not log:
        message += f" and left no word in {session.log}. Check that the compute nodes can write there."
    quoted = "\n".join(f"    {line}" for line in log)
    return Cause(kind, message, details=quoted, log=str(file) if log else "")


def _log_tail(session: Session) -> tuple[Path, list[str]]:
    """Returns the pilot's log and its end; or, if that is empty, the batch system's own output file."""
    disk, system_log = session.host.disk, session.log.with_name(SYSTEM_LOG)
    if lines := last_lines(session.log, 8, disk):
        return session.log, lines
    return system_log, last_lines(system_log, 8, disk)


def has_live_client(session: Session) -> bool:
    """Returns whether a client is following the session."""
    host = session.host
    try:
        client = host.disk.read(session.client_heartbeat).decode().split()[:1]
        age = host.time() - host.disk.modified(session.client_heartbeat)
    except (OSError, UnicodeDecodeError):
        return False
    if not client or client[0].count(":") < 2:
        return False
    status = host.systems["local"].status(JobHandle("local", client[0]))
    return status.phase != "ended" if status else age < _STALE_SECONDS
