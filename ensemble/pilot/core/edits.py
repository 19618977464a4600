"""Holds an edit of the workflow back until it can be applied, and has the replaced results moved aside after it."""

from collections.abc import Container

from ensemble.coordinator.core.step_context import StepContext
from ensemble.journal import records
from ensemble.journal.task_state import TaskState
from ensemble.pilot.core.events import MoveAside
from ensemble.session import work_requests
from ensemble.session.messages import Request, Revise


class Edits:
    """Says whether tasks may start. None does from an edit's arrival until its replaced results are out of the way.

    So no task runs beside its own earlier attempt, or beside one that still reads its earlier files. Nor does
    one run for an edit that a crash could still take back, since the journal is committed before the moves.
    """

    def __init__(self, context: StepContext) -> None:
        self._context = context
        self._waiting: Request | None = None
        self._stale: Container[str] = ()
        self._listed: Container[str] = ()
        # The nodes may remember the old names of what a client has moved a moment ago.
        self._is_move_due = context.state.replaced_count > 0
        self._is_moving = False

    @property
    def is_waiting(self) -> bool:
        return self._waiting is not None

    @property
    def holds_tasks_back(self) -> bool:
        return self._waiting is not None or self._is_move_due or self._is_moving

    def accept(self, request: Request, message: Revise) -> None:
        """Takes an edit, to be answered when it is applied. One that another has overtaken is refused at once."""
        context = self._context
        if request == self._waiting:
            return
        if self._waiting or message.is_overtaken(context.state):
            context.record(work_requests.overtaken(request, context.now))
            return
        self._waiting = request
        self._stale = {uid for uids in message.revision.reruns.values() for uid in uids}
        self._listed = {uid for uids in message.revision.members.values() for uid in uids}

    def makes_stale(self, task: TaskState) -> bool:
        """Returns whether the waiting edit has the task start over, or takes it out of the workflow."""
        uid = task.spec.uid
        return uid in self._stale or not (uid in self._listed or task.stage.pipeline.spec.submitted)

    def apply(self) -> None:
        """Records the waiting edit and its answer. The tasks that it makes stale must have stopped."""
        assert self._waiting is not None, "the caller has asked"
        request, self._waiting, self._is_move_due = self._waiting, None, True
        # It is not refused any more, since nothing else would take up the tasks that have been stopped for it.
        for record in work_requests.revised(request, self._context.now):
            self._context.record(record)

    def move_aside_if_due(self) -> None:
        if self._is_move_due and not self._is_moving:
            self._is_move_due, self._is_moving = False, True
            self._context.actions.append(MoveAside(self._context.state.replaced_count))

    def on_moved_aside(self, count: int) -> None:
        self._is_moving = False
        if count > self._context.state.moved_aside_count:
            self._context.record(records.MovedAside(self._context.now, count))
