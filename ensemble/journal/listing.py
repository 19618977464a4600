"""Lists tasks for a table, in which a sweep's copy has an object only while its row is made."""

from collections.abc import Iterable, Iterator
from copy import copy

from ensemble.journal.members import tasks_around
from ensemble.journal.state import SessionState
from ensemble.journal.swept import StageTasks, SweepState, progress_of
from ensemble.journal.task_state import TaskState


class Listing:
    """Holds tasks and whole sweeps, and can be walked any number of times, also by another thread.

    A copy that has no object in the session is listed as it was when this was made.
    """

    def __init__(self, parts: Iterable[TaskState | SweepState]) -> None:
        self._parts = [part if isinstance(part, TaskState) else _Copies(part) for part in parts]

    @classmethod
    def of_all(cls, state: SessionState) -> "Listing":
        """Returns the tasks of a whole state, in the order in which they were added."""
        stages = (stage.tasks for pipeline in state.pipelines.values() for stage in pipeline.stages)
        parts = (part for each in stages for part in (each if isinstance(each, list) else each.parts()))
        return cls(sorted(parts, key=first_index))

    def __iter__(self) -> Iterator[TaskState]:
        for part in self._parts:
            if isinstance(part, TaskState):
                yield part
            else:
                yield from part


def first_index(part: TaskState | SweepState) -> int:
    if isinstance(part, TaskState):
        return part.index
    return tasks_around(part).first + part.start


class _Copies:
    def __init__(self, sweep: SweepState) -> None:
        live, size = tasks_around(sweep), sweep.sweep.size
        self._sweep = SweepState(sweep.sweep, 0, copy(sweep.rest))
        self._tasks = StageTasks(first_index(sweep), size, StageTasks.peek)
        self._tasks.sweeps.append(self._sweep)
        self._tasks.take_rows(live, sweep.start, range(size))
        self._in_memory = {at - sweep.start: t for at, t in live.in_memory_among(sweep.positions).items()}

    def __iter__(self) -> Iterator[TaskState]:
        tasks, sweep, rest = self._tasks, self._sweep.sweep, self._sweep.rest
        progress = progress_of(rest)
        for at in range(sweep.size):
            if tasks.is_packed(at):
                yield tasks.peek(at)
            else:
                yield self._in_memory.get(at) or TaskState(
                    sweep.copy(at), rest.stage, tasks.first + at, *progress
                )
