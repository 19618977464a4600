"""Says for how long jobs have waited in the batch system's queue."""

from collections.abc import Iterable

from ensemble.journal.jobs import Job
from ensemble.session.config import Config
from ensemble.views.job_nodes import config_of


def time_in_queue(job: Job, config: Config, now: float) -> tuple[float, float] | None:
    """Returns from when until when a job was queued. One that was local, or the user's own, was in no queue."""
    is_own = job.is_joined or (job.handle and job.handle.inside)
    if is_own or job.refusal or config_of(job, config).job.system == "local":
        return None
    until = (job.ended or now) if job.started is None else job.started - job.setup_seconds
    return job.submitted, max(job.submitted, until)


def seconds_covered(stretches: Iterable[tuple[float, float]]) -> float:
    """Returns for how long any of the stretches of time lasts."""
    seconds, reached = 0.0, float("-inf")
    for start, end in sorted(stretches):
        seconds += max(0, end - max(start, reached))
        reached = max(reached, end)
    return seconds
