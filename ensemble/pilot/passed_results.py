"""Gives a call the results of the futures among its arguments, so that they need not pass through its script."""

import json
from collections.abc import Callable
from functools import partial

from ensemble.functions.results import PASSED
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState
from ensemble.model.graph import members_of
from ensemble.pilot.writers import Writers
from ensemble.session.directory import Session
from ensemble.session.finished import finished

_INLINE_BYTES = 8000
"""A call has to fit the pipe to a pooled process, and one variable of any other."""


class PassedResults:
    """Adds to a call's arguments where those results are. If that is too long, it goes into the session's store."""

    subject = "the results of its futures"

    def __init__(self, session: Session, state: SessionState) -> None:
        self._session, self._state = session, state
        self._stored: dict[str, str] = {}
        """By group, what stands for its text."""
        self._waiting: dict[str, list[Callable[[Exception | None], None]]] = {}
        self._last = "", ""
        """A group, and its text."""
        self._writers = Writers()

    def follow(self, state: SessionState) -> None:
        """Takes the tasks from another state of the same session from now on."""
        self._state = state

    def is_ready(self, task: TaskState) -> bool:
        """Returns False if the task has to wait for `write`."""
        group = _group(task)
        return not group or (group not in self._waiting and len(self._text(group)) <= _INLINE_BYTES)

    def arguments(self, task: TaskState) -> str:
        """Returns the arguments of a call that `is_ready`, as its process gets them."""
        assert task.spec.call is not None, "it is a function's task"
        group, packed = _group(task), task.spec.call.arguments
        return f"{packed}{PASSED}{self._text(group)}" if group else packed

    def write(self, task: TaskState, then: Callable[[Exception | None], None]) -> None:
        """Has the task's text stored, and later calls `then` in the loop, with what has gone wrong, if anything."""
        if (group := _group(task)) not in self._waiting:
            self._writers.submit(partial(self._store, self._text(group)), partial(self._on_stored, group))
        self._waiting.setdefault(group, []).append(then)

    def _text(self, group: str) -> str:
        if stored := self._stored.get(group):
            return stored
        if group != self._last[0]:
            uids, tasks = members_of(group, self._state.groups), self._state.tasks
            self._last = group, json.dumps({uid: finished(self._session, tasks[uid]) for uid in uids})
        return self._last[1]

    def _store(self, text: str) -> str:
        from ensemble.functions.store import Store  # Few pilots need it.

        return Store(str(self._session.functions / "objects")).put(memoryview(text.encode()))

    def _on_stored(self, group: str, outcome: str | Exception) -> None:
        if isinstance(outcome, str):
            self._stored[group] = f"@{outcome}"
        for then in self._waiting.pop(group):
            then(None if isinstance(outcome, str) else outcome)


def _group(task: TaskState) -> str:
    return next((each.group for each in task.spec.after if each.passed), "")
