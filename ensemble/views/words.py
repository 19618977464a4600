"""The phrases that several views share."""

import os
from pathlib import Path
from shlex import quote

from ensemble.batch.base import Status
from ensemble.batch.registry import SYSTEMS
from ensemble.journal.records import Cause
from ensemble.journal.state import PENDING, RUNNING, WAITING, SessionState
from ensemble.session import store
from ensemble.session.config import Config, Job
from ensemble.session.directory import Session
from ensemble.states import CANCELED, DONE, FAILED
from ensemble.text import count


def counts(state: SessionState) -> str:
    others = ((state.counts[name], name.lower()) for name in (FAILED, CANCELED, RUNNING, WAITING, PENDING))
    done = f"{state.counts[DONE]:,} of {count(len(state.tasks), 'task')} done"
    return ", ".join([done, *(f"{number:,} {name}" for number, name in others if number)])


def cause(cause: Cause) -> str:
    place = [f"rank {cause.rank}"] if cause.rank is not None else []
    place += [f"on {cause.node}"] if cause.node else []
    return f"[{', '.join(filter(None, [cause.kind, ' '.join(place)]))}] {cause.message}"


def job(job: Job) -> str:
    return f"{SYSTEMS[job.system].title} job {job.id}"


def request(config: Config, nodes: int = 0) -> str:
    return f"{count(nodes or config.job.nodes, 'node')} of {config.resource}, {config.job.minutes} min"


def queue(status: Status) -> str:
    reason = f" ({status.words})" if status.words else ""
    return f"Waiting in the queue{reason}" + (f"; estimated start {status.start}." if status.start else ".")


def handle(session: Session) -> str:
    """The shortest word by which a command that is typed here finds the session."""
    by_name = (store.home() / session.name).resolve() == session.directory.resolve()
    return quote(session.name if by_name else str(session.directory))


def short_path(path: str | Path) -> str:
    return str(path).removeprefix(os.getcwd() + os.sep)
