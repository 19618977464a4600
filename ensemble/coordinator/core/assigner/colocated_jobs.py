"""Remembers which job has the tasks of each `colocate` label. The job's own `Colocation` then picks the nodes."""

from dataclasses import dataclass

from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState


@dataclass(slots=True)
class _Label:
    job: int
    tasks: int = 0
    """How many of its tasks the job holds or has run."""
    is_crowded: bool = False
    """Whether one of them has become overdue since the last one started."""


class ColocatedJobs:
    """Holds the job of each label that is in use."""

    def __init__(self, state: SessionState) -> None:
        self._state = state
        self._labels: dict[str, _Label] = {}

    def label_of(self, task: TaskState) -> str:
        """Returns what the task shares with those that it is to run beside; nothing if there are none."""
        if not (label := task.spec.colocate):
            return task.spec.uid if task.spec.uid in self._labels else ""
        named = self._state.tasks.get(label)
        # A task that has a job decides for itself, wherever those that it names have gone.
        return label if named is None or named.holder or named.job else named.spec.colocate or label

    def job_for(self, label: str) -> int:
        """Returns the number of the label's job, or 0."""
        if (named := self._state.tasks.get(label)) and (named.holder or named.job):
            return named.holder or named.job
        return known.job if (known := self._labels.get(label)) else 0

    def add(self, label: str, job: int) -> None:
        """Notes that the job has got a task of the label. The label stays with the job that had its first."""
        if (known := self._labels.setdefault(label, _Label(job))).job == job:
            known.tasks += 1

    def remove(self, label: str, job: int) -> None:
        """Notes that the job has returned a task of the label."""
        if (known := self._labels.get(label)) and known.job == job:
            known.tasks -= 1
            if known.tasks <= 0:
                del self._labels[label]

    def forget_label(self, label: str) -> None:
        self._labels.pop(label, None)

    def forget_job(self, job: int) -> None:
        self._labels = {label: known for label, known in self._labels.items() if known.job != job}

    def is_tied(self, task: TaskState, label: str) -> bool:
        """Returns whether a held task has others of its label in its job, from which a recall would part it."""
        if task.spec.uid in self._labels or label in self._state.tasks:
            return True
        return (known := self._labels.get(label)) is not None and known.tasks > 1

    def is_crowded(self, label: str) -> bool:
        return (known := self._labels.get(label)) is not None and known.is_crowded

    def set_crowded(self, label: str, is_crowded: bool) -> None:
        if known := self._labels.get(label):
            known.is_crowded = is_crowded
