"""Holds an edit of the workflow back until it can be applied."""

from collections.abc import Container

from ensemble.coordinator.core.step_context import StepContext
from ensemble.journal.task_state import TaskState
from ensemble.session import work_requests
from ensemble.session.messages import Request, Revise


class Edits:
    """Keeps the edit that waits for its stale tasks to stop. No task may start meanwhile.

    So none runs beside its own earlier attempt, or beside one that still reads its earlier files.
    """

    def __init__(self, context: StepContext) -> None:
        self._context = context
        self._waiting: Request | None = None
        self._stale: Container[str] = ()
        self._listed: Container[str] = ()

    @property
    def is_waiting(self) -> bool:
        return self._waiting is not None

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
        self._listed = message.revision.listed_uids()

    def makes_stale(self, task: TaskState) -> bool:
        """Returns whether the waiting edit has the task start over, or takes it out of the workflow."""
        uid = task.spec.uid
        return uid in self._stale or not (uid in self._listed or task.stage.pipeline.spec.submitted)

    def apply(self) -> None:
        """Records the waiting edit and its answer. The tasks that it makes stale must have stopped."""
        assert self._waiting is not None, "the caller has asked"
        request, self._waiting = self._waiting, None
        # It is not refused any more, since nothing else would take up the tasks that have been stopped for it.
        for record in work_requests.revised(request, self._context.now):
            self._context.record(record)
