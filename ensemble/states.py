"""Names the states of a user's pipelines, stages and tasks, with EnTK's names."""

from typing import Final

INITIAL = "DESCRIBED"
SCHEDULING = "SCHEDULING"
SUSPENDED = "SUSPENDED"
SCHEDULED = "SCHEDULED"
SUBMITTING = "SUBMITTING"
"""The task has been started. EnTK has no state of its own for one that runs."""
COMPLETED = "EXECUTED"
DONE: Final = "DONE"
FAILED: Final = "FAILED"
CANCELED: Final = "CANCELED"

FINAL = [DONE, FAILED, CANCELED]
state_numbers = {
    INITIAL: 1,
    SCHEDULING: 2,
    SUSPENDED: 3,
    SCHEDULED: 4,
    SUBMITTING: 5,
    COMPLETED: 6,
    DONE: 7,
    FAILED: 7,
    CANCELED: 7,
}
