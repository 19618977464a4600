"""Remembers what the job's deadline, which can move, has meant for its tasks."""

from collections.abc import Iterable

from ensemble.coordinator.core.step_context import StepContext
from ensemble.journal.records import DeadlineChanged
from ensemble.journal.task_state import TaskState
from ensemble.pilot.core.events import ReadDeadline
from ensemble.readiness import timing


class Walltime:
    """Holds the tasks for which too little time is left, and knows which attempts were told to checkpoint."""

    def __init__(self, context: StepContext, can_move: bool) -> None:
        self._context, self._can_move = context, can_move
        self.deferred: dict[str, TaskState] = {}
        """By uid, the tasks that have to wait for another job."""
        self._warned: set[tuple[TaskState, int]] = set()
        """The attempts that may have got their checkpoint signal for a deadline that has moved since."""
        self._is_reading = False
        self._read_at: float | None = None

    def was_warned(self, task: TaskState) -> bool:
        context = self._context
        return (
            timing.was_warned(task, context.now, context.state.deadline)
            or (task, task.attempts) in self._warned
        )

    def move(self, deadline: float | None, running: Iterable[TaskState]) -> list[TaskState]:
        """Records the new deadline, and gives back the tasks that were deferred."""
        self._warned = {(task, task.attempts) for task in running if self.was_warned(task)}
        self._context.record(DeadlineChanged(self._context.now, deadline))
        deferred, self.deferred = self.deferred, {}
        return list(deferred.values())

    def confirm(self) -> bool:
        """Returns whether the deadline is known to stand at this moment. If not, it has it read."""
        if not self._can_move or self._read_at == self._context.now:
            return True
        if not self._is_reading:
            self._is_reading = True
            self._context.actions.append(ReadDeadline())
        return False

    def on_read(self) -> None:
        self._is_reading, self._read_at = False, self._context.now
