"""Finds out from a pool's latest jobs whether it has to wait before it submits another, or to give up."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from ensemble.journal.jobs import Job

_FIRST_PAUSE, _LONGEST_PAUSE = 2, 300
_MOMENTS = 60
"""A job that dies within so many seconds, and has not seen a task to its end, has died at once."""
_MOST_OF_ANY, _MOST_ACCIDENTS, _MOST_REFUSALS = 3, 6, 10
"""How many failures in a row pause a pool. A batch system that has taken its jobs before may only be down."""


class Setback(NamedTuple):
    """Describes a row of jobs that were refused or have failed. Jobs that were live together count once."""

    kind: Literal["site_limit", "backing_off", "paused"]
    job: Job
    """The last of them."""
    times: int

    @property
    def seconds(self) -> float:
        """Returns how long the pool waits after that job."""
        return min(_FIRST_PAUSE * 2.0 ** min(self.times - 1, 20), _LONGEST_PAUSE)


def setback_of(jobs: Sequence[Job], last_end: int) -> Setback | None:
    """Returns what holds back the pool that has had these jobs.

    `last_end` is how many jobs had been requested when any of the session's last left the batch system.
    """
    failed: list[Job] = []
    for job in reversed(jobs):
        if _has_worked(job):
            break
        if _has_failed(job):
            failed.append(job)
    times = _rounds(failed)
    was_accepted = any(job.handle and not job.refusal for job in jobs)
    if sum(_share_of_patience(job, was_accepted) for job in times) > 0.999:
        return Setback("paused", failed[0], len(times))
    refused: list[Job] = []
    for job in reversed(jobs):
        if job.number <= last_end or (job.handle and refused and job.number > refused[-1].jobs_at_end):
            break
        if job.refusal == "limit":
            refused.append(job)
        elif job.handle and not refused:
            break
    if refused and not (failed and failed[0].number > refused[0].number):
        return Setback("site_limit", refused[0], len(_rounds(refused)))
    return Setback("backing_off", failed[0], len(times)) if failed else None


def _has_worked(job: Job) -> bool:
    return job.has_ended_a_task or (job.has_run_a_task and not _has_failed(job))


def _has_failed(job: Job) -> bool:
    if job.ended is None or job.refusal == "limit":
        return False
    if job.refusal:
        return True
    if job.closing and job.closing.why != "own":
        # Scaling gives a cause to a job that could start none of the work for which it was requested.
        return job.closing.why == "idle" and job.closing.cause is not None
    if job.cause is None or job.cause.kind == "preempted":
        return False
    if job.started is None:
        return True
    if job.cause.kind not in ("pilot", "node_lost"):
        return False
    return not job.has_run_a_task or (job.heard.latest if job.heard else job.ended) - job.started < _MOMENTS


def _share_of_patience(job: Job, was_accepted: bool) -> float:
    if job.refusal:
        return 1 / (_MOST_REFUSALS if was_accepted else _MOST_OF_ANY)
    if job.closing and job.closing.why == "idle":
        return 1 / _MOST_OF_ANY
    cannot_start = job.handle and job.ready is None and job.cause and job.cause.kind in ("pilot", "walltime")
    return 1 / (_MOST_OF_ANY if cannot_start else _MOST_ACCIDENTS)


def _rounds(latest_first: list[Job]) -> list[Job]:
    """Returns those of the jobs that were requested when the end of the one before was known."""
    rounds: list[Job] = []
    for job in reversed(latest_first):
        if not rounds or job.number > rounds[-1].jobs_at_end:
            rounds.append(job)
    return rounds
