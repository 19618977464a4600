"""Says what keeps a waiting task from asking for a place. The core acts on it, and the views put it in words."""

from typing import Literal

from ensemble.journal.task_state import TaskState
from ensemble.readiness import timing

Hindrance = Literal["outputs", "duration", "checkpoint", "inputs"]
"""Only its outputs are left to stage; too little of the job is left for one of these two; its inputs are not staged."""


def hindrance_of(task: TaskState, now: float, deadline: float | None) -> Hindrance | None:
    """Returns the first hindrance of a task whose pause, if it had one, is over."""
    if task.due:
        return "outputs"
    return timing.too_late_for(task, now, deadline) or ("inputs" if task.inputs_due else None)
