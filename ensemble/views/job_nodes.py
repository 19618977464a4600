"""Describes the nodes of a job, and measures the part of them that a task holds."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from ensemble.journal.jobs import Job
from ensemble.model.shape import WHOLE_GPU, RankShape, Shape
from ensemble.scheduler.node import Free, Grain, bits, hardware_of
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
        self._core_of = {cpu: bits(core.cpus) for core in self.hardware.cores for cpu in core.cpus}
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
        shares = dict.fromkeys((gpu.id for gpu in self.hardware.gpus), 0)
        cpus: set[int] = set()
        memory_mb = scratch_mb = 0
        for slot in slots:
            # A task may have been repaired since, and a launcher may have chosen CPUs outside the job's.
            rank = shape.groups[min(slot.group, len(shape.groups) - 1)]
            cpus.update(cpu for cpu in slot.cpus if cpu in self._core_of)
            memory_mb, scratch_mb = memory_mb + rank.memory_mb, scratch_mb + rank.scratch_mb
            for gpu in shares.keys() & slot.gpus:
                shares[gpu] = min(WHOLE_GPU, shares[gpu] + (rank.gpus or WHOLE_GPU))
        masks = {self._core_of[cpu] for cpu in cpus}
        held = bits(cpus) if self._share_cores else sum(masks)
        cores = sum((held & mask).bit_count() / mask.bit_count() for mask in masks)
        exactly = Free(self.hardware, held, tuple(shares.values()), memory_mb, scratch_mb)
        return Holding(cores, sum(shares.values()) / WHOLE_GPU, exactly)


_node_type = lru_cache(maxsize=64)(NodeType)
"""Equal nodes share one object, so that what it has measured lasts from one look at a session to the next."""


class JobNodes:
    """Holds the type of each of a job's nodes, and the rules by which tasks are placed on them."""

    def __init__(self, job: Job, config: Config) -> None:
        self.job = job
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
        return {name: kind for name, kind in self.nodes.items() if name not in self.job.lost}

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
