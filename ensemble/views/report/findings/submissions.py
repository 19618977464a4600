"""Tells a session's submissions apart, and says which tasks each has had run, and why."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ensemble.journal import records
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState
from ensemble.model.provenance import Provenance
from ensemble.model.states import DONE, FAILED, FINAL

_NEW = "it is new"
_CUT_OFF = "it was cut off"
_ADDED = "the script added it later"
_CHANGES = {
    records.SessionOpened,
    records.PipelineAdded,
    records.StagesRevised,
    records.TaskRevised,
    records.SessionResumed,
    records.WorkflowRevised,
}
# Format 1 has no provenance, and a script's later tasks have none. There, the changes end when work goes on.
_WORK = {records.PilotStarted, records.TaskStarted, records.StageOpened, records.SessionEnded}


@dataclass(eq=False)
class Submission:
    """Holds one `run`, `resume` or `submit`, or one run of a script."""

    time: float
    jobs_before: int
    number: int = 0
    """Counted from 1. It is 0 for changes that are not known to be a submission of their own."""
    provenance: Provenance | None = None
    reopens: bool = False
    """Whether it has started the session, or one that had ended. Otherwise it has changed one that was running."""
    reasons: dict[TaskState, str] = field(default_factory=dict)
    """The tasks that it has made to run, each with why."""
    kept: int = 0
    """How many tasks were done, and stayed so."""
    removed: int = 0

    @property
    def goes_on(self) -> bool:
        """Returns whether it takes up a run that was cut short."""
        return self.reopens and _CUT_OFF in self.reasons.values()

    def by_reason(self) -> list[tuple[str, list[TaskState]]]:
        """Returns its tasks in groups, the largest first."""
        groups: dict[str, list[TaskState]] = {}
        for task, reason in self.reasons.items():
            groups.setdefault(reason, []).append(task)
        return sorted(groups.items(), key=lambda group: -len(group[1]))


class Submissions:
    def __init__(self) -> None:
        self.all: list[Submission] = []
        self._draft: Submission | None = None
        """The changes since work last went on."""
        self._known: set[str] = set()
        self._undone: dict[TaskState, str] = {}
        """Why each task that has ended without being done would run again."""

    def note(self, record: records.Record, changed: Sequence[TaskState], state: SessionState) -> None:
        """Takes in a record that has been applied, with the tasks that it has changed."""
        kind = type(record)
        if kind in _CHANGES:
            self._draft = self._draft or Submission(record.time, len(state.jobs))
            self._change(self._draft, record, changed, state)
        elif self._draft and kind in _WORK:
            self.close(state)
        elif isinstance(record, records.ProvenanceNoted):
            self._draft = self._draft or Submission(record.time, len(state.jobs))
            self._draft.provenance, self._draft.number = record.provenance, len(self.all) + 1
            self.close(state)
        for task in changed:
            if task.state != DONE and task.state in FINAL:
                self._undone[task] = _how_it_ended(task)

    def close(self, state: SessionState) -> None:
        """Makes a submission of the latest changes, or adds them to the last one."""
        draft, self._draft = self._draft, None
        if draft is None:
            return
        reasons = {
            task: reason
            for task, reason in draft.reasons.items()
            if state.tasks.get(task.spec.uid) is task and not (task.state in FINAL and draft.number)
        }
        if draft.number:
            draft.reasons, draft.kept = reasons, state.counts[DONE]
            self.all.append(draft)
        elif self.all:
            self.all[-1].reasons |= {task: _ADDED if why == _NEW else why for task, why in reasons.items()}

    def _change(
        self, draft: Submission, record: records.Record, changed: Sequence[TaskState], state: SessionState
    ) -> None:
        given: dict[str, str] = {}
        if isinstance(record, records.WorkflowRevised):
            given = {uid: reason for reason, uids in record.reruns.items() for uid in uids}
            draft.number = len(self.all) + 1
            gone = {task.spec.uid for task in changed if task.spec.uid not in state.tasks}
            draft.removed += len(gone)
            self._known -= gone
        elif isinstance(record, records.TaskRevised):
            given = {record.task.uid: "it was edited"}
        elif isinstance(record, records.SessionOpened) or (
            isinstance(record, records.SessionResumed) and (record.only_new or not record.automatic)
        ):
            draft.number, draft.reopens = len(self.all) + 1, True
        for task in changed:
            uid = task.spec.uid
            if state.tasks.get(uid) is not task or task.stage.pipeline.spec.services:
                continue
            usual = self._undone.get(task, "it had not run yet") if uid in self._known else _NEW
            draft.reasons[task] = given.get(uid) or draft.reasons.get(task) or usual
            self._known.add(uid)


def _how_it_ended(task: TaskState) -> str:
    if task.cut_off:
        return _CUT_OFF if task.attempts else "it had not run yet"
    if task.state == FAILED:
        return "it failed"
    return "it was skipped" if task.cause and task.cause.kind == "skipped" else "it was canceled"
