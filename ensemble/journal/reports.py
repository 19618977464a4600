"""Defines what a job of a session with pools reports, and the records that end such a job."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ensemble.journal.records import JobEnded, Record, TasksReturned
from ensemble.journal.task_state import TaskState
from ensemble.model.cause import Cause


class Report(NamedTuple):
    """Holds the news of one job. The `end` comes after the other records."""

    job: int
    records: Sequence[Record]
    end: JobEnded | None = None


def ending(end: JobEnded, held: Iterable[TaskState]) -> list[Record]:
    """Returns the records that take back the tasks which a job still holds, and end it."""
    if not (uids := tuple(task.spec.uid for task in held)):
        return [end]
    cause = end.cause or Cause("canceled", "its job has ended")
    return [TasksReturned(end.time, uids, cause, job=end.job), end]
