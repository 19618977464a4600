"""Compares the pipelines of one `run()` with their session. It calls callbacks, and changes nothing in the session."""

import threading
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import chain

from ensemble.client.incremental.choices import Choices
from ensemble.client.incremental.edit import Edit, after_a_move, edit_of, selected
from ensemble.client.job.request import RunRequest
from ensemble.client.manager.incremental.batches import stored_pipelines
from ensemble.client.manager.incremental.recognition import Recognition
from ensemble.client.manager.incremental.stored_results import StoredResults
from ensemble.client.manager.incremental.unfolding import Interruptible, Unfolding
from ensemble.client.manager.script_changes import ScriptChanges
from ensemble.exceptions import Refused
from ensemble.journal.records import PipelineAdded
from ensemble.journal.state import SessionState
from ensemble.model.states import DONE, PENDING
from ensemble.model.task import PipelineSpec
from ensemble.session.directory import Session
from ensemble.session.messages import Update
from ensemble.text import count
from ensemble.workflow import identity
from ensemble.workflow.diff import Reason, ScriptState, Wishes, diff
from ensemble.workflow.matching import Matched, first_unused
from ensemble.workflow.pipeline import Pipeline, adopt
from ensemble.workflow.task import Task


class Comparison:
    """Compares one batch. `unfold` comes first; then `edit`, as often as the session moves on; then `hand_over`."""

    def __init__(
        self,
        changes: ScriptChanges,
        session: Session | None,
        state: SessionState,
        request: RunRequest,
        choices: Choices,
    ) -> None:
        state, self._moved = after_a_move(session, state, request)
        stored = stored_pipelines(session, state)
        self.stored_batches = max((each.batch for each in stored), default=0)
        assert changes.uids is not None, "the run is incremental"
        self._changes, self._uids, self._state = changes, changes.uids, state
        self._request, self._choices = request, choices
        self._earlier = [each for each in stored if each.batch < changes.batch]
        self._later = [each for each in stored if each.batch > changes.batch]
        self._trial = changes.trial(str(request.origin))
        own = [each for each in stored if each.batch == changes.batch]
        self._recognition = Recognition(own, self._trial.state, str(session.shared) if session else "")
        self._unknown: list[tuple[str, str]] = []
        """The options with names that select none of the session's tasks."""
        uids = {task.uid for pipeline in own for stage in pipeline.stages for task in stage.tasks}
        self._wishes = Wishes(
            self._named("rerun", choices.rerun) & uids, self._named("keep", choices.keep) & uids
        )
        self._results = StoredResults(session, state, request.origin, self._wishes, self._recognition.groups)
        self._unfolding = Unfolding(
            self._trial, self._recognition, self._results, self._uids, changes.objects
        )
        self._pipelines: list[PipelineSpec] = []

    def unfold(
        self,
        workflow: Collection[Pipeline],
        services: Sequence[Task],
        interruptible: Interruptible,
        stop: threading.Event,
    ) -> None:
        """Compiles the batch, and calls the callbacks that the stored results allow."""
        trial, uids = self._trial, self._uids
        uids.begin_comparison(self._changes.compiler.seen.__contains__)
        try:
            first = trial.begin(workflow, services)
            self._check_only(first.pipelines)
            suspended = dict.fromkeys(first.suspended, True)
            self._unfolding.update(Update(tuple(first.pipelines), suspended=suspended, groups=first.groups))
            self._unfolding.run(interruptible, stop)
        finally:
            trial.disconnect()
        self._pipelines = self._recognition.finish(uids.new_uid)
        uids.check_calls(self._recognition.uids)
        self._request = replace(
            self._request,
            workflow=replace(self._request.workflow, entry_graph=first.entry_graph),
            warnings=[*self._request.warnings, *trial.new_warnings()],
        )

    def edit(self) -> Edit:
        """Returns what leads from the session, as it is now, to the script."""
        state, others = self._state, {each.uid for each in (*self._earlier, *self._later)}
        pipelines = [*self._earlier, *self._pipelines, *self._later]
        specs = {task.uid: task for p in self._pipelines for stage in p.stages for task in stage.tasks}
        self._check_uids(specs.keys() | {each.uid for each in self._pipelines}, others)
        self._results.look_at_files(specs.values())
        workflow = replace(self._request.workflow, pipelines=pipelines, groups=self._recognition.groups)
        used = identity.numbers_past(self._recognition.uids.values(), first_unused(state))
        matched = Matched(workflow, specs, self._recognition.uids, used)
        difference = diff(
            state, matched, self._with_names_checked(), self._results.files, self._script_state()
        )
        for uid in self._unfolding.reused & difference.reasons.keys():
            raise Refused(
                f"{difference.paths[uid]} refers to a task that a callback has changed, and that can be known only by "
                "a name. Give that task and its stage names."
            )
        edit = edit_of(state, self._request, matched, difference, self._results.inputs, self._moved)
        edit.warnings += self._unseen_functions(specs)
        return edit

    def has_ended_well(self) -> bool:
        """Returns whether the session has all of the batch's pipelines as ended, with their callbacks called."""
        stored = (self._state.pipelines.get(each.uid) for each in self._pipelines if not each.services)
        return all(each and each.ended and not each.cause for each in stored)

    def hand_over(self) -> None:
        """Has the script's objects follow the session, which has taken the edit."""
        objects, uids = self._trial.objects, self._recognition.uids
        self._uids.end_comparison(uids)
        own = {uids[uid]: pipeline for uid, pipeline in objects.pipelines.items()}
        stages = {uids[uid]: stage for uid, stage in objects.stages.items() if uid in uids}
        for spec in self._pipelines:
            for stage in spec.stages if spec.is_written else ():
                adopt(own[spec.uid], stages[stage.uid])
        self._changes.suspended.update(uids[uid] for uid in self._trial.suspended)
        self._changes.take_over(self._trial.workflow, self._pipelines, own, stages)

    def abandon(self) -> None:
        self._uids.end_comparison({})

    def _script_state(self) -> ScriptState:
        uids, trial, stored = self._recognition.uids, self._trial.state, self._state.tasks
        unsettled = ((uids[task.spec.uid], why) for task, why in self._unfolding.unsettled())
        stages = (stage for pipeline in trial.pipelines.values() for stage in pipeline.stages)
        return ScriptState(
            {
                uid: Reason("upstream", why)
                for uid, why in unsettled
                if uid in stored and stored[uid].state != PENDING
            },
            [uids[stage.spec.uid] for stage in stages if stage.called_back],
            [uids[uid] for uid in sorted(self._trial.suspended)],
            [each for each in self._earlier if not each.services],
            self._later,
        )

    def _named(self, option: str, names: Iterable[str]) -> set[str]:
        found: set[str] = set()
        for name in names:
            try:
                found |= selected(self._state, option, [name])
            except Refused:
                self._unknown.append((option, name))
        return found

    def _with_names_checked(self) -> Wishes:
        """Refuses a name that selects no task, and returns the wishes with `only`, which may name new tasks."""
        unknown = self._unknown if self._state.tasks and self._changes.batch == 1 else []
        if not (unknown or self._choices.only):
            return self._wishes
        whole = SessionState(PipelineAdded(0, each) for each in self._pipelines)
        for option, name in unknown:
            selected(whole, option, [name])
        return replace(self._wishes, only=selected(whole, "only", self._choices.only))

    def _check_only(self, pipelines: Sequence[PipelineSpec]) -> None:
        if not self._choices.only:
            return
        if self._request.idle_seconds or self._earlier or self._later:
            raise Refused(
                "`only` is for a script with one run(), since each later one comes after all before it."
            )
        if any(stage.callback for pipeline in pipelines for stage in pipeline.stages):
            raise Refused(
                "`only` is for a script without callbacks, since a callback needs all of its stage. Use `rerun` and "
                "`keep`."
            )

    def _check_uids(self, uids: set[str], others: set[str]) -> None:
        """Refuses a uid that the script has chosen, and that another of its batches has in the session."""
        tasks = (uid for uid, task in self._state.tasks.items() if task.stage.pipeline.spec.uid in others)
        for uid in uids.intersection(chain(others, tasks)):
            raise Refused(
                f"the session has the uid '{uid}' from another run() of the script. Choose another."
            )

    def _unseen_functions(self, uids: Iterable[str]) -> list[str]:
        stored = (task for uid in uids if (task := self._state.tasks.get(uid)) and task.state == DONE)
        if not (old := [task for task in stored if task.spec.call and not task.spec.call.code]):
            return []
        return [
            f"An earlier release ran {count(len(old), 'task')} with a function, such as {old[0].path}, and kept no "
            "digest. Those functions are taken to be unchanged; if one is not, name its tasks in `rerun`."
        ]
