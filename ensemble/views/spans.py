"""Lays a session's jobs and attempts out in time, for the accounts and the report's charts."""

from dataclasses import dataclass
from typing import Literal

from ensemble.journal import node_hours
from ensemble.journal.jobs import Job
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState
from ensemble.model.attempt import Attempt
from ensemble.model.states import CANCELED, DONE, FAILED, RUNNING, State
from ensemble.session.config import Config
from ensemble.views.job_nodes import JobNodes

Result = Literal["done", "running", "checkpointed", "preempted", "failed", "canceled"]
_RESULTS: dict[State, Result] = {DONE: "done", RUNNING: "running", FAILED: "failed", CANCELED: "canceled"}


class JobSpan(JobNodes):
    """Holds the nodes of a job that has started, and its times in their order, whatever the clocks have done."""

    def __init__(self, job: Job, config: Config, now: float) -> None:
        super().__init__(job, config)
        assert job.started is not None, "only a job that has started has a span"
        self.started = job.started
        self.ended = max(job.started, node_hours.held_until(job, now))
        self.ready = self.ended if job.ready is None else min(max(job.ready, job.started), self.ended)
        """The end of its start-up."""

    @property
    def node_share(self) -> float:
        """Returns the part of a node that all the job's cores or GPUs on it count as."""
        return self.job.size.node_share if self.job.size else self.config.job.node_share

    @property
    def absent_nodes(self) -> int:
        """Returns how many nodes were paid for, although their workers never joined."""
        return (node_hours.nodes_held(self.job) or self.config.job.nodes) - len(self.nodes)

    def end_of(self, node: str) -> float:
        """Returns until when the job has had one of its nodes."""
        return min(max(self.job.released.get(node, self.ended), self.ready), self.ended)

    def unsuspended(self, time: float) -> float:
        """Returns a time as a clock would have it that stood still while the job was suspended."""
        if not self.job.suspensions:
            return time
        return time - sum(max(0, min(until or time, time) - since) for since, until in self.job.suspensions)

    def seconds(self, start: float, end: float) -> float:
        return self.unsuspended(end) - self.unsuspended(start)


@dataclass(eq=False, slots=True)
class AttemptSpan:
    """Holds an attempt, with times that lie within those of its job."""

    task: TaskState
    attempt: Attempt
    job: JobSpan
    started: float
    ended: float

    @property
    def result(self) -> Result:
        attempt, cause = self.attempt, self.attempt.end.cause
        if cause is None or cause.kind not in ("walltime", "preempted"):
            return _RESULTS[attempt.state]
        if attempt.excused and self.task.spec_as_run.recipe.checkpoint_signal:
            return "checkpointed"
        return "preempted" if cause.kind == "preempted" else _RESULTS[attempt.state]

    @property
    def is_lost(self) -> bool:
        return self.result in ("preempted", "failed", "canceled")


def tasks_shown(state: SessionState) -> list[TaskState]:
    """Returns the workflow's tasks, and then the replaced ones that have run, since jobs were spent on them."""
    return [*state.tasks.values(), *(each.task for each in state.replaced if each.task.attempts)]


def spans(state: SessionState, config: Config, now: float) -> tuple[list[JobSpan], list[AttemptSpan]]:
    """Returns the jobs that have started, and all their attempts in the order of their starts."""
    jobs = {job.number: JobSpan(job, config, now) for job in state.jobs if job.started is not None}
    attempts = []
    for task in tasks_shown(state):
        for attempt in task.all_attempts:
            job = jobs[attempt.job]
            started = min(max(attempt.started, job.ready), job.ended)
            ended = job.ended if attempt.ended is None else min(max(attempt.ended, started), job.ended)
            attempts.append(AttemptSpan(task, attempt, job, started, ended))
    attempts.sort(key=lambda each: (each.attempt.job, each.started))
    return list(jobs.values()), attempts
