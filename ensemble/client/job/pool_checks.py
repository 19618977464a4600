"""Holds a session's pools against its budget and the site's rules, and says what will not work as it is written."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache
from math import ceil

from msgspec.structs import replace

from ensemble.batch.registry import SYSTEMS
from ensemble.client.job import durations
from ensemble.client.job.chains import with_known_limit
from ensemble.client.job.request import RunRequest
from ensemble.client.job.target import JobPlan
from ensemble.exceptions import Refused
from ensemble.journal.node_hours import greatest_cost
from ensemble.journal.pools import JobSize, Pool, Pools
from ensemble.model.shape import Shape
from ensemble.text import count
from ensemble.workflow.sweeps import walks

_SLACK = 1e-9
_GOES_ON = "only while `ensemble run` or your script is there. Otherwise continue with `ensemble resume`."


def least_cost(pool: Pool) -> float:
    """Returns the node hours of the smallest job that the pool's description allows for."""
    job = pool.settings.job
    return greatest_cost(
        JobSize(job.min_nodes or job.nodes, job.min_minutes or job.minutes, node_share=pool.node_share)
    )


def check_budget(request: RunRequest, pools: Pools) -> None:
    """Refuses a `max_node_hours` that is below one job of some pool."""
    pool = max(pools.pools, key=least_cost)
    if 0 < pools.max_node_hours < (cost := least_cost(pool)) - _SLACK:
        job, one = pool.settings.job, f"one job of the pool '{pool.name}'" if pool.name else "one job"
        share = f"{pool.node_share:.0%} of " if pool.node_share < 1 else ""
        size = (
            f"{share}{count(job.min_nodes or job.nodes, 'node')} for {job.min_minutes or job.minutes:,} min"
        )
        raise Refused(
            f"{request.budget_place or request.resource_place}max_node_hours: {pools.max_node_hours:,g} is less "
            f"than {one} can cost: {_rounded_up(cost)}, with {size}. Raise it, or ask for a smaller or shorter job."
        )


def _rounded_up(node_hours: float) -> str:
    return f"{ceil(100 * node_hours - _SLACK) / 100:,.10g}"


def warnings(request: RunRequest, pools: Pools, plans: Mapping[str, JobPlan]) -> Iterator[str]:
    yield from _lacking_capabilities(pools)
    if next(iter(plans.values())).setting == "submitted":
        yield from _site_limits(pools)
        yield from _need_of_a_client(pools, next(iter(plans.values())).config.resource)
    yield from _too_much_work(request, pools, plans)


def _lacking_capabilities(pools: Pools) -> Iterator[str]:
    system = SYSTEMS[pools.pools[0].settings.job.system]
    jobs = [pool.settings.job for pool in pools.pools]
    if system.name == "local":
        if any(job.min_minutes for job in jobs) or any(pool.shrink for pool in pools.pools):
            yield "`min_walltime` and `shrink` have no effect on this computer."
        return
    if any(job.min_nodes for job in jobs) and not system.takes_min_nodes:
        yield f"{system.title} cannot start a job with fewer nodes than it asks for, so `min_nodes` fills no gaps."
    if any(job.min_minutes for job in jobs) and not system.takes_min_minutes:
        yield f"{system.title} cannot start a job with less time than it asks for, so `min_walltime` fills no gaps."
    if any(pool.shrink for pool in pools.pools) and not system.can_shrink:
        yield f"{system.title} cannot take nodes back from a running job, so `shrink` has no effect."


def _site_limits(pools: Pools) -> Iterator[str]:
    wanted: Counter[tuple[str, int]] = Counter()
    for pool in pools.pools:
        job = pool.settings.job
        wanted[job.queue, job.max_submitted] += pool.max_jobs
        if not job.allows_chains and pools.max_allocations != 1:
            yield (
                f"The site's rules forbid chains of jobs in the queue '{job.queue}', so none follows one that "
                "uses up its time there. Then continue with `ensemble resume`."
            )
    for (queue, most), jobs in wanted.items():
        if 0 < most < jobs:
            limit = f"{count(most, 'job')} of yours at a time"
            yield f"The queue '{queue}' takes {limit}, and `max_jobs` would allow {jobs:,}."
    if 0 < pools.max_allocations < wanted.total():
        yield (
            f"`max_allocations` is {pools.max_allocations:,}, so the {wanted.total():,} jobs that `max_jobs` allows "
            "will not be there at once."
        )


def _need_of_a_client(pools: Pools, machine: str) -> Iterator[str]:
    if pools.max_allocations == 1 and pools.counts_every_job:
        return
    jobs = [with_known_limit(pool.settings.job) for pool in pools.pools]
    if not any(job.submit_from_jobs for job in jobs):
        ahead = "some are queued ahead, and any others" if any(job.allows_chains for job in jobs) else "they"
        yield f"A job on {machine} cannot submit other jobs, so {ahead} are submitted {_GOES_ON}"
    elif queues := dict.fromkeys(job.queue for job in jobs if job.max_submitted == 1):
        full = [f"'{name}'" if name else "the default queue" for name in queues]
        yield (
            f"A user may have one job in {' and in '.join(full)}, so that job cannot submit the next. While no "
            f"other job runs, it is submitted {_GOES_ON}"
        )


def _too_much_work(request: RunRequest, pools: Pools, plans: Mapping[str, JobPlan]) -> Iterator[str]:
    """Warns where the tasks' declared durations cannot fit the jobs or the node hours that are allowed."""
    workflow = request.workflow
    if len(pools.pools) == 1 and pools.max_allocations:
        pool = pools.pools[0]
        config = replace(plans[pool.name].config, max_allocations=pools.max_allocations)
        yield from durations.warnings(workflow, config, pool.node, pool.rules)
    if not pools.max_node_hours:
        return

    @cache
    def fewest_nodes(shape: Shape, name: str) -> float:
        allowed = (pool for pool in pools.pools if name in ("", pool.name))
        return min(max(shape.nodes_worth(p.node, p.rules.share_cores)) * p.node_share for p in allowed)

    tasks = walks.all_models(workflow.pipelines)
    hours = sum(n * t.duration * fewest_nodes(t.shape, t.pool) for t, n in tasks if t.duration) / 3600
    if hours > pools.max_node_hours:
        yield (
            f"By their `duration`, the tasks take at least {round(hours, 2):,g} node hours, and `max_node_hours` is "
            f"{pools.max_node_hours:,g}. The run will stop before its end."
        )
