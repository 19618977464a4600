"""Applies the records of a session with pools. This is a part of the transition function in `state.py`."""

from typing import TYPE_CHECKING

from ensemble.journal import records
from ensemble.journal.jobs import Job
from ensemble.journal.pools import JobSize, Pools
from ensemble.journal.task_state import TaskState
from ensemble.model.attempt import AttemptEnd
from ensemble.model.states import FAILED, FINAL, RUNNING

if TYPE_CHECKING:
    from ensemble.journal.state import SessionState


def define(state: "SessionState", record: records.PoolsDefined) -> None:
    """Gives the session its pools. The one job that it has had so far, if that is live, joins the unnamed pool.

    Without such a pool, that job is the user's own.
    """
    state.pools, state.holds = record.pools, {}
    live = state.live_jobs
    state.jobs_before = live[0].number - 1 if live else len(state.jobs)
    if record.pools is None:
        state.role = None
        return
    pool = record.pools.named("")
    for job in (job for job in live if job.size is None):
        job.has_run_a_task, job.is_joined = job.ready is not None, pool is None
        wanted = pool.settings.job if pool else None
        nodes = (job.handle and job.handle.nodes) or len(job.nodes) or (wanted.nodes if wanted else 1)
        job.settings, job.size = (
            pool.settings if pool else None,
            JobSize(nodes, wanted.minutes, node_share=wanted.node_share) if wanted else JobSize(nodes),
        )


def describe(job: Job, record: records.JobRequested, pools: Pools) -> None:
    """Fills in what a requested job has from its pool."""
    job.pool, job.size, job.is_joined = record.pool, record.size, record.own is not None
    pool, job.has_own_log = pools.named(record.pool), True
    job.settings = record.own or (pool.settings if pool else None)
    if job.settings is None:
        raise LookupError(f"job {record.number} is requested for the unknown pool {record.pool!r}")


def assign(state: "SessionState", record: records.TasksAssigned) -> None:
    for uid in record.uids:
        task = state.tasks[uid]
        if task.holder or task.state in FINAL:
            raise LookupError(f"task {uid} is assigned to job {record.job}, but is not free")
        task.holder = record.job
    state.last_turn = max((state.last_turn, *record.turns))


def take_back(state: "SessionState", record: records.TasksReturned) -> list[TaskState]:
    """Frees the returned tasks, and closes their open attempts. Returns those that have had one."""
    cut_off = []
    for uid in record.uids:
        task = state.tasks[uid]
        if task.holder != record.job:
            raise LookupError(f"task {uid} is returned by job {record.job}, which does not hold it")
        task.holder = 0
        if task.state == RUNNING:
            task.close_attempt(FAILED, record.time, AttemptEnd(cause=record.cause), excused=True)
            cut_off.append(task)
    return cut_off
