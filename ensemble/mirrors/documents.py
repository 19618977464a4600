"""Builds all that leaves a session for a server.

Users' programs read this: fields may be added, but not changed.

Commands, environments and free text stay behind, since they may hold tokens. That includes the message
of a cause, which quotes shell lines and output.
"""

import contextlib
from hashlib import blake2b
from typing import Any

from ensemble.exceptions import Refused
from ensemble.journal.task_state import TaskState
from ensemble.mirrors.timeline import RETRIED, Change, Timeline, end_of_attempt
from ensemble.model.cause import Cause
from ensemble.model.shape import WHOLE_GPU
from ensemble.model.states import FINAL, PENDING, RUNNING, WAITING
from ensemble.session.directory import Session

SCHEMA = 1

Document = dict[str, Any]


class Documents:
    """Builds the documents and events of a session, as far as `timeline` has got."""

    def __init__(self, session: Session) -> None:
        self.timeline = Timeline()
        self._session, self._config = session, session.config()
        self._shared = str(session.shared)
        # Not from the path: a session may be moved, and two users may have sessions of one name.
        identity = f"{self._config.name}\n{self._config.created}"
        self.session_id = blake2b(identity.encode(), digest_size=8).hexdigest()

    def note(self, change: Change) -> None:
        """Reads the session's configuration again if the change is one of the session itself."""
        if change.task is None:
            with contextlib.suppress(Refused):  # `resume --update` may have chosen another resource.
                self._config = self._session.config()

    def origin(self) -> Document:
        """Returns the fields that tell which session a document or an event comes from."""
        return {
            "schema": SCHEMA,
            "ensemble": self._config.name,
            "session": self._session.name,
            "session_id": self.session_id,
        }

    def session(self) -> Document:
        state, subject = self.timeline.state, self.timeline.subject
        return {
            "state": subject.state,
            "cause": _cause(subject.cause),
            "continues": self.timeline.is_between_jobs,
            "resource": self._config.resource,
            "directory": str(self._session.directory),
            "created": self._config.created,
            "started": subject.started,
            "ended": subject.ended,
            "nodes": self.timeline.nodes,
            "tasks": {name: state.counts[name] for name in (PENDING, WAITING, RUNNING, *FINAL)},
        }

    def task(self, task: TaskState) -> Document:
        spec, stage = task.spec, task.stage
        runs = task.layout.runs if task.layout else ()
        return {
            "uid": spec.uid,
            "path": task.path,
            "pipeline": stage.pipeline.name,
            "stage": stage.spec.name or stage.spec.uid,
            "name": spec.name or spec.uid,
            "state": task.state,
            "cause": _cause(task.cause),
            "exit_code": task.exit_code,
            "attempts": task.attempts,
            "started": task.started,
            "ended": task.ended,
            "ranks": spec.shape.ranks,
            "gpus": spec.shape.gpus / WHOLE_GPU,
            "cpus": sum(len(run.nodes) * len({c for slot in run.slots for c in slot.cpus}) for run in runs),
            "nodes": [node for run in runs for node in run.nodes],
            "cpu_seconds": task.usage.cpu_seconds if task.usage else None,
            "peak_mb": task.usage.peak_mb if task.usage else None,
            "sandbox": task.sandbox(self._shared),
        }

    def event(self, change: Change) -> Document:
        """Returns the event for a change. It must be called before the timeline takes its next record."""
        record, subject = change.record, "task" if change.task else "session"
        facts = self.task(change.task) if change.task else self.session()
        if change.what == RETRIED:
            end = end_of_attempt(record)
            facts |= {"cause": _cause(end.cause), "exit_code": end.exit_code}
        return {
            "id": change.id(self.session_id),
            "event": f"{subject}.{change.what.lower()}",
            "time": record.time,
            "revision": change.line,
            **self.origin(),
            **facts,
        }


def _cause(cause: Cause | None) -> Document | None:
    return {"kind": cause.kind, "rank": cause.rank, "node": cause.node} if cause else None
