"""Says before the first job what the site's rules mean for the further jobs of a session without pools."""

from msgspec.structs import replace

from ensemble.model.job import JobRequest
from ensemble.session import successors
from ensemble.session.config import Config
from ensemble.text import count

_ONLY_WITH_A_CLIENT = (
    "submitted only while `ensemble run` or your script is there. Otherwise continue with `ensemble resume`."
)


def warnings(config: Config, wanted_allocations: int) -> list[str]:
    """Returns what will need a client, or will not happen, if the user has allowed so many jobs."""
    job, machine, further = config.job, config.resource, config.max_allocations - 1
    if wanted_allocations > 1 and not job.allows_chains:
        return [
            f"{_queue(job, machine)} forbids chains of jobs, so this run gets one job, in spite of "
            f"max_allocations: {wanted_allocations:,}. For more, choose another `queue`."
        ]
    if not further:
        return []
    config = replace(config, job=(job := with_known_limit(job)))
    if job.max_submitted == 1:
        return [
            f"{_queue(job, machine)} takes one job of yours at a time, so later jobs are {_ONLY_WITH_A_CLIENT}"
        ]
    if job.submit_from_jobs:
        return []
    reason = f"A job on {machine} cannot submit another"
    if not (ahead := successors.most_queued(config, allocations=1)):
        return [f"{reason}, so later jobs are {_ONLY_WITH_A_CLIENT}"]
    rest = f" Those after that are {_ONLY_WITH_A_CLIENT}" if ahead < further else ""
    return [
        f"{reason}, so {count(ahead, 'more job')} of the same size will be queued behind the first. "
        f"What is not needed is canceled.{rest}"
    ]


def with_known_limit(job: JobRequest) -> JobRequest:
    """Returns the request with Slurm's limit on the user's jobs, unless its machine file has given one.

    That is only for warnings. A run finds the true limit by trying, which a wrong answer must not prevent.
    """
    if job.system != "slurm" or job.max_submitted:
        return job
    from ensemble.client.job.slurm_request import cluster_for  # Other machines are spared it.

    return replace(job, max_submitted=cluster_for(job.users_options).job_limit(job.queue, job.directives))


def _queue(job: JobRequest, machine: str) -> str:
    return f"The queue {job.queue} of {machine}" if job.queue else machine
