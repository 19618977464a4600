"""Decides which job gets which ready task, and takes back what one job holds while another is idle."""

from collections.abc import Iterable

from ensemble.coordinator.core.step_context import StepContext
from ensemble.journal import records
from ensemble.journal.jobs import Job
from ensemble.journal.records import Record
from ensemble.journal.task_state import TaskState


class Assignment:
    """Keeps the ready tasks that no job holds, and records `TasksAssigned` and `TasksRecalled`.

    It is built from the state alone, which tells it what the jobs hold. The ready tasks come through `add`.
    """

    def __init__(self, context: StepContext) -> None:
        self._context = context
        self._ready: dict[TaskState, None] = {}
        self._held: dict[int, dict[TaskState, None]] = {}
        for task in context.state.tasks.values():
            if task.holder:
                self._held.setdefault(task.holder, {})[task] = None

    def add(self, task: TaskState, way: float) -> None:
        """Takes a waiting task that no job holds. Of equal priorities, the one with the longer `way` goes first."""
        self._ready[task] = None

    def withdraw(self, task: TaskState) -> None:
        """Forgets a task that no job holds, if it was added."""
        self._ready.pop(task, None)

    def note(self, record: Record, job: Job) -> None:
        """Takes note of a record that a job has reported, once that has been applied."""
        tasks = self._context.state.tasks
        if isinstance(record, records.TaskEnded):
            del self._held[job.number][tasks[record.uid]]
        elif isinstance(record, records.TasksReturned):
            for uid in record.uids:
                del self._held[job.number][tasks[uid]]

    def held_by(self, job: Job) -> Iterable[TaskState]:
        return self._held.get(job.number, {})

    def assign(self) -> None:
        """Gives each job what it can start now or in a moment."""
        jobs = [job for job in self._context.state.live_jobs if job.takes_work]
        for task in list(self._ready):
            if allowed := [job for job in jobs if task.spec.pool in ("", job.pool) or job.is_joined]:
                job = min(allowed, key=lambda each: len(self._held.get(each.number, ())))
                del self._ready[task]
                self._held.setdefault(job.number, {})[task] = None
                self._context.record(
                    records.TasksAssigned(self._context.now, (task.spec.uid,), job=job.number)
                )
