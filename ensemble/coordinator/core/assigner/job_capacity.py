"""Measures, by sums, which part of a job's nodes a task takes. Whether it fits at all is left to the scheduler."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from math import inf
from typing import NamedTuple

from ensemble.journal.jobs import Job
from ensemble.model.shape import Shape
from ensemble.scheduler.idle_job import IdleJob
from ensemble.scheduler.rules import Rules
from resource_configs.topology import Topology

WHOLE = 1 << 48
"""All that a job has of a resource. Parts of it are whole numbers, so that sums do not drift."""


class Demand(NamedTuple):
    """Says what one task takes of a job."""

    parts: tuple[int, ...]
    """Of its cores, GPUs, memory, scratch and launches."""
    at_once: int
    """How many such tasks the job can run at one time; 0 if they do not fit."""


class Capacity:
    """Holds the nodes that a job has for new tasks. Jobs with like nodes share one."""

    def __init__(self, nodes: Sequence[Topology], rules: Rules) -> None:
        self._idle = idle = IdleJob({str(number): node for number, node in enumerate(nodes)}, rules)
        self.has_gpus = any(node.gpus for node in idle.hardware)
        self._totals = (
            sum(len(node.cores) for node in idle.hardware) or inf,
            sum(len(node.gpus) for node in idle.hardware) or inf,
            sum(node.memory_mb or inf for node in idle.hardware),
            sum(node.scratch_mb or inf for node in idle.hardware),
            rules.max_launches or inf,
        )
        self._demands: dict[Shape, Demand] = {}

    def demand(self, shape: Shape) -> Demand:
        if (demand := self._demands.get(shape)) is None:
            demand = self._demands[shape] = self._measure(shape)
        return demand

    def _measure(self, shape: Shape) -> Demand:
        idle = self._idle
        if not idle.names:
            return Demand((0,) * len(self._totals), 0)
        at_once = max(1, idle.at_once(shape)) if idle.fits(shape) else 0
        needs = *idle.needs(shape), shape.memory_mb, shape.scratch_mb, idle.uses_launcher(shape)
        # Tasks that share cores take less in a full job than one of them does in the idle job.
        most = WHOLE // (at_once or 1)
        parts = (
            min(most, int(WHOLE * need / total)) for need, total in zip(needs, self._totals, strict=True)
        )
        return Demand(tuple(parts), at_once)


def capacity_of(job: Job) -> Capacity:
    """Returns the capacity of the nodes that the job still has, or of as many of them as it is to keep."""
    kinds = {position: kind for kind, (_, positions) in enumerate(job.hardware) for position in positions}
    gone = job.lost.keys() | job.released.keys()
    left = (kinds[position] for position in sorted(kinds) if job.nodes[position] not in gone)
    topologies = tuple(topology for topology, _ in job.hardware)
    return _capacity(topologies, tuple(islice(left, job.shrinks_to or None)), job.rules or Rules())


@lru_cache(maxsize=64)
def _capacity(topologies: tuple[Topology, ...], kinds: tuple[int, ...], rules: Rules) -> Capacity:
    return Capacity([topologies[kind] for kind in kinds], rules)
