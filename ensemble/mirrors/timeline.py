"""Turns the journal's records into changes of state, in an order that every reader agrees on."""

from hashlib import blake2b
from operator import attrgetter
from typing import NamedTuple

from ensemble.journal import records
from ensemble.journal.jobs import Job
from ensemble.journal.records import Record
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState
from ensemble.model.attempt import AttemptEnd

RETRIED = "RETRIED"
"""An attempt has failed, or its job has given the task back, and the task waits again."""
REMOVED = "REMOVED"
"""A script has taken the task out of a stage that had not begun, or an edit out of the workflow."""
_RETRIES = records.TaskRetried, records.TasksReturned


def end_of_attempt(record: Record) -> AttemptEnd:
    """Returns how the attempt of a task that this record has `RETRIED` has ended."""
    assert isinstance(record, _RETRIES), "no other record retries a task"
    return record.end if isinstance(record, records.TaskRetried) else AttemptEnd(cause=record.cause)


class Change(NamedTuple):
    line: int
    """The number of its record in the journal."""
    record: Record
    task: TaskState | None
    """None for the session itself. Later records change this object."""
    what: str
    """The new state, `RETRIED` or `REMOVED`."""

    def id(self, session: str) -> str:
        """Returns an id that is the same for every reader.

        The time tells the records that follow a salvage from those that stood on the same lines before.
        """
        parts = (session, self.line, self.record.time, self.task.spec.uid if self.task else "")
        return blake2b("\n".join(map(str, parts)).encode(), digest_size=16).hexdigest()


class Timeline:
    """Replays a journal, and gives the changes that each record causes."""

    def __init__(self) -> None:
        self.state = SessionState()
        self._changed: set[TaskState] = set()
        self.state.on_change = self._changed.add

    def apply(self, record: Record, line: int) -> list[Change]:
        """Applies the record with this number, and returns the changes that it causes, in the tasks' order.

        Raises `LookupError` for a record that cannot follow those before it.
        """
        self._changed.clear()
        self.state.apply(record)
        changes = []
        for task in sorted(self._changed, key=attrgetter("index")):
            current = self.state.tasks.get(task.spec.uid)
            if current is None:
                changes.append(Change(line, record, task, REMOVED))
            elif current is task:  # Otherwise a new description has taken its uid, and has its own change.
                what = RETRIED if isinstance(record, _RETRIES) else task.state
                changes.append(Change(line, record, task, what))
        if self._changes_the_session(record):
            # Last, so that whoever hears of a session's end has heard of all its tasks.
            changes.append(Change(line, record, None, self.subject.state))
        return changes

    @property
    def subject(self) -> SessionState | Job:
        """Returns what a change of the session tells about. Between two jobs, that is the one that has ended."""
        return self.state.jobs[-1] if self.is_between_jobs else self.state

    @property
    def is_between_jobs(self) -> bool:
        """Returns whether a session of one job at a time waits for the next. With pools, it is just queued then."""
        state = self.state
        return state.pools is None and state.continues and state.jobs[-1].refusal != "limit"

    @property
    def nodes(self) -> list[str]:
        """Returns the nodes of the latest job. With pools, they are those that the live jobs have at present."""
        if self.state.pools is None:
            return list(self.state.nodes)
        held = (node for job in self.state.live_jobs for node in job.nodes if node not in job.released)
        return list(dict.fromkeys(held))

    def _changes_a_session_with_pools(self, record: Record) -> bool:
        if isinstance(record, records.NodesReady | records.NodesReleased | records.JobEnded):
            return self.state.ended is None and self.state.jobs[record.job - 1].started is not None
        return isinstance(record, records.SessionResumed | records.SessionEnded)

    def _changes_the_session(self, record: Record) -> bool:
        if self.state.pools:
            return self._changes_a_session_with_pools(record)
        if isinstance(record, records.JobRequested):
            return record.number > 1
        if isinstance(record, records.JobEnded):
            return self.is_between_jobs
        return isinstance(record, records.SessionOpened | records.NodesReady | records.SessionEnded)
