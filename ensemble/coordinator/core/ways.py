"""Measures how long a way each task still has to go, so that the longest chains can start first."""

from collections.abc import Collection

from ensemble.journal.members import sweep_of
from ensemble.journal.order import graph_with_rests, node_of
from ensemble.journal.state import SessionState
from ensemble.journal.swept import SweepState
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
        """By uid, and for the rest of a sweep by its `node_of`. It is empty while ways are not in use."""
        self._usual_duration, self._added = 1.0, 0
        if any(task.spec.after for task in state.examples()):
            self._measure_all()

    def of(self, task: TaskState, default: float = 0) -> float:
        if not self.seconds:
            return default
        if (own := self.seconds.get(task.spec.uid)) is not None:
            return own
        return self.seconds.get(node_of(sweep), default) if (sweep := sweep_of(task)) else default

    def of_rest(self, sweep: SweepState) -> float:
        return self.seconds.get(node_of(sweep), 0)

    def add(self, pipelines: Collection[PipelineState]) -> None:
        """Takes in pipelines that are new or have been revised."""
        stages = [stage for pipeline in pipelines for stage in pipeline.stages[pipeline.opened :]]
        tasks = [task for stage in stages for task in stage.in_memory]
        sweeps = [each for stage in stages for each in stage.sweeps if each.rest.copies]
        if not (self.seconds or any(task.spec.after for task in (*tasks, *(each.rest for each in sweeps)))):
            return
        self._added += sum(len(stage.tasks) for stage in stages)
        if not self.seconds or self._added * _SHARE_UNMEASURED >= len(self._state.tasks):
            self._measure_all()
        else:
            self.seconds |= self._measure(tasks, sweeps)

    def _measure_all(self) -> None:
        tasks = [task for task in self._state.in_memory() if task.ended is None]
        sweeps = [each for each in self._state.rests() if each.rest.ended is None]
        timed = [task for task in (*tasks, *(each.rest for each in sweeps)) if task.spec.duration]
        seconds = sum(task.spec.duration * task.copies for task in timed)
        self._usual_duration = seconds / sum(task.copies for task in timed) if timed else 1
        self.seconds, self._added = self._measure(tasks, sweeps), 0

    def _measure(self, tasks: Collection[TaskState], sweeps: Collection[SweepState]) -> dict[str, float]:
        graph, nodes = graph_with_rests(self._state, tasks, sweeps)
        return graph.longest_ways({t.spec.uid: t.spec.duration or self._usual_duration for t in nodes})
