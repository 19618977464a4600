"""Sums tasks up by entry: all copies of one written task count as one, with what they come after."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise

from ensemble.journal.state import SessionState
from ensemble.journal.task_state import StageState, TaskState
from ensemble.model.graph import members_of
from ensemble.model.states import State
from ensemble.summary.kinds import program_of
from ensemble.views.report.findings.general_names import Named, general_names


@dataclass(eq=False)
class Entry:
    name: str
    number: int
    tasks: list[TaskState] = field(default_factory=list)
    """Those that the workflow has now, so none of the replaced ones."""
    after: dict["Entry", None] = field(default_factory=dict)

    @property
    def counts(self) -> Counter[State]:
        return Counter(task.state for task in self.tasks)


class Entries:
    def __init__(self, state: SessionState, tasks: Sequence[TaskState]) -> None:
        """The `tasks` are those of the state, and any replaced ones."""
        stages = _stage_names(tasks)
        named = [
            Named(stages[task.stage], _name(task), task.spec.values, bool(task.spec.after)) for task in tasks
        ]
        by_name: dict[tuple[str, str], Entry] = {}
        self.of: dict[TaskState, Entry] = {}
        for task, each, name in zip(tasks, named, general_names(named), strict=True):
            if (entry := by_name.get((each.scope, name))) is None:
                entry = Entry("/".join(filter(None, (each.scope, name))), len(by_name))
                by_name[each.scope, name] = entry
            self.of[task] = entry
        self.all = list(by_name.values())
        for task in state.tasks.values():
            self.of[task].tasks.append(task)
        self._connect(state)

    def _connect(self, state: SessionState) -> None:
        @cache
        def in_group(group: str) -> dict[Entry, None]:
            members = map(state.tasks.get, members_of(group, state.groups))
            return dict.fromkeys(self.of[task] for task in members if task)

        for entry in self.all:
            for group in dict.fromkeys(each.group for task in entry.tasks for each in task.spec.after):
                entry.after |= in_group(group)
        for pipeline in state.pipelines.values():
            stages = (dict.fromkeys(self.of[task] for task in stage.tasks) for stage in pipeline.stages)
            for earlier, later in pairwise(filter(None, stages)):
                for entry in later:
                    entry.after |= earlier


def _name(task: TaskState) -> str:
    return task.spec.name or ("(Python calls)" if task.spec.call else f"({program_of(task.spec)})")


def _stage_names(tasks: Sequence[TaskState]) -> dict[StageState, str]:
    """Returns each stage's general path, without the parts that have no name and need none."""
    pipelines = list(dict.fromkeys(task.stage.pipeline for task in tasks))
    of_pipelines = general_names([Named("", each.spec.name, each.spec.values, False) for each in pipelines])
    named = {
        stage: Named(
            "services" if pipeline.spec.services else scope,
            stage.spec.name or (f"stage {position}" if len(pipeline.stages) > 1 else ""),
            pipeline.spec.values,
            True,
        )
        for pipeline, scope in zip(pipelines, of_pipelines, strict=True)
        for position, stage in enumerate(pipeline.stages, 1)
    }
    return {
        stage: "services" if stage.pipeline.spec.services else "/".join(filter(None, (each.scope, name)))
        for (stage, each), name in zip(named.items(), general_names(list(named.values())), strict=True)
    }
