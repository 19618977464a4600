"""Implements `retry_memory`: what a task asks for after it has run out of memory."""

from bisect import bisect_left
from collections.abc import Callable
from math import ceil

from msgspec.structs import replace

from ensemble.journal.task_state import TaskState
from ensemble.model.cause import Cause
from ensemble.model.shape import Shape
from ensemble.readiness.timing import retries_used

_MOST_MB = 10**12
"""The most that `mem_per_process` takes. Where a node's memory is not known, any amount fits."""


def after_out_of_memory(
    task: TaskState, cause: Cause, fits: Callable[[Shape], bool]
) -> tuple[Shape | None, Cause]:
    """Returns the shape for the task's next attempt, or None if it has failed for good; and the cause to record.

    If the multiplied memory does not fit the job, the next attempt gets the most that does.
    """
    shape = task.spec.shape
    had = _largest(shape)
    killed = f"it was killed for using too much memory, with `mem_per_process` at {had:,} MB"
    if retries_used(task) >= task.spec.retries:
        return None, replace(cause, message=f"{killed}. Raise that, `retry_memory` or `retries`")
    amounts = range(had + 1, min(ceil(had * task.spec.retry_memory), _MOST_MB) + 1)
    fitting = bisect_left(amounts, True, key=lambda amount: not fits(_scaled(shape, amount)))
    if not fitting:
        remedy = "Choose nodes with more memory, or spread its ranks over more nodes"
        return None, replace(cause, message=f"{killed}, and the job has no room for more. {remedy}")
    amount = amounts[fitting - 1]
    note = ", which is all that the job has room for" if fitting < len(amounts) else ""
    return _scaled(shape, amount), replace(
        cause, message=f"{killed}. The next attempt gets {amount:,} MB{note}"
    )


def _largest(shape: Shape) -> int:
    return max(group.memory_mb for group in shape.groups)


def _scaled(shape: Shape, largest: int) -> Shape:
    """Returns the shape with all its ranks' memory raised in proportion, so that the most is `largest`."""
    had = _largest(shape)
    groups = (replace(group, memory_mb=-(-group.memory_mb * largest // had)) for group in shape.groups)
    return replace(shape, groups=tuple(groups))
