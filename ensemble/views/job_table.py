"""Shows a session's jobs for `ensemble status`: what each has asked for, what it does, and how much of it is in use."""

from collections.abc import Collection, Mapping
from typing import Any

from ensemble.batch.base import JobStatus
from ensemble.journal.jobs import Job
from ensemble.model.states import SUSPENDED
from ensemble.session.job_statuses import UNCLAIMED
from ensemble.text import count, duration
from ensemble.views import job_phrases, phrases
from ensemble.views.job_nodes import config_of
from ensemble.views.observer import Observer
from ensemble.views.occupancy import Occupancy

_ENDED_SHOWN = 3


class JobTable:
    """Shows the jobs at one moment, as text or as JSON."""

    def __init__(self, observer: Observer, occupancies: Mapping[int, Occupancy], now: float) -> None:
        self._observer, self._state, self._occupancies, self._now = observer, observer.state, occupancies, now

    def lines(self) -> list[str]:
        """Returns a row for each live job and for the last few that have ended. Earlier ones are summed up."""
        jobs = job_phrases.listed(self._state)
        live = [job for job in jobs if job.ended is None]
        ended = sorted((job for job in jobs if job.ended is not None), key=lambda job: -(job.ended or 0))
        shown = ended if len(ended) <= _ENDED_SHOWN + 1 else ended[:_ENDED_SHOWN]
        rows: list[tuple[str, ...]] = [("JOB", "ID", "POOL", "QUEUE", "STATE", "NODES", "IN USE", "NOTE")]
        rows += [self._row(job) for job in (*live, *sorted(shown, key=lambda job: job.number))]
        return [*phrases.filled_table(rows), *job_phrases.summed_up(ended[len(shown) :])]

    def as_json(self) -> list[dict[str, Any]]:
        return [self._as_json(job) for job in job_phrases.listed(self._state)]

    def _as_json(self, job: Job) -> dict[str, Any]:
        occupancy, size = self._occupancies.get(job.number), job.size
        request = config_of(job, self._observer.config).job
        nodes = size.nodes if size else (job.handle and job.handle.nodes) or request.nodes
        minutes = size.minutes if size else request.minutes
        return {
            **job_phrases.as_json(job),
            "state": SUSPENDED if self.is_suspended(job) else job.state,
            "queue": request.queue or None,
            "size": {
                "nodes": nodes,
                "min_nodes": (size and size.min_nodes) or nodes,
                "walltime": minutes,
                "min_walltime": (size and size.min_minutes) or minutes,
            },
            "waits": queue_as_json(self.in_the_queue(job)),
            "deadline": job.deadline if job.has_pilot else None,
            **use_as_json([occupancy] if occupancy else []),
        }

    def in_the_queue(self, job: Job) -> JobStatus | None:
        """Returns the batch system's word on a job that waits there."""
        status = self._status(job)
        return status if status and status.phase == "queued" and job.started is None else None

    def is_suspended(self, job: Job) -> bool:
        status = self._status(job)
        return status.is_suspended if status else job.state == SUSPENDED

    def _status(self, job: Job) -> JobStatus | None:
        return self._observer.status_of(job) if job.ended is None and self._state.ended is None else None

    def _row(self, job: Job) -> tuple[str, ...]:
        occupancy = self._occupancies.get(job.number)
        return (
            *job_phrases.first_cells(job),
            phrases.line(job_phrases.queue_of(job), 30),
            SUSPENDED if self.is_suspended(job) else job.state,
            job_phrases.nodes(job),
            use_in_words([occupancy]) if occupancy else "",
            self._of_a_live_job(job) if job.ended is None else _of_an_ended_job(job),
        )

    def _of_a_live_job(self, job: Job) -> str:
        status = self._status(job)
        if status and status.phase == "ended":
            return "it has ended, which the journal does not have yet"
        if job.closing:
            why = job_phrases.ending(job)
            return "ending" + (f": {why}" if why else "")
        if job.is_joined and job.started is None:
            return "its pilot is starting"
        if job.handle is None and job.started is None:
            return (
                "it waits for somebody who can submit it"
                if status in (None, UNCLAIMED)
                else "being submitted"
            )
        note = self._of_a_queued_job(job, status) if job.started is None else self._of_a_running_job(job)
        # Of a job that has joined, another host learns only the end.
        return note if status or job.is_joined else f"{note}; no word of it from here"

    def _of_a_queued_job(self, job: Job, status: JobStatus | None) -> str:
        parts = [f"submitted {duration(max(0, self._now - job.submitted))} ago"]
        before = self._state.jobs[job.size.after - 1] if job.size and job.size.after else None
        if before and before.ended is None:
            parts.append(f"it follows {job_phrases.name(before)}")
        elif status and status.phase == "running":
            parts.append("its pilot is starting")
        elif status and status.words:
            parts[0] += f" ({status.words})"
        if status and status.start:
            parts.append(f"estimated start {status.start}")
        return "; ".join(parts)

    def _of_a_running_job(self, job: Job) -> str:
        if job.ready is None:
            return "its workers are starting"
        if self.is_suspended(job):
            return "this time counts against no limit"
        ran = f"running for {duration(max(0, self._now - (job.started or 0)))}"
        return ran + (f"; {duration(max(0, job.deadline - self._now))} left" if job.deadline else "")


def _of_an_ended_job(job: Job) -> str:
    ran = [] if job.started is None else [f"ran for {duration(max(0, (job.ended or 0) - job.started))}"]
    why = job_phrases.ending(job)
    if job.cause and (job.handle is None or why == "pilot"):  # The kind alone says nothing of these.
        why = phrases.ends(job.cause.message, 160)
    return "; ".join(filter(None, [*ran, why]))


def use_in_words(jobs: Collection[Occupancy]) -> str:
    cores, gpus = sum(job.cores for job in jobs), sum(job.gpus for job in jobs)
    use = f"{phrases.number(sum(job.cores_held for job in jobs))} of {count(cores, 'core')}"
    return use + (
        f", {phrases.number(sum(job.gpus_held for job in jobs))} of {count(gpus, 'GPU')}" if gpus else ""
    )


def use_as_json(jobs: Collection[Occupancy]) -> dict[str, dict[str, float] | None]:
    if not jobs:
        return {"cores": None, "gpus": None}
    return {
        "cores": {
            "held": round(sum(job.cores_held for job in jobs), 3),
            "total": sum(job.cores for job in jobs),
        },
        "gpus": {
            "held": round(sum(job.gpus_held for job in jobs), 3),
            "total": sum(job.gpus for job in jobs),
        },
    }


def queue_as_json(status: JobStatus | None) -> dict[str, str | None] | None:
    return {"reason": status.words or None, "start": status.start or None} if status else None
