"""Keeps track of the jobs that are queued ahead in a session without pools, and cancels those that are not needed.

A successor waits in the batch system for the end of the job before it. It is no job of the session, and the journal
knows nothing of it, until it is needed. Till then it is the empty file `successors/NAME`, written before it is
submitted, and `successors/NAME.json`, which has its id.
"""

import contextlib
import re
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from ensemble.batch.base import BatchError
from ensemble.journal.jobs import Job, job_directory
from ensemble.journal.state import SessionState
from ensemble.model.job import JobHandle
from ensemble.session import liveness
from ensemble.session.config import Config
from ensemble.session.directory import Session

_FOLDER = "successors"
_MOST_AT_ONCE = 10
"""How many a client queues where jobs cannot submit. More would fill the user's share of the queue."""
_NAME = re.compile(r"after-(\d+)-(\d+)-\w+")


class Successor(NamedTuple):
    follows: int
    """The number of the session's latest job at the time when it was queued."""
    position: int
    """Its place among those that were queued then, from 1. Each waits for the one before it."""
    name: str

    @property
    def directory(self) -> str:
        """Returns where its own files are, within the session. They stay there when it becomes a job."""
        return job_directory(self.name)


class Waiting(NamedTuple):
    """Describes a successor that the batch system has, or may have."""

    successor: Successor
    handle: JobHandle | None
    answer: liveness.Liveness
    """Without a usable reply it has no status, and the handle may be missing too."""


def most_queued(config: Config, allocations: int) -> int:
    """Returns how many successors are to be queued behind a job that is the last of so many `allocations`."""
    job = config.job
    # An Executor's calls are of no use once their script is gone, and while it is there, it submits.
    if job.system == "local" or config.ends_with_client:
        return 0
    most = min(1 if job.submit_from_jobs else _MOST_AT_ONCE, config.max_allocations - allocations)
    return min(most, job.max_submitted - 1) if job.max_submitted else most


def named(name: str) -> Successor | None:
    """Returns the successor of this name, or None if it is no successor's."""
    found = _NAME.fullmatch(name)
    return found and Successor(int(found[1]), int(found[2]), name)


def announce(session: Session, job: Job, position: int) -> Successor:
    """Notes that a successor is about to be submitted, so that it is found if this process dies. Raises `OSError`."""
    disk = session.host.disk
    successor = Successor(job.number, position, f"after-{job.number}-{position}-{disk.unique_word()}")
    disk.make_directory(session.directory / successor.directory)
    disk.make_directory(session.directory / _FOLDER)
    disk.write_whole(_marker(session, successor), b"", durable=True)
    return successor


def note_handle(session: Session, successor: Successor, handle: JobHandle) -> None:
    session.host.disk.write_whole(_handle_file(session, successor), msgspec.json.encode(handle), durable=True)


def forget(session: Session, successor: Successor) -> None:
    with contextlib.suppress(OSError):
        session.host.disk.remove(_marker(session, successor))
        session.host.disk.remove(_handle_file(session, successor))


def handle_of(session: Session, successor: Successor) -> JobHandle | None:
    """Returns the successor's id, or None if it was not noted and there is no such job. Raises `BatchError`."""
    with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
        return msgspec.json.decode(session.host.disk.read(_handle_file(session, successor)), type=JobHandle)
    request = replace(session.config().job, mark=session.job_files(successor.directory).mark)
    return session.host.systems[request.system].find(request)


def usable(session: Session, state: SessionState) -> list[Successor]:
    """Returns the successors that the session may still need, in their order."""
    return [each for each in _listed(session, state) if is_usable(each, state)]


def queued_behind(session: Session, state: SessionState, job: Job) -> list[Successor]:
    return [each for each in _listed(session, state) if each.follows == job.number]


def first_waiting(session: Session, state: SessionState) -> Waiting | None:
    """Asks the batch system for the first of the `usable` successors that has not ended."""
    for successor in usable(session, state):
        try:
            handle = handle_of(session, successor)
        except BatchError:
            return Waiting(successor, None, liveness.Liveness())
        if handle:
            answer = liveness.of_submitted(session.host, handle, session.job_files(successor.directory))
            if not answer.has_ended:
                return Waiting(successor, handle, answer)
    return None


def cancel_needless(session: Session, state: SessionState) -> None:
    """Cancels the successors that the session can no longer need."""
    cancel(session, state, [each for each in _listed(session, state) if not is_usable(each, state)])


def cancel(session: Session, state: SessionState, successors: list[Successor]) -> None:
    """Cancels those of the successors that have not become jobs. If that fails, a later call tries again."""
    host, directories = session.host, {job.directory for job in state.jobs}
    # The last one first, since each is released by the end of the one before it.
    for successor in reversed(successors):
        with contextlib.suppress(BatchError):
            if successor.directory not in directories:
                if (handle := handle_of(session, successor)) is None:
                    continue  # It may be on its way.
                if not ((own := host.enclosing_job()) and own.id == handle.id):
                    host.systems[handle.system].cancel(handle)
            forget(session, successor)


def is_usable(successor: Successor, state: SessionState) -> bool:
    """Returns whether the successor may become the next job. Once that is False, no later record makes it True."""
    if state.ended is not None or state.pools:
        return False
    first, *later = state.jobs[successor.follows - 1 :]
    # Any other job, such as that of a `resume`, has another size or other settings.
    others = [named(job.directory.rpartition("/")[2]) for job in later]
    is_next = all(other and other.follows == first.number and other < successor for other in others)
    return is_next and not state.jobs[-1].next_was_refused


def _listed(session: Session, state: SessionState) -> list[Successor]:
    try:
        names = session.host.disk.names(session.directory / _FOLDER)
    except OSError:
        return []
    return [
        each
        for each in sorted(filter(None, map(named, names)))
        # The state may be older than the listing. A copy of the session has the original's successors.
        if 0 < each.follows <= len(state.jobs)
        and not liveness.original_of_copy(session, state.jobs[each.follows - 1])
    ]


def _marker(session: Session, successor: Successor) -> Path:
    return session.directory / _FOLDER / successor.name


def _handle_file(session: Session, successor: Successor) -> Path:
    return session.directory / _FOLDER / f"{successor.name}.json"
