"""Says when a task may start: after the pause that follows a failed attempt, and while its job has time left."""

from typing import Literal

from ensemble.journal.task_state import TaskState

_LONGEST_PAUSE = 60
_SIGNAL_SLACK = 2


def retries_used(task: TaskState) -> int:
    return sum(not each.excused for each in task.failed_attempts)


def pause(task: TaskState) -> float:
    """Returns the seconds before the next attempt. They double each time, and a free retry has none."""
    if task.failed_attempts[-1].excused:
        return 0
    first = task.spec.retry_pause
    return min(first * 2.0 ** min(retries_used(task) - 1, 20), max(first, _LONGEST_PAUSE))


def retry_time(task: TaskState) -> float:
    """Returns when the pause after the task's last failed attempt is over."""
    return (task.failed_attempts[-1].ended or 0) + pause(task)


def pause_left(task: TaskState, now: float, job: int) -> float:
    """Returns the seconds that a waiting task still has to pause in this job. A pause does not outlast its job."""
    if task.failed_attempts and task.failed_attempts[-1].job == job:
        return max(0, retry_time(task) - now)
    return 0


def time_needed(task: TaskState) -> float:
    """Returns the seconds that a job must have left, so that it is not too late for the task."""
    spec = task.spec
    if spec.recipe.checkpoint_signal:
        return max(spec.duration, spec.recipe.checkpoint_before + _SIGNAL_SLACK + 1)
    return spec.duration


def too_late_for(
    task: TaskState, now: float, deadline: float | None
) -> Literal["duration", "checkpoint"] | None:
    """Returns what too little of the job is left for, or None if the task may still start."""
    if deadline is not None and task.spec.duration > 0 and now + task.spec.duration > deadline:
        return "duration"
    return "checkpoint" if was_warned(task, now, deadline) else None


def was_warned(task: TaskState, now: float, deadline: float | None) -> bool:
    """Returns whether the time for the task's checkpoint signal has come.

    The wrappers count whole seconds, on other clocks.
    """
    recipe = task.spec.recipe
    return bool(
        recipe.checkpoint_signal and deadline and now >= deadline - recipe.checkpoint_before - _SIGNAL_SLACK
    )
