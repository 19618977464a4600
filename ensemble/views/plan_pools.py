"""Renders the part of a plan that is about pools: their jobs, those that come first, and what they can cost."""

from collections import Counter

from ensemble.journal.node_hours import greatest_cost
from ensemble.journal.pools import JobSize, Pool, Pools
from ensemble.text import count, printable
from ensemble.views import phrases
from ensemble.views.planned import Plan, node_hours

_JOBS_LISTED = 10


def as_json(plan: Plan) -> dict[str, object]:
    def sized(size: JobSize) -> dict[str, object]:
        return {
            "nodes": size.nodes,
            "walltime": size.minutes,
            "min_nodes": size.min_nodes or None,
            "min_walltime": size.min_minutes or None,
            "node_hours": None if plan.is_local else greatest_cost(size),
        }

    return {
        "max_node_hours": _most_in_all(plan),
        "max_allocations": _pools(plan).max_allocations or None,
        "jobs": [{"pool": job.pool, **sized(job.size)} for job in plan.jobs],
        "pools": [
            {
                "name": pool.name,
                "resource": plan.pools[pool.name].config.resource,
                "queue": pool.settings.job.queue or None,
                **sized(_largest(pool)),
                "max_jobs": pool.max_jobs,
                "shrink": pool.shrink,
                "batch_script": plan.pools[pool.name].batch_script,
            }
            for pool in _pools(plan).pools
        ],
    }


def facts(plan: Plan) -> list[tuple[str, str]]:
    pools = _pools(plan)
    jobs = f"{len(plan.jobs):,} at the start, up to {sum(pool.max_jobs for pool in pools.pools):,} at once"
    if pools.max_allocations:
        jobs += f", and {pools.max_allocations:,} in all"
        jobs += "" if pools.counts_every_job else " besides those that end idle or are preempted"
    rows = [("Tasks", f"{len(plan.state.tasks):,}"), ("Jobs", jobs)]
    if plan.node_hours is None:
        return rows
    at_once = sum(pool.max_jobs * greatest_cost(_largest(pool)) for pool in pools.pools)
    cost = f"up to {node_hours(plan.node_hours)} for the jobs at the start, and "
    if (most := _most_in_all(plan)) is None:
        cost += f"{node_hours(at_once)} for all that there can be at once. `max_node_hours` would limit the session."
    else:
        cost += f"{node_hours(most)} for the session"
    return [*rows, ("Cost", cost)]


def table(plan: Plan) -> list[str]:
    rows = [("POOL", "QUEUE", "JOBS", "NODES", "MINUTES", "NODE-HOURS EACH")]
    for pool in _pools(plan).pools:
        size, queue = _largest(pool), printable(pool.settings.job.queue)
        cost = "-" if plan.is_local else f"{round(greatest_cost(size), 2):,.10g}"
        rows.append(
            (pool.name or "-", queue or "-", f"{pool.max_jobs:,}", _nodes(size), _minutes(size), cost)
        )
    return phrases.table(rows)


def first_jobs(plan: Plan, everything: bool) -> list[str]:
    if not plan.jobs:
        return ["No job would be submitted before there is work for it."]
    alike, lines = (
        Counter(plan.jobs),
        ["Submitted at the start; more jobs follow as their work becomes ready:"],
    )
    for (pool, size), number in list(alike.items())[: None if everything else _JOBS_LISTED]:
        line = f"  {count(number, 'job')}{f' of {pool}' if pool else ''}: "
        line += f"{_nodes(size)} {'node' if size.nodes == 1 else 'nodes'}"
        line += f" for {_minutes(size)} min" if size.minutes else ""
        lines.append(line + (", queued behind another" if size.after else ""))
    more = len(alike) + 1 - len(lines)
    return lines + ([f"  ... and {more:,} more; --all lists them."] if more else [])


def _pools(plan: Plan) -> Pools:
    assert plan.config.pools is not None, "only such plans come here"
    return plan.config.pools


def _largest(pool: Pool) -> JobSize:
    job = pool.settings.job
    return JobSize(job.nodes, job.minutes, job.min_nodes, job.min_minutes, node_share=pool.node_share)


def _most_in_all(plan: Plan) -> float | None:
    """Returns the node hours that the session cannot pass until it is resumed; None if nothing limits them."""
    pools = _pools(plan)
    limits = [pools.max_node_hours]
    if pools.counts_every_job:
        limits.append(pools.max_allocations * max(greatest_cost(_largest(pool)) for pool in pools.pools))
    return None if plan.is_local else min(filter(None, limits), default=None)


def _nodes(size: JobSize) -> str:
    return _range(size.min_nodes, size.nodes) + (f" ({size.node_share:.0%})" if size.node_share < 1 else "")


def _minutes(size: JobSize) -> str:
    return _range(size.min_minutes, size.minutes) if size.minutes else "-"


def _range(least: int, most: int) -> str:
    return f"{least:,}-{most:,}" if 0 < least < most else f"{most:,}"
