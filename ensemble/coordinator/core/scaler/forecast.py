"""Foresees, from tasks' `duration`, what will have changed by the time that a new job starts."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import islice
from math import inf

from ensemble.journal.jobs import Job
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import StageState, TaskState
from ensemble.model.graph import members_of
from ensemble.model.states import DONE, PENDING, RUNNING

_SHORTEST_WAIT, _LONGEST_WAIT = 10, 600
_LARGEST_CLOCK_OFFSET = 600


def expected_wait(jobs: Sequence[Job]) -> float:
    """Returns how many seconds a new job is taken to need until it can run tasks.

    A job that comes early is paid for while it idles, so this is the shortest of the latest waits.
    """
    waits = (
        # A job's clock that is ahead would make its wait look longer.
        job.ready - max(0, time_in(job, 0)) - job.submitted
        for job in reversed(jobs)
        if job.ready is not None and job.size and not (job.size.after or job.is_joined)
    )
    latest = islice(waits, 3)
    return min(max(min(latest, default=0), _SHORTEST_WAIT), _LONGEST_WAIT)


def time_in(job: Job, now: float) -> float:
    """Returns what the job's own clock shows, to judge by its last report."""
    # A report that had lain unread looks like a clock that is behind.
    return now + (max(job.heard.latest - job.heard.time, -_LARGEST_CLOCK_OFFSET) if job.heard else 0)


def seconds_left(job: Job, now: float) -> float:
    return inf if job.deadline is None else job.deadline - time_in(job, now)


def changing(state: SessionState, tasks: Iterable[TaskState], now: float, wait: float) -> list[TaskState]:
    """Returns those of the unfinished tasks that will end within the `wait`, and those that will be ready then."""

    @cache
    def clock_of(number: int) -> tuple[float, float]:
        job = state.jobs[number - 1]
        return time_in(job, now), min(wait, seconds_left(job, now))

    def ends(task: TaskState) -> bool:
        if not (task.state == RUNNING and task.spec.duration and task.started is not None):
            return False
        time, seconds = clock_of(task.holder)
        # Of one that is overdue, nothing is known any more.
        return -_SHORTEST_WAIT < task.started + task.spec.duration - time <= seconds

    tasks = list(tasks)
    if not (ending := {task for task in tasks if task.holder and ends(task)}):
        return []

    def will_be_done(task: TaskState | None) -> bool:
        return task is None or task.state == DONE or task in ending

    @cache
    def group_ends(group: str) -> bool:
        return all(will_be_done(state.tasks.get(uid)) for uid in members_of(group, state.groups))

    @cache
    def is_open(stage: StageState) -> bool:
        pipeline = stage.pipeline
        if not pipeline.opened or pipeline.suspended:
            return False
        current, *following = pipeline.stages[pipeline.opened - 1 : pipeline.opened + 1]
        if stage is current:
            return True
        return stage in following and not current.spec.callback and all(map(will_be_done, current.tasks))

    def is_ready(task: TaskState) -> bool:
        return is_open(task.stage) and all(group_ends(each.group) for each in task.spec.after)

    return [task for task in tasks if task in ending or (task.state == PENDING and is_ready(task))]
