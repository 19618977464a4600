"""Describes the nodes of a job, and measures the part of them that a task holds."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from ensemble.journal.jobs import Job
from ensemble.model.shape import WHOLE_GPU, RankShape, Shape
from ensemble.scheduler.holding import held_by
from ensemble.scheduler.node import Free, Grain, hardware_of
from ensemble.scheduler.rules import Rules
from ensemble.session.config import Config
from launch_methods.layout import Layout, Slot
from resource_configs.topology import Topology


class Holding(NamedTuple):
    """What one task has of one node. Where tasks share cores or GPUs, it has fractions of them."""

    cores: float
    gpus: float
    exactly: Free


class NodeType:
    """Describes the nodes that have one topology, and measures what tasks hold of such a node."""

    def __init__(self, topology: Topology, share_cores: bool) -> None:
        self.topology, self.hardware = topology, hardware_of(topology)
        self.cores, self.gpus = len(self.hardware.cores), len(topology.gpus)
        self._share_cores = share_cores
        self.core_index = {cpu: core.index for core in topology.cores for cpu in core.cpus}
        self._holdings: dict[tuple[Shape, tuple[Slot, ...]], Holding] = {}

    def holding(self, shape: Shape, slots: tuple[Slot, ...]) -> Holding:
        if (known := self._holdings.get((shape, slots))) is None:
            known = self._holdings[shape, slots] = self._measure(shape, slots)
        return known

    def places(self, free: Free, rank: RankShape) -> int:
        """Returns how many such ranks fit into what is free."""
        room = free.room()
        whole = self.hardware.empty.room().places(rank, Grain.CORES)
        return room.places(rank, Grain.THREADS if self._share_cores or not whole else Grain.CORES)

    def _measure(self, shape: Shape, slots: tuple[Slot, ...]) -> Holding:
        held = held_by(shape, slots, self.hardware, self._share_cores)
        return Holding(held.cores, sum(held.gpus) / WHOLE_GPU, held)


_node_type = lru_cache(maxsize=64)(NodeType)
"""Equal nodes share one object, so that what it has measured lasts from one look at a session to the next."""


def config_of(job: Job, config: Config) -> Config:
    """Returns the session's settings as this job has them."""
    return config.for_job(job.settings) if job.settings else config


class JobNodes:
    """Holds the type of each of a job's nodes, and the rules by which tasks are placed on them."""

    def __init__(self, job: Job, config: Config) -> None:
        self.job = job
        self.config = config = config_of(job, config)
        # The first journals have neither the rules nor the hardware.
        self.rules = job.rules or Rules(config.share_cores, max_launches=config.limits.concurrent)
        hardware = job.hardware
        if not hardware and config.topology:
            hardware = ((config.topology, tuple(range(len(job.nodes)))),)
        by_position: dict[int, NodeType] = {}
        for topology, positions in hardware:
            by_position |= dict.fromkeys(positions, _node_type(topology, self.rules.share_cores))
        self.nodes = {name: by_position[i] for i, name in enumerate(job.nodes) if i in by_position}
        """Empty until they are ready, and in a journal that does not describe them."""

    def live_nodes(self) -> dict[str, NodeType]:
        lost, released = self.job.lost, self.job.released
        return {name: kind for name, kind in self.nodes.items() if name not in lost and name not in released}

    def holdings(self, shape: Shape, layout: Layout) -> Iterator[tuple[str, Holding]]:
        """Yields each node of a task's layout that this job has, with what the task holds of it."""
        for run in layout.runs:
            last = holding = None
            for name in run.nodes:
                if (kind := self.nodes.get(name)) is None:
                    continue
                if kind is not last or holding is None:
                    last, holding = kind, kind.holding(shape, run.slots)
                yield name, holding
