"""Says which of a session's results still stand for a script's tasks."""

import copy
import os
from collections import ChainMap
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from ensemble.client.incremental import outputs
from ensemble.client.inputs.changes import InputChanges
from ensemble.client.results_again import results_again
from ensemble.journal.records import ResultsTaken
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState
from ensemble.model.states import DONE
from ensemble.model.task import TaskSpec
from ensemble.session.directory import Session
from ensemble.workflow.diff import FileChanges, OwnReasons, Wishes


class StoredResults:
    """Judges tasks, which have the session's uids, as the diff will. It looks at each one's files only once."""

    def __init__(
        self,
        session: Session | None,
        state: SessionState,
        origin: Path,
        wishes: Wishes,
        new_groups: dict[str, tuple[str, ...]],
    ) -> None:
        self._session, self._state = session, state
        self._shared = str(session.shared) if session else ""
        self._kept = wishes.keep - wishes.rerun
        self._changed: dict[str, str] = {}
        self._missing = outputs.missing(state, {}, frozenset(), self._shared)
        self._seen: set[str] = set()
        self.inputs = InputChanges(origin)
        self.files = FileChanges(self._changed, self._missing)
        groups = ChainMap(new_groups, state.groups)
        self._reasons = OwnReasons(groups, wishes, self.files)

    def look_at_files(self, specs: Iterable[TaskSpec]) -> None:
        for spec in specs:
            if (task := self._state.tasks.get(spec.uid)) is None or spec.uid in self._seen:
                continue
            self._seen.add(spec.uid)
            if name := self.inputs.changed_file(task, spec):
                self._changed[spec.uid] = name
            if spec.creates != task.spec.creates and task.state == DONE:
                was_missing, directory = self._missing.pop(spec.uid, None), task.directory(self._shared)
                doubtful = (each for each in spec.creates if was_missing or each not in task.spec.creates)
                if gone := [each for each in doubtful if not os.path.exists(os.path.join(directory, each))]:
                    self._missing[spec.uid] = gone[0]

    def of(self, spec: TaskSpec) -> TaskState | None:
        """Returns the stored task if it is done and stays so, given that nothing before it runs."""
        if (task := self._state.tasks.get(spec.uid)) is None or task.state != DONE:
            return None
        self.look_at_files([spec])
        return task if spec.uid in self._kept or not self._reasons.of(task, spec, spec) else None

    def with_new_rules(self, tasks: Sequence[tuple[TaskState, TaskSpec]]) -> list[TaskState]:
        """Returns copies of stored tasks, with the values that their edited `results` give."""
        assert self._session is not None, "it has those tasks"
        taken = {r.uid: r.results for r in results_again(self._session, tasks) if isinstance(r, ResultsTaken)}
        copies = [copy.copy(task) for task, _ in tasks]
        for task, (_, spec) in zip(copies, tasks, strict=True):
            task.spec = replace(task.spec, results=spec.results)
            task.end = replace(task.end, results=taken.get(spec.uid, task.end.results))
        return copies
