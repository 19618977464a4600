"""Finds a workflow's tasks by their uids. A copy of a sweep is made only when it is asked for."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count

from ensemble.model.copies import uids_in
from ensemble.model.task import PipelineSpec, StageSpec, TaskSpec


class TaskPlaces(Mapping[str, TaskSpec]):
    """Maps uids to tasks, in the workflow's order."""

    def __init__(self, pipelines: Iterable[PipelineSpec]) -> None:
        self.stages: dict[str, tuple[PipelineSpec, StageSpec]] = {}
        """By the task's uid."""
        self._positions: dict[str, int] = {}
        for pipeline in pipelines:
            for stage in pipeline.stages:
                uids = uids_in(stage)
                self.stages.update(dict.fromkeys(uids, (pipeline, stage)))
                self._positions.update(zip(uids, count()))

    def __getitem__(self, uid: str) -> TaskSpec:
        return self.stages[uid][1].tasks[self._positions[uid]]

    def __contains__(self, uid: object) -> bool:
        return uid in self.stages

    def __iter__(self) -> Iterator[str]:
        return iter(self.stages)

    def __len__(self) -> int:
        return len(self.stages)
