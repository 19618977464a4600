"""Stops the tasks that run for longer than their `timeout`, or show no activity for their `stall_timeout`."""

from collections.abc import Callable
from functools import partial

from ensemble.coordinator.core.step_context import StepContext
from ensemble.journal.task_state import TaskState
from ensemble.model.cause import Cause
from ensemble.model.states import RUNNING
from ensemble.text import duration


class TaskTimers:
    """Measures each running task's own time. What it lost to a late start or a standstill is left out."""

    def __init__(self, context: StepContext, stop: Callable[[TaskState, Cause], None]) -> None:
        self._context, self._stop = context, stop
        self._began_at: dict[str, float] = {}
        """For each running task with a `timeout`."""
        self._active_at: dict[str, float] = {}
        """When each running task with a `stall_timeout` last showed activity."""

    def start(self, task: TaskState) -> None:
        if task.spec.timeout:
            self._began_at[task.spec.uid] = self._context.now
            self._check_for_timeout(task, task.attempts)
        if task.spec.stall_timeout:
            self._active_at[task.spec.uid] = self._context.now
            self._check_for_stall(task, task.attempts)

    def forget(self, uid: str) -> None:
        self._began_at.pop(uid, None)
        self._active_at.pop(uid, None)

    def on_began(self, uid: str) -> None:
        if uid in self._began_at:
            self._began_at[uid] = self._context.now
        self.on_active(uid)

    def on_active(self, uid: str) -> None:
        if uid in self._active_at:
            self._active_at[uid] = self._context.now

    def leave_out(self, seconds: float) -> None:
        for times in (self._began_at, self._active_at):
            for uid, time in times.items():
                times[uid] = min(time + seconds, self._context.now)

    def _check_for_timeout(self, task: TaskState, attempt: int) -> None:
        limit = _limit(task.spec.timeout, task.spec_as_run.timeout)
        if (
            not (limit and _still_runs(task, attempt))
            or (began_at := self._began_at.get(task.spec.uid)) is None
        ):
            return
        if (due := began_at + limit) > self._context.now:
            self._context.at(due, partial(self._check_for_timeout, task, attempt))
        else:
            message = f"it ran for longer than its timeout, {duration(limit)}"
            self._stop(task, Cause("timeout", f"{message}. Raise `timeout` if it needs more"))

    def _check_for_stall(self, task: TaskState, attempt: int) -> None:
        limit = _limit(task.spec.stall_timeout, task.spec_as_run.stall_timeout)
        if (
            not (limit and _still_runs(task, attempt))
            or (active_at := self._active_at.get(task.spec.uid)) is None
        ):
            return
        if (due := active_at + limit) > self._context.now:
            self._context.at(due, partial(self._check_for_stall, task, attempt))
        else:
            message = f"it wrote no output and used no CPU for {duration(limit)}"
            self._stop(task, Cause("stalled", f"{message}. Raise `stall_timeout` if that is normal"))


def _still_runs(task: TaskState, attempt: int) -> bool:
    """Returns whether the attempt is open. After an edit, another task may have the same uid and the same attempt."""
    return task.state == RUNNING and task.attempts == attempt


def _limit(present: float, at_start: float) -> float:
    """Returns an attempt's limit, or 0. An edit cannot lower it, since the worker reports only as often as before."""
    return present and max(present, at_start)
