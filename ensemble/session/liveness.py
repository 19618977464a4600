"""Finds out whether a session's job and client are alive, and closes a journal that its pilot has left open."""

import contextlib
import time
from pathlib import Path

from ensemble.batch import local
from ensemble.batch.base import FORGOTTEN, SYSTEM_LOG, JobStatus
from ensemble.batch.registry import SYSTEMS
from ensemble.journal.file import JournalReader, JournalWriter
from ensemble.journal.queries import ended_early
from ensemble.journal.records import SessionEnded
from ensemble.journal.state import SessionState
from ensemble.model.cause import Cause
from ensemble.session.directory import Epoch, Session
from ensemble.session.tail import last_lines

# Longer than any submission takes. It counts only where the claimant is on another host.
_CLAIM_SECONDS = 400
_STALE_SECONDS = 120


def is_being_submitted(epoch: Epoch) -> bool:
    """Returns whether the process that has claimed the epoch may still submit its job."""
    owner, since = epoch.owner()
    if not owner:
        return False
    alive = local.is_alive(owner)
    return time.time() < since + _CLAIM_SECONDS if alive is None else alive


def job_status(epoch: Epoch, trust_script: bool = True) -> JobStatus | None:
    """Returns the status of the epoch's job, or None if that is not known now.

    With `trust_script` the job has ended when its script has; the batch system may still be clearing up.
    """
    # In this order: the claimant notes the job before it ends.
    pending = is_being_submitted(epoch)
    if (job := epoch.job()) is None:
        return JobStatus("queued", "being submitted") if pending else JobStatus("ended")
    status = SYSTEMS[job.system].status(job)
    if trust_script and epoch.is_lost():
        return JobStatus("ended", ending="node_lost")
    if epoch.exit_status() is not None and (status is None or (trust_script and status.phase != "ended")):
        ended = JobStatus("ended", ending=status.ending if status else None)
        return ended if trust_script or job.system == "local" else None
    return status


def post_mortem(session: Session, epoch: Epoch, state: SessionState, status: JobStatus) -> Cause:
    """Returns why a job has ended without its pilot having closed the journal."""
    if epoch.is_lost():
        return Cause("node_lost", "the node that ran the pilot was lost")
    ending = status.ending
    if ending is None and (job := epoch.job()):
        # It may have killed the pilot, and be too busy clearing up to say so yet.
        ending = SYSTEMS[job.system].ending_in("\n".join(last_lines(session.log, 50)), job.id)
    if ending == "canceled":
        return Cause("canceled", "the batch job was canceled")
    if ending == "walltime":
        return Cause("walltime", "the batch job reached its walltime")
    if ending == "refused":
        return Cause(
            "pilot",
            f"the batch system refused the job after it had taken it ({status.words}). "
            "The queue may have fewer nodes than the job needs: check `nodes` and `queue`",
        )
    if epoch.job() is None:
        return Cause("pilot", "the client ended while it was submitting the job")
    code = epoch.exit_status()
    file, log = _log_tail(session)
    unfinished = [] if state.started else last_lines(epoch.setup_file, 3)
    if status == FORGOTTEN and code is None and not (state.started or log or unfinished):
        # A script that starts leaves its exit status, so this one most likely never did.
        return Cause(
            "canceled",
            "the batch job left the queue without a trace of a start, so it was canceled there. If nobody did "
            f"that, the site has dropped it, or the compute nodes cannot write to {session.directory}.",
        )
    details = ", ".join(filter(None, [f"exit status {code}" if code else "", status.words]))
    message = "the pilot died" if state.started else "the pilot could not start"
    message += f" ({details})" if details else ""
    if unfinished:
        message += f", since the job's script ended in this setup line: {'; '.join(unfinished)}"
    if log:
        message += f". The end of {file}:" + "".join(f"\n    {line}" for line in log)
    elif not unfinished:
        message += f" and left no word in {session.log}. Check that the compute nodes can write there."
    return Cause("node_lost" if ending else "pilot", message)


def _log_tail(session: Session) -> tuple[Path, list[str]]:
    """Returns the pilot's log and its end; or, if that is empty, the batch system's own output file."""
    if lines := last_lines(session.log, 8):
        return session.log, lines
    return session.directory / SYSTEM_LOG, last_lines(session.directory / SYSTEM_LOG, 8)


def load(session: Session) -> tuple[SessionState, JobStatus | None]:
    """Returns the session's state as it is now, and the status of its job if that is live. Writes nothing."""
    session.config()
    reader = JournalReader(session.journal)
    state = reader.replay()[0]
    if state.ended:
        return state, None
    status = job_status(epoch := session.last_epoch())
    for record in reader.read():
        state.apply(record)
    if not state.ended and status and status.phase == "ended" and session.last_epoch().number == epoch.number:
        cause = post_mortem(session, epoch, state, status)
        state.apply(ended_early(state, session.journal.stat().st_mtime, cause, max_allocations=1))
    return state, None if state.ended else status


def close(session: Session, last: Epoch, status: JobStatus, canceled: str | None = None) -> None:
    """Ends the journal in place of the pilot of the `last` epoch, unless someone else has taken over."""
    epoch = session.epoch(last.number + 1)
    if not epoch.claim(local.own_id()):
        return
    try:
        last.contact.unlink(missing_ok=True)
        reader = JournalReader(session.journal)
        state = SessionState(reader.read())
        if state.ended and not (canceled and state.continues):
            return
        cause = Cause("canceled", canceled) if canceled else post_mortem(session, last, state, status)
        record: SessionEnded = ended_early(state, time.time(), cause, session.config().max_allocations)
        with contextlib.closing(JournalWriter(session.journal, reader.offset)) as writer:
            writer.append([record])
    finally:
        epoch.release()


def has_live_client(session: Session, other_than: str = "") -> bool:
    """Returns whether a client is following the session, not counting the process `other_than`."""
    try:
        client = session.client_heartbeat.read_text().split()[:1]
        age = time.time() - session.client_heartbeat.stat().st_mtime
    except (OSError, UnicodeDecodeError):
        return False
    if not client or client[0].count(":") < 2 or client[0] == other_than:
        return False
    alive = local.is_alive(client[0])
    return age < _STALE_SECONDS if alive is None else alive
