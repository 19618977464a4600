"""Says whether a task is tried again after a failed attempt, and at what cost to its `retries`."""

from collections.abc import Callable

from msgspec.structs import replace

from ensemble.journal import records
from ensemble.journal.task_state import TaskState
from ensemble.model.attempt import AttemptEnd
from ensemble.model.shape import Shape
from ensemble.pilot.core.more_memory import after_out_of_memory
from ensemble.readiness.timing import retries_used

MOST_FREE_RETRIES = 5
"""How often a lost node costs a task none of its `retries`. A task may be what brings its nodes down."""


def retry(
    task: TaskState, now: float, end: AttemptEnd, fits: Callable[[Shape], bool]
) -> tuple[records.TaskRetried | None, AttemptEnd]:
    """Returns the record of a retry, or None if the task has failed for good; and how the attempt has ended."""
    if task.spec.retry_memory and end.cause and end.cause.kind == "out_of_memory":
        shape, cause = after_out_of_memory(task, end.cause, fits)
        end = replace(end, cause=cause)
        return records.TaskRetried(now, task.spec.uid, end, shape=shape) if shape else None, end
    return _plain_retry(task, now, end), end


def _plain_retry(task: TaskState, now: float, end: AttemptEnd) -> records.TaskRetried | None:
    free_retries = sum(each.excused and _kind(each.end) == "node_lost" for each in task.failed_attempts)
    if (
        _kind(end) == "node_lost"
        and free_retries < MOST_FREE_RETRIES
        and not task.stage.pipeline.spec.services
    ):
        return records.TaskRetried(now, task.spec.uid, end, excused=True)
    if _kind(end) in ("walltime", "preempted"):
        return records.TaskRetried(now, task.spec.uid, end, excused=True)
    if retries_used(task) < task.spec.retries:
        return records.TaskRetried(now, task.spec.uid, end)
    return None


def _kind(end: AttemptEnd) -> str | None:
    return end.cause.kind if end.cause else None
