"""Takes a script as far as its stored results reach, so that its callbacks build the workflow that it has by then.

It plays the pilot's part, in a state of its own. A task whose stored result stands ends at once, in the order in which
they ended in the session. Any other never ends, so no callback behind it is called.
"""

import contextlib
import heapq
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator

from ensemble import states, terminal
from ensemble.client.manager.incremental.recognition import Recognition
from ensemble.client.manager.incremental.stored_results import StoredResults
from ensemble.client.manager.object_states import ObjectStates
from ensemble.client.manager.script_changes import ScriptChanges
from ensemble.client.manager.script_uids import ScriptUids
from ensemble.exceptions import Refused
from ensemble.journal import records
from ensemble.journal.task_state import PipelineState, TaskState
from ensemble.model.graph import members_of
from ensemble.model.states import DONE, PENDING
from ensemble.model.task import TaskSpec
from ensemble.session.messages import Update
from ensemble.workflow.pipeline import progress

Interruptible = Callable[[], contextlib.AbstractContextManager[None]]


class Unfolding:
    """Answers the updates of `trial`, whose state has only the batch that is being compared."""

    def __init__(
        self,
        trial: ScriptChanges,
        recognition: Recognition,
        results: StoredResults,
        uids: ScriptUids,
        shown: ObjectStates,
    ) -> None:
        self._trial, self._state = trial, trial.state
        self._recognition, self._results, self._uids, self._shown = recognition, results, uids, shown
        self.reused: set[str] = set()
        """The session's uids of the tasks whose results the callbacks have been shown."""
        self._movable: deque[PipelineState] = deque()
        self._ending: list[tuple[float, int, str, TaskState]] = []
        self._unfinished: dict[str, set[str]] = {}
        """The members of each group that has been waited for."""
        self._groups_of: dict[str, list[str]] = defaultdict(list)
        self._waiting: dict[str, list[TaskState]] = defaultdict(list)
        self._new_rules: dict[str, tuple[TaskState, TaskSpec]] = {}
        trial.post = self.update

    def update(self, update: Update) -> None:
        """Applies the script's changes. What would fail a pipeline in a job refuses the whole edit here."""
        for cause in update.failed.values():
            raise Refused(f"with the stored results, {cause.full_message}\nThe session is as it was.")
        self._apply(records.GroupsDefined(0, update.groups))
        for uid, stages in update.revised.items():
            self._apply(records.StagesRevised(0, uid, stages))
        for spec in update.added:
            self._apply(records.PipelineAdded(0, spec))
            self._recognition.add(spec)
        for uid, suspended in update.suspended.items():
            self._apply(records.PipelineSuspended(0, uid, suspended))
        if update.answered:
            self._apply(records.CallbackReturned(0, update.answered))
        if update.revised:
            self._recognition.forget_guesses()
        added = (spec.uid for spec in update.added if not spec.services)
        moved = filter(None, (*added, *update.revised, *update.suspended, update.answered))
        self._movable += (self._state.pipelines[uid] for uid in moved)

    def run(self, interruptible: Interruptible, stop: threading.Event) -> None:
        """Goes on until nothing more can end without a job, or until it is told to `stop`."""
        if not any(s.spec.callback for pipeline in self._state.pipelines.values() for s in pipeline.stages):
            return
        while not stop.is_set():
            while self._movable:
                self._advance(self._movable.popleft())
            if self._trial.due and self._new_rules:
                self._show_new_values()
            if self._trial.act(terminal.say, interruptible):
                continue
            if self._ending:
                self._end(*heapq.heappop(self._ending)[2:])
            elif dropped := [uid for uid in self._groups_of if uid not in self._state.tasks]:
                for uid in dropped:
                    self._release_after(uid)
            else:
                return

    def unsettled(self) -> Iterator[tuple[TaskState, str]]:
        """Yields the tasks that a callback still to be called may change or hold back, each with words for it."""
        for pipeline in self._state.pipelines.values():
            why = "its pipeline is suspended until a callback resumes it" if pipeline.suspended else ""
            for position, stage in enumerate(pipeline.stages):
                if why and position >= pipeline.opened:
                    yield from ((task, why) for task in stage.tasks)
                if stage.spec.callback and not stage.called_back:
                    why = "it comes after a callback that is called again"

    def _apply(self, record: records.Record) -> None:
        self._state.apply(record)
        self._trial.track(record)

    def _advance(self, pipeline: PipelineState) -> None:
        uid, own = pipeline.spec.uid, self._trial.objects.pipelines[pipeline.spec.uid]
        last = pipeline.stages[pipeline.opened - 1] if pipeline.opened else None
        if pipeline.ended or pipeline.held or (last and last.unfinished):
            return
        if last and last.spec.callback and not last.called_back:
            self._apply(records.CallbackDue(0, uid))
        elif not pipeline.suspended and pipeline.opened == len(pipeline.stages):
            self._apply(records.PipelineEnded(0, uid))
            progress(own, states.DONE)
        elif not pipeline.suspended:
            self._apply(records.StageOpened(0, uid))
            progress(own, states.SCHEDULING, pipeline.opened)
            self._recognition.match(uid, pipeline.opened)
            for task in pipeline.stages[pipeline.opened - 1].tasks:
                self._end_when_free(task)

    def _end_when_free(self, task: TaskState) -> None:
        """Has a task of an open stage wait for a group, or else lets it end if its stored result stands."""
        for dependency in task.spec.after:
            if self._unfinished_in(dependency.group):
                self._waiting[dependency.group].append(task)
                return
        uid = task.spec.uid
        is_known = uid in self._recognition.uids and task.stage.spec.uid not in self._recognition.moved_back
        if is_known and (stored := self._results.of(self._translated(task))):
            heapq.heappush(self._ending, (stored.ended or 0, stored.index, uid, stored))

    def _translated(self, task: TaskState) -> TaskSpec:
        return self._recognition.translated(task.spec)

    def _unfinished_in(self, group: str) -> set[str]:
        if group not in self._unfinished:
            tasks = self._state.tasks
            members = members_of(group, self._state.groups)
            self._unfinished[group] = {uid for uid in members if uid in tasks and tasks[uid].ended is None}
            for uid in self._unfinished[group]:
                self._groups_of[uid].append(group)
        return self._unfinished[group]

    def _end(self, uid: str, stored: TaskState) -> None:
        task, own = self._state.tasks[uid], self._uids.task(uid)
        if task.state == PENDING:
            self._apply(records.TasksReleased(0, (uid,)))
        assert stored.layout is not None, "it has run"
        self._apply(records.TaskStarted(0, uid, stored.layout))
        self._apply(records.TaskEnded(stored.ended or 0, uid, DONE))
        self.reused.add(stored.spec.uid)
        self._uids.show(own, stored.spec.uid)
        self._shown.show_task(own, stored)
        if task.spec.results != stored.spec.results:
            self._new_rules[uid] = stored, self._translated(task)
        self._release_after(uid)
        if not task.stage.unfinished:
            self._trial.objects.stages[task.stage.spec.uid].state = states.DONE
            self._movable.append(task.stage.pipeline)

    def _release_after(self, uid: str) -> None:
        for group in self._groups_of.pop(uid, ()):
            self._unfinished[group].discard(uid)
            for task in () if self._unfinished[group] else self._waiting.pop(group, ()):
                self._end_when_free(task)

    def _show_new_values(self) -> None:
        edited, self._new_rules = self._new_rules, {}
        for uid, task in zip(edited, self._results.with_new_rules(list(edited.values())), strict=True):
            self._shown.show_task(self._uids.task(uid), task)
