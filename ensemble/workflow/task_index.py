"""Indexes the compiled tasks of a workflow or a session, by uid and by pattern."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from ensemble.exceptions import Refused
from ensemble.model.task import PipelineSpec, StageSpec, TaskSpec
from ensemble.workflow.patterns import NamePattern, Names, NoMatch, Pattern

_ANY: NamePattern = ("", "")


class Position(NamedTuple):
    """Says where a stage stands."""

    pipeline: str
    stage: StageSpec
    earlier: str | None
    """The uid of the stage before it."""


class TaskIndex:
    """Finds tasks by uid or by pattern. It follows a script's changes at the cost of the stages that have changed.

    A pattern is matched name by name, and what each step has found is kept. So patterns that differ only in their
    last name share the search for their stages.
    """

    def __init__(self) -> None:
        self.pipelines: dict[str, PipelineSpec] = {}
        self.stages: dict[str, Position] = {}
        self.tasks: dict[str, tuple[TaskSpec, str]] = {}
        """Each task with the uid of its stage."""
        self._pipeline_names: Names[str] | None = None
        self._stage_names: dict[str | NamePattern, Names[StageSpec]] = {}
        self._task_names: dict[str | tuple[str | NamePattern, NamePattern], Names[str]] = {}

    def update(self, pipelines: Sequence[PipelineSpec]) -> list[str]:
        """Takes in pipelines that are new or have changed, and returns the uids of the tasks that have gone."""
        removed: list[str] = []
        # All that has gone is removed first, since it may have moved to another pipeline.
        for pipeline in pipelines:
            if (old := self.pipelines.get(pipeline.uid)) is None:
                self._pipeline_names = None
                continue
            kept = set(map(id, pipeline.stages))
            for stage in old.stages:
                if id(stage) not in kept:
                    removed += self._remove(stage, pipeline.uid)
        for pipeline in pipelines:
            self.pipelines[pipeline.uid] = pipeline
            earlier = None
            for stage in pipeline.stages:
                if (known := self.stages.get(stage.uid)) is None or known.stage is not stage:
                    self.tasks.update((task.uid, (task, stage.uid)) for task in stage.tasks)
                self.stages[stage.uid] = Position(pipeline.uid, stage, earlier)
                earlier = stage.uid
        self._stage_names.clear()
        self._task_names.clear()
        return [uid for uid in removed if uid not in self.tasks]

    def forget(self, uids: Sequence[str]) -> None:
        """Takes out these pipelines."""
        self.update([PipelineSpec(uid, ()) for uid in uids])
        for uid in uids:
            del self.pipelines[uid]
        self._pipeline_names = None

    def _remove(self, stage: StageSpec, pipeline: str) -> Iterator[str]:
        if (known := self.stages.get(stage.uid)) is None or known.pipeline != pipeline:
            return
        del self.stages[stage.uid]
        for task in stage.tasks:
            if self.tasks.get(task.uid, (None, None))[1] == stage.uid:
                del self.tasks[task.uid]
                yield task.uid

    def position_of(self, uid: str) -> Position:
        return self.stages[self.tasks[uid][1]]

    def name(self, uid: str) -> str:
        return (uid in self.tasks and self.tasks[uid][0].name) or uid

    def path(self, uid: str) -> str:
        pipeline, stage, _ = self.position_of(uid)
        return f"{self.pipelines[pipeline].name or pipeline}/{stage.name or stage.uid}/{self.name(uid)}"

    def is_service(self, uid: str) -> bool:
        return uid in self.tasks and self.pipelines[self.position_of(uid).pipeline].services

    def matching(self, pattern: Pattern, own: Position | None = None) -> list[str]:
        """Returns the uids of the tasks that a pattern matches, or raises LookupError with the nearest name.

        The names that it leaves out are those of the `own` stage and its pipeline, or else any. A task's uid names it
        wherever it is. No pattern matches a service.
        """
        if len(pattern.names) > 3 or ("",) in pattern.names:
            raise LookupError("expected task, stage/task or pipeline/stage/task.")
        *outer, name = pattern.names
        if own and not outer:
            tasks = self._tasks_of(own.stage)
        else:
            pipelines = outer[0] if len(outer) == 2 else own.pipeline if own else _ANY
            if len(outer) == 1 and self._is_only_a_pipeline(outer[0], pipelines):
                meant = Pattern((outer[0], _ANY, name), "")
                raise LookupError(f"that names a pipeline where a stage belongs. Did you mean '{meant}'?")
            tasks = self._tasks_in(pipelines, outer[-1] if outer else _ANY)
        if found := tasks.matching(name):
            return found
        if not outer and len(name) == 1 and name[0] in self.tasks and not self.is_service(name[0]):
            return [name[0]]
        if own and not outer and (elsewhere := self._elsewhere(name, own)):
            raise LookupError(
                f"there is no task '{pattern}' in this task's stage. Did you mean '{elsewhere}'?"
            )
        raise NoMatch("task", name, tasks)

    def _is_only_a_pipeline(self, name: NamePattern, pipelines: str | NamePattern) -> bool:
        """Returns whether a name is that of a pipeline, and of no stage in these `pipelines`."""
        if (pipelines, name) in self._task_names or self._stages_in(pipelines).matching(name):
            return False
        return bool(self._all_pipelines().matching(name))

    def _elsewhere(self, name: NamePattern, own: Position) -> str | None:
        """Returns a longer pattern that finds a task of this name, in the `own` pipeline if possible."""
        for pipelines in (own.pipeline, _ANY):
            for uid in islice(self._tasks_in(pipelines, _ANY).matching(name), 1):
                pipeline, stage, _ = self.position_of(uid)
                outer = [] if pipeline == own.pipeline else [self.pipelines[pipeline].name or "*"]
                return "/".join([*outer, stage.name or "*", "*".join(name)])
        return None

    def _tasks_of(self, stage: StageSpec) -> Names[str]:
        if stage.uid not in self._task_names:
            self._task_names[stage.uid] = _by_name([stage])
        return self._task_names[stage.uid]

    def _tasks_in(self, pipelines: str | NamePattern, stages: NamePattern) -> Names[str]:
        """Returns the tasks of the matching stages. `pipelines` is a uid or a pattern."""
        if (pipelines, stages) not in self._task_names:
            if not (found := self._stages_in(pipelines).matching(stages)):
                raise NoMatch("stage", stages, self._stages_in(pipelines))
            tasks = self._tasks_of(found[0]) if len(found) == 1 else _by_name(found)
            self._task_names[pipelines, stages] = tasks
        return self._task_names[pipelines, stages]

    def _stages_in(self, pipelines: str | NamePattern) -> Names[StageSpec]:
        if pipelines not in self._stage_names:
            uids = [pipelines] if isinstance(pipelines, str) else self._pipelines_called(pipelines)
            stages = (stage for uid in uids for stage in self.pipelines[uid].stages)
            self._stage_names[pipelines] = Names((stage.name or stage.uid, stage) for stage in stages)
        return self._stage_names[pipelines]

    def _pipelines_called(self, name: NamePattern) -> list[str]:
        if found := self._all_pipelines().matching(name):
            return found
        raise NoMatch("pipeline", name, self._all_pipelines())

    def _all_pipelines(self) -> Names[str]:
        if self._pipeline_names is None:
            pipelines = (each for each in self.pipelines.values() if not each.services)
            self._pipeline_names = Names((each.name or each.uid, each.uid) for each in pipelines)
        return self._pipeline_names


def _by_name(stages: Iterable[StageSpec]) -> Names[str]:
    return Names((task.name or task.uid, task.uid) for stage in stages for task in stage.tasks)


def find_tasks(pipelines: Iterable[PipelineSpec], patterns: Iterable[str]) -> list[list[str]]:
    """Returns for each pattern the uids of the tasks that it matches. For a session, give its `pipeline_specs()`.

    A pattern is as in `after`, but what it leaves out may be any stage and any pipeline. Raises `Refused`, with the
    nearest name, if one matches nothing.
    """
    index = TaskIndex()
    index.update(list(pipelines))
    found = []
    for text in patterns:
        try:
            found.append(index.matching(Pattern.parse(text)))
        except LookupError as error:
            raise Refused(f"{text}: {error}" if "/" in text else str(error)) from None
    return found
