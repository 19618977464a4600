"""Finds the work of a session that can still run, if nothing more fails."""

from collections.abc import Iterable, Iterator
from functools import cached_property

from ensemble.journal import skipping
from ensemble.journal.skipping import GroupOutcome
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import PipelineState, StageState, TaskState
from ensemble.model.graph import Graph, Groups
from ensemble.model.states import CANCELED, DONE, FAILED
from ensemble.model.task import PipelineSpec, StageSpec, TaskSpec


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
            has_tasks = stage.unfinished and (not doomed or self.tasks(stage))
            if has_tasks or (stage.spec.callback and not (stage.called_back or stops)):
                yield stage
            if stops:
                return

    def tasks(self, stage: StageState) -> list[TaskState]:
        """Returns the tasks that can still run, of a stage that is ahead."""
        doomed = self._doomed
        return [task for task in stage.undone_where(lambda task: task.ended is None) if task not in doomed]

    @cached_property
    def _doomed(self) -> set[TaskState]:
        """Returns the unfinished tasks that will be skipped. It is left empty where whole stages tell the same."""
        state = self._state
        may_skip = state.counts[FAILED] or state.counts[CANCELED]
        if not (may_skip and any(task.spec.after for task in state.examples())):
            return set()
        return _Skips(state, self._on_failure).tasks


def graph_of(tasks: Iterable[TaskState], groups: Groups) -> Graph:
    """Returns the order among just these tasks. It looks at no others, so a summary need not load them."""
    by_stage: dict[StageState, list[TaskSpec]] = {}
    for task in tasks:
        by_stage.setdefault(task.stage, []).append(task.spec)

    def stages(pipeline: PipelineState) -> Iterator[StageSpec]:
        return (
            StageSpec(each.spec.uid, tuple(by_stage[each])) for each in pipeline.stages if each in by_stage
        )

    pipelines = dict.fromkeys(stage.pipeline for stage in by_stage)
    specs = [spec for each in by_stage.values() for spec in each]
    uids, named = {spec.uid for spec in specs}, {each.group for spec in specs for each in spec.after}
    among_these = {name: [uid for uid in groups[name] if uid in uids] for name in named if name in groups}
    return Graph((PipelineSpec(each.spec.uid, tuple(stages(each))) for each in pipelines), among_these)


class _Skips:
    """Applies the rules of skipping to each unfinished task, after all that it comes after."""

    def __init__(self, state: SessionState, on_failure: str) -> None:
        self.tasks: set[TaskState] = set()
        self._state, self._on_failure = state, on_failure
        self._outcomes: dict[str, GroupOutcome] = {}
        stages = {stage.spec.uid: stage for each in state.pipelines.values() for stage in each.stages}
        for node in Graph(state.pipeline_specs(), state.groups).in_order():
            if stage := stages.get(node):
                self._skip_after(stage)
            elif (task := state.tasks.get(node)) and task.ended is None and task.spec.after:
                outcomes = [self._outcome(dependency.group) for dependency in task.spec.after]
                if skipping.reason_to_skip(task, outcomes):
                    self.tasks.add(task)

    def _skip_after(self, stage: StageState) -> None:
        if not (failures := _failures_in(stage, self.tasks, self._on_failure)):
            return
        stages = stage.pipeline.stages
        later = stages[stages.index(stage) + 1 :]
        spared = skipping.spared(later[0], failures, self._state.groups) if later else set()
        for each in later[:1] if spared else later:
            self.tasks.update(task for task in each.tasks if task.ended is None and task not in spared)

    def _outcome(self, group: str) -> GroupOutcome:
        if (outcome := self._outcomes.get(group)) is None:
            outcome = self._outcomes[group] = GroupOutcome()
            for task in skipping.members(group, self._state.groups, self._state.tasks):
                expected = CANCELED if task in self.tasks else DONE
                outcome.add(task, expected if task.ended is None else task.state, self._on_failure)
        return outcome


def _failures_in(stage: StageState, doomed: set[TaskState], on_failure: str) -> list[TaskState]:
    failures = skipping.failures_in(stage, on_failure)
    if doomed and skipping.blocks(CANCELED, False, on_failure):
        failures += (task for task in stage.tasks if task in doomed)
    return failures
