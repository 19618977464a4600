"""Turns the journal's records into changes of state, in an order that every reader agrees on."""

from collections import Counter
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from typing import NamedTuple

from ensemble.journal import records
from ensemble.journal.records import Record
from ensemble.journal.state import SessionState, TaskState

RETRIED = "RETRIED"
"""An attempt has failed, and the task waits again."""
REMOVED = "REMOVED"
"""A script has taken the task out of a stage that had not begun."""

_SESSION_RECORDS = (records.SessionOpened, records.NodesReady, records.SessionEnded, records.SessionResumed)


class Change(NamedTuple):
    line: int
    """The line of its record in the journal, counted from 1."""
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
    """Replays a journal, and finds the tasks that each record changes by comparing their states."""

    def __init__(self) -> None:
        self.state = SessionState()
        self._line = 0
        self._seen: dict[str, tuple[TaskState, str]] = {}
        self._counts: Counter[str] = Counter()

    def apply(self, record: Record) -> list[Change]:
        """Applies a record, and returns the changes that it causes.

        Raises `LookupError` for a record that cannot follow those before it.
        """
        revised = self._tasks_ahead(record.pipeline) if isinstance(record, records.StagesRevised) else []
        self.state.apply(record)
        self._line += 1
        changes = [Change(self._line, record, task, REMOVED) for task in revised if self._forget(task)]
        changes += self._compare(record, self._named_by(record))
        # Some records move tasks that they do not name, as the end of a session does.
        if self._counts != self.state.counts:
            changes += self._compare(record, self.state.tasks.values())
        if isinstance(record, _SESSION_RECORDS):
            # Last, so that whoever hears of a session's end has heard of all its tasks.
            changes.append(Change(self._line, record, None, self.state.state))
        return changes

    def _named_by(self, record: Record) -> Iterable[TaskState]:
        match record:
            case records.TaskStarted() | records.TaskEnded() | records.TaskRetried():
                return [self.state.tasks[record.uid]]
            case records.TaskRevised():
                return [self.state.tasks[record.task.uid]]
            case records.StageOpened():
                pipeline = self.state.pipelines[record.pipeline]
                return pipeline.stages[pipeline.opened - 1].tasks
            case records.PipelineAdded():
                return self._tasks_ahead(record.pipeline.uid)
            case records.StagesRevised():
                return self._tasks_ahead(record.pipeline)
        return ()

    def _tasks_ahead(self, uid: str) -> list[TaskState]:
        """Returns the tasks of a pipeline's stages that have not begun."""
        pipeline = self.state.pipelines[uid]
        return [task for stage in pipeline.stages[pipeline.begun :] for task in stage.tasks]

    def _forget(self, task: TaskState) -> bool:
        """Stops tracking a task if it has left the session, and returns whether it did so."""
        if task.spec.uid in self.state.tasks or task.spec.uid not in self._seen:
            return False
        self._counts[self._seen.pop(task.spec.uid)[1]] -= 1
        return True

    def _compare(self, record: Record, tasks: Iterable[TaskState]) -> Iterator[Change]:
        """Yields a change for each of these tasks that differs from when it was last seen."""
        for task in tasks:
            uid = task.spec.uid
            known, before = self._seen.get(uid, (None, ""))
            is_same = known is task and before == task.state and not isinstance(record, records.TaskRevised)
            if is_same or self.state.tasks.get(uid) is not task:
                continue
            if known:
                self._counts[before] -= 1
            self._counts[task.state] += 1
            self._seen[uid] = task, task.state
            what = RETRIED if isinstance(record, records.TaskRetried) else task.state
            yield Change(self._line, record, task, what)
