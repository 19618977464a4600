"""Has replaced results moved aside, one lot at a time."""

from collections import deque

from ensemble.coordinator.core.step_context import StepContext
from ensemble.journal import records
from ensemble.pilot.core.events import MoveAside


class Moves:
    """Keeps the moves that are due. No task starts while there are any.

    So none runs on the files of its earlier revision. Nor does one run for an edit that a crash could still take
    back, since the journal is committed before the moves.
    """

    def __init__(self, context: StepContext) -> None:
        self._context = context
        self.due: deque[MoveAside] = deque()
        """The first of them is under way while `is_moving`."""
        self.is_moving = False
        if (
            context.state.replaced_count
        ):  # The nodes may remember the old names of what a client has just moved.
            self.due.append(MoveAside(context.state.replaced_count))

    def start_next(self) -> None:
        if self.due and not self.is_moving:
            self.is_moving = True
            self._context.actions.append(self.due[0])

    def on_moved_aside(self, count: int) -> None:
        if self.is_moving:
            self.is_moving = False
            self.due.popleft()
        if count > self._context.state.moved_aside_count:
            self._context.record(records.MovedAside(self._context.now, count))
