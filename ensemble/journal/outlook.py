"""Finds the work of a session that can still run, if nothing more fails."""

from collections.abc import Iterator
from functools import cached_property

from ensemble.journal import skipping
from ensemble.journal.members import objects_of, parts_of
from ensemble.journal.order import graph_with_rests, node_of
from ensemble.journal.skipping import GroupOutcome
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import PipelineState, StageState, TaskState
from ensemble.model.states import CANCELED, DONE, FAILED


class Outlook:
    """Tells the unfinished tasks that will run from those that the pilot will skip, at one moment."""

    def __init__(self, state: SessionState, on_failure: str) -> None:
        self._state, self._on_failure = state, on_failure

    def stages(self, pipeline: PipelineState) -> Iterator[StageState]:
        """Yields the pipeline's stages that have a task or a callback that can still run."""
        if pipeline.ended or pipeline.spec.services:
            return
        doomed = self._doomed
        for stage in pipeline.stages:
            failures = _failures_in(stage, doomed, self._on_failure)
            stops = skipping.stops_pipeline(stage, failures, self._state.groups)
            has_tasks = stage.unfinished and (not doomed or _has_rest_to_run(stage) or self.objects(stage))
            if has_tasks or (stage.spec.callback and not (stage.called_back or stops)):
                yield stage
            if stops:
                return

    def tasks(self, stage: StageState) -> list[TaskState]:
        """Returns the tasks that can still run, of a stage that is ahead."""
        doomed = self._doomed
        return [task for task in stage.undone_where(lambda task: task.ended is None) if task not in doomed]

    def objects(self, stage: StageState) -> list[TaskState]:
        """Returns those of `tasks` that have an object, in no order. The others are the rests that have not ended."""
        doomed = self._doomed
        return [task for task in stage.in_memory if task.ended is None and task not in doomed]

    @cached_property
    def _doomed(self) -> set[TaskState]:
        """Returns the unfinished tasks that will be skipped. It is left empty where whole stages tell the same."""
        state = self._state
        may_skip = state.counts[FAILED] or state.counts[CANCELED]
        if not (may_skip and any(task.spec.after for task in state.examples())):
            return set()
        return _Skips(state, self._on_failure).tasks


class _Skips:
    """Applies the rules of skipping to each unfinished task, after all that it comes after.

    Each copy that it finds has an object, so no rest of a sweep is skipped.
    """

    def __init__(self, state: SessionState, on_failure: str) -> None:
        self.tasks: set[TaskState] = set()
        self._state, self._on_failure = state, on_failure
        self._outcomes: dict[str, GroupOutcome] = {}
        stages = {stage.spec.uid: stage for each in state.pipelines.values() for stage in each.stages}
        rests = {node_of(each): each for each in state.rests()}
        undone = [task for task in state.in_memory() if task.state != DONE]
        graph, nodes = graph_with_rests(state, undone, rests.values())
        dependents = {task.spec.uid: task for task in nodes if task.ended is None and task.spec.after}
        for node in graph.in_order():
            if stage := stages.get(node):
                self._skip_after(stage)
            elif task := dependents.get(node):
                outcomes = [self._outcome(dependency.group) for dependency in task.spec.after]
                if not skipping.reason_to_skip(task, outcomes):
                    continue
                if sweep := rests.get(node):
                    others = set(objects_of(sweep))
                    task.stage.make_rest(sweep)
                    self.tasks.update(set(objects_of(sweep)) - others)
                else:
                    self.tasks.add(task)

    def _skip_after(self, stage: StageState) -> None:
        if not (failures := _failures_in(stage, self.tasks, self._on_failure)):
            return
        stages = stage.pipeline.stages
        later = stages[stages.index(stage) + 1 :]
        spared = skipping.spared(later[0], failures, self._state.groups) if later else set()
        for each in later[:1] if spared else later:
            self.tasks.update(set(each.undone_where(lambda task: task.ended is None)) - spared)

    def _outcome(self, group: str) -> GroupOutcome:
        if (outcome := self._outcomes.get(group)) is None:
            outcome = self._outcomes[group] = GroupOutcome()
            for task in self._members(group, outcome.done):
                expected = CANCELED if task in self.tasks else DONE
                outcome.add(task, expected if task.ended is None else task.state, self._on_failure)
        return outcome

    def _members(self, group: str, done: set[str]) -> Iterator[TaskState]:
        """Yields the members that have an object. The others are done or will be, and are added to `done`."""
        for part in parts_of(group, self._state):
            if not isinstance(part, str):
                tasks = objects_of(part.sweep)
                done |= set(part.uids).difference(task.spec.uid for task in tasks)
                yield from tasks
            elif task := self._state.tasks.get(part):
                yield task


def _has_rest_to_run(stage: StageState) -> bool:
    return any(each.rest.ended is None for each in stage.sweeps)


def _failures_in(stage: StageState, doomed: set[TaskState], on_failure: str) -> list[TaskState]:
    failures = skipping.failures_in(stage, on_failure)
    if doomed and skipping.blocks(CANCELED, False, on_failure):
        failures += (task for task in stage.in_memory if task in doomed)
    return failures
