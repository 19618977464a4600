"""Tells the resolution of a script's dependencies what has happened in its session so far."""

from collections.abc import Mapping

from ensemble.journal.state import SessionState
from ensemble.model.graph import members_of
from ensemble.model.task import StageSpec
from ensemble.states import DONE, FAILED
from ensemble.workflow.pipeline import Stage
from ensemble.workflow.resolver import History
from ensemble.workflow.task_index import TaskIndex


class SessionHistory(History):
    """Answers from a session's state and the script's stages."""

    def __init__(self, state: SessionState, stages: Mapping[str, Stage]) -> None:
        self._state, self._stages = state, stages
        self.is_resuming = False
        """Whether tasks that have failed may be about to run again."""
        self._index: TaskIndex | None = None
        self._is_intact: dict[str, bool] = {}

    def keep_matches(self, index: TaskIndex | None) -> None:
        """Has patterns match what they have in the session, while the `index` has those tasks; or with None, anew.

        A stage that has begun must not come after what callbacks have added since.
        """
        self._index, self._is_intact = index, {}

    def has_run(self, uid: str) -> bool:
        state = task.state if (task := self._state.tasks.get(uid)) else None
        return state == DONE or (state == FAILED and not self.is_resuming)

    def awaits_callback(self, stage: StageSpec) -> bool:
        return stage.callback and not (stage.uid in self._stages and self._stages[stage.uid]._ens_called_back)

    def may_wait(self, uid: str, referred: str) -> bool:
        """Returns False for a task that had failed before it was named: its files are wanted, as for a restart."""
        tasks = self._state.tasks
        if referred not in tasks or not tasks[referred].ended or tasks[referred].state == DONE:
            return True
        return any(each.implied for each in tasks[uid].spec.after) if uid in tasks else self.is_resuming

    def earlier_match(self, uid: str, pattern: str) -> str | None:
        tasks, index = self._state.tasks, self._index
        if index is None or uid not in tasks:
            return None
        group = next((each.group for each in tasks[uid].spec.after if each.written == pattern), None)
        if group and group not in self._is_intact:
            self._is_intact[group] = all(
                each in tasks and each in index.tasks and index.path(each) == tasks[each].path
                for each in members_of(group, self._state.groups)
            )
        return group if group and self._is_intact[group] else None
