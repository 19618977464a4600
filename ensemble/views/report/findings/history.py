"""Replays a session, and keeps what its last state no longer shows: what waited when, and what each submission did."""

from ensemble.journal.records import InputsStaged, OutputsDue, Record
from ensemble.journal.task_state import TaskState
from ensemble.session.directory import Session
from ensemble.session.ownership import SessionJournal
from ensemble.views.observer import Observer
from ensemble.views.report.findings.backlog import Backlog
from ensemble.views.report.findings.submissions import Submissions


class History:
    def __init__(self, session: Session) -> None:
        self.backlog, self.submissions = Backlog(), Submissions()
        self._changed: list[TaskState] = []
        self.observer = Observer(session, before_reading=self._listen_to)
        self.submissions.close(self._state)

    def _listen_to(self, journal: SessionJournal) -> None:
        self._state = journal.state
        journal.state.on_change = self._changed.append
        journal.listeners.append(self._note)

    def _note(self, record: Record) -> None:
        changed, state = self._changed, self._state
        if type(record) in (InputsStaged, OutputsDue):  # The task's state stays as it is.
            changed.append(state.tasks[record.uid])  # type: ignore[union-attr]
        self.submissions.note(record, changed, state)
        for task in changed:
            self.backlog.note(record.time, task, has_left=state.tasks.get(task.spec.uid) is not task)
        changed.clear()
