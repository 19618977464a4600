"""Measures how long a way each task still has to go, so that the longest chains can start first."""

from collections.abc import Collection

from ensemble.journal.outlook import graph_of
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import PipelineState, TaskState

_SHARE_UNMEASURED = 8
"""All is measured again once one task in so many is new, which keeps the cost of each addition constant."""


class Ways:
    """Holds for each task the seconds from its start to the end of all that comes after it.

    It is built from the state alone. Unless a task has `after`, all ways are 0: such workflows are promised the
    order in which their tasks become ready.
    """

    def __init__(self, state: SessionState) -> None:
        self._state = state
        self.seconds: dict[str, float] = {}
        """By uid. It is empty while ways are not in use."""
        self._usual_duration, self._added = 1.0, 0
        if any(task.spec.after for task in state.examples()):
            self._measure_all()

    def add(self, pipelines: Collection[PipelineState]) -> None:
        """Takes in pipelines that are new or have been revised."""
        stages = (stage for pipeline in pipelines for stage in pipeline.stages[pipeline.opened :])
        tasks = [task for stage in stages for task in stage.tasks]
        if not (self.seconds or any(task.spec.after for task in tasks)):
            return
        self._added += len(tasks)
        if not self.seconds or self._added * _SHARE_UNMEASURED >= len(self._state.tasks):
            self._measure_all()
        else:
            self.seconds |= self._measure(tasks)

    def _measure_all(self) -> None:
        tasks = self._state.unfinished_tasks()
        durations = [task.spec.duration for task in tasks if task.spec.duration] or [1]
        self._usual_duration = sum(durations) / len(durations)
        self.seconds, self._added = self._measure(tasks), 0

    def _measure(self, tasks: Collection[TaskState]) -> dict[str, float]:
        own = {task.spec.uid: task.spec.duration or self._usual_duration for task in tasks}
        return graph_of(tasks, self._state.groups).longest_ways(own)
