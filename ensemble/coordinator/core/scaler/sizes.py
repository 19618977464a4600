"""Fits a new job to its work and to the budget."""

from collections.abc import Iterable
from math import inf

from msgspec.structs import replace

from ensemble.coordinator.core.scaler.backlog import Kind, Work
from ensemble.coordinator.core.scaler.room import NewJobs
from ensemble.journal.node_hours import greatest_cost
from ensemble.journal.pools import JobSize

_START_SECONDS = 30
"""What a job that is no longer than its tasks need gets beyond that, for its pilot to start."""
_LOCAL_MINUTES = 366 * 24 * 60


def size_for(new: NewJobs, work: Work, peak: Work | None, later: Iterable[Kind] = ()) -> JobSize:
    """Returns the smallest job that runs as much of the `work` at once as the pool's largest would.

    The same holds for the `peak` of the work to come, where None stands for one that is not known. Each of the
    `later` tasks fits it too.
    """
    pool, largest = new.pool, new.pool.settings.job
    least = min(max(pool.least_nodes, largest.min_nodes), largest.nodes)
    suited = Work(filter(new.room().suits, (*work, *later)))
    min_nodes, nodes = new.nodes_for_each(suited, least), largest.nodes
    if peak is not None:
        nodes = max(new.nodes_for(new.room().take(each.copy()), min_nodes) for each in (work, peak))
    min_minutes = largest.min_minutes and max(largest.min_minutes, _minutes_for(new, suited))
    return _size(new, nodes, largest.minutes, largest.min_nodes and min_nodes, min_minutes)


def within(node_hours: float, size: JobSize, new: NewJobs, work: Work, may_shorten: bool) -> JobSize | None:
    """Returns the job, narrowed or else shortened so that it cannot cost more. None if it could then run nothing."""
    if node_hours == inf or (size.minutes and greatest_cost(size) <= node_hours):
        return size
    node_minutes = int(60 * node_hours / size.node_share + 1e-9)
    # As much of the work as possible stays within its reach.
    for least in sorted(_least_sizes(new, work), key=greatest_cost, reverse=True):
        assert least.minutes, "the least size has a time"
        nodes = (
            min(size.nodes, max(least.nodes, node_minutes // size.minutes)) if size.minutes else size.nodes
        )
        minutes = min(size.minutes or _LOCAL_MINUTES, node_minutes // nodes)
        if minutes >= least.minutes and (may_shorten or minutes == size.minutes):
            min_nodes = size.min_nodes and max(least.nodes, min(size.min_nodes, nodes))
            return _size(new, nodes, minutes, min_nodes, size.min_minutes)
    return None


def least_cost(new: NewJobs, work: Work, may_shorten: bool) -> float:
    """Returns the node hours of the smallest job that can run some of the work."""
    minutes = None if may_shorten else new.pool.settings.job.minutes
    sizes = (replace(size, minutes=minutes or size.minutes) for size in _least_sizes(new, work))
    return min(map(greatest_cost, sizes), default=0)


def _least_sizes(new: NewJobs, work: Work) -> set[JobSize]:
    """Returns the smallest job for each kind of task that suits the pool."""
    pool, largest = new.pool, new.pool.settings.job
    least = min(max(pool.least_nodes, largest.min_nodes), largest.nodes)
    alone = (Work([kind]) for kind in filter(new.room().suits, work))
    return {
        _size(new, new.nodes_for_each(each, least), max(largest.min_minutes, _minutes_for(new, each)), 0, 0)
        for each in alone
    }


def _minutes_for(new: NewJobs, work: Work) -> int:
    seconds = max((kind.seconds for kind in work), default=0)
    return min(new.minutes_for(seconds + _START_SECONDS), new.pool.settings.job.minutes or _LOCAL_MINUTES)


def _size(new: NewJobs, nodes: int, minutes: int | None, min_nodes: int, min_minutes: int) -> JobSize:
    return JobSize(
        nodes,
        minutes,
        min_nodes if min_nodes < nodes else 0,
        min_minutes if min_minutes < (minutes or 0) else 0,
        node_share=new.pool.node_share,
    )
