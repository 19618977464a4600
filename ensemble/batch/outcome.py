"""What became of a session whose pilot did not close the journal."""

import time

from ensemble.batch.base import Status
from ensemble.batch.registry import SYSTEMS
from ensemble.journal.file import JournalReader, JournalWriter
from ensemble.journal.records import Cause, SessionEnded
from ensemble.journal.state import SessionState
from ensemble.session.directory import Session
from ensemble.text import last_lines


def job_status(session: Session) -> Status | None:
    epoch = session.last_epoch()
    if (job := epoch.job()) is None:
        return None
    status = SYSTEMS[job.system].status(job.id)
    if epoch.exit_status() is not None and not (status and status.phase == "ended"):
        return Status("ended")
    return status


def post_mortem(session: Session, state: SessionState, status: Status, when: float) -> SessionEnded:
    if status.ending == "canceled":
        return SessionEnded(when, "CANCELED", Cause("canceled", "the batch job was canceled"))
    if status.ending == "walltime":
        return SessionEnded(when, "FAILED", Cause("walltime", "the batch job reached its walltime"))
    code = session.last_epoch().exit_status()
    details = ", ".join(filter(None, [f"exit status {code}" if code else "", status.words]))
    message = "the pilot died" if state.started else "the pilot could not start"
    message += f" ({details})" if details else ""
    if log := last_lines(session.log, 8):
        message += f". The end of {session.log}:" + "".join(f"\n    {line}" for line in log)
    else:
        message += f" and left no word in {session.log}. Check that the compute nodes can write there."
    return SessionEnded(when, "FAILED", Cause("node_lost" if status.ending else "pilot", message))


def load(session: Session) -> tuple[SessionState, Status | None]:
    """The session as it is now, and its job if that is live. Writes nothing."""
    session.config()
    reader = JournalReader(session.journal)
    state = SessionState(reader.read())
    if state.ended:
        return state, None
    status = job_status(session)
    for record in reader.read():
        state.apply(record)
    if not state.ended and status and status.phase == "ended":
        state.apply(post_mortem(session, state, status, session.journal.stat().st_mtime))
    return state, None if state.ended else status


def close(session: Session, status: Status, canceled: str | None = None) -> None:
    """Ends the journal in place of a pilot that is gone, unless someone else is doing so."""
    reader = JournalReader(session.journal)
    state = SessionState(reader.read())
    if state.ended:
        return
    if canceled:
        record = SessionEnded(time.time(), "CANCELED", Cause("canceled", canceled))
    else:
        record = post_mortem(session, state, status, time.time())
    last = session.last_epoch()
    if last.job() and session.epoch(last.number + 1).claim():
        last.contact.unlink(missing_ok=True)
        writer = JournalWriter(session.journal, reader.offset)
        writer.append([record])
        writer.close()
