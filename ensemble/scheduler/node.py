"""A node's free resources, and how many ranks they hold. This only counts; `carve` picks the ids."""

from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

from ensemble.scheduler.shape import WHOLE_GPU, RankShape
from resource_configs.topology import Topology

Batch = tuple[tuple[int, RankShape, int], ...]
"""Ranks for one node: (index of the group, its shape, how many of its ranks)."""


class Grain(Enum):
    CORES = "each rank has cores to itself"
    THREADS = "ranks may be on hardware threads of one core"


def bits(cpus: Iterable[int]) -> int:
    return sum(1 << cpu for cpu in cpus)


class Hardware:
    """A topology, laid out for the scheduler. Nodes that are alike share one, compared by identity."""

    def __init__(self, topology: Topology) -> None:
        self.cores = topology.usable_cores
        self.masks = tuple(bits(core.cpus) for core in self.cores)
        self.memory_mb = topology.memory_mb
        widths = [len(core.cpus) for core in self.cores] or [1]
        self.narrowest, self.widest = min(widths), max(widths)
        # In the order of their cores, so that ranks ascend through both together.
        self.gpus = sorted(topology.gpus, key=lambda gpu: (min(gpu.cores, default=0), gpu.id))
        position = {core.index: i for i, core in enumerate(self.cores)}
        self.near = [frozenset(position[c] for c in gpu.cores if c in position) for gpu in self.gpus]
        self.empty = Free(self, sum(self.masks), (WHOLE_GPU,) * len(self.gpus), self.memory_mb)

    def demand(self, rank: RankShape, grain: Grain) -> tuple[int, int]:
        """Whole cores, or else loose hardware threads, that one such rank needs."""
        if rank.cores:
            return rank.cores, 0
        return (-(-rank.threads // self.narrowest), 0) if grain is Grain.CORES else (0, rank.threads)


class Free(NamedTuple):
    """Exactly what is free on a node; also what a task holds of it."""

    hardware: Hardware
    cpus: int
    """A bit for each CPU id."""
    gpus: tuple[int, ...]
    """For each of `hardware.gpus`, its free share."""
    memory_mb: int

    def minus(self, held: "Free") -> "Free":
        gpus = tuple(mine - theirs for mine, theirs in zip(self.gpus, held.gpus, strict=True))
        return Free(self.hardware, self.cpus & ~held.cpus, gpus, self.memory_mb - held.memory_mb)

    def plus(self, held: "Free") -> "Free":
        gpus = tuple(mine + theirs for mine, theirs in zip(self.gpus, held.gpus, strict=True))
        return Free(self.hardware, self.cpus | held.cpus, gpus, self.memory_mb + held.memory_mb)

    def room(self) -> "Room":
        return Room(
            self.hardware,
            cores=sum(self.cpus & mask == mask for mask in self.hardware.masks),
            threads=self.cpus.bit_count(),
            gpus=self.gpus.count(WHOLE_GPU),
            shares=tuple(sorted(share for share in self.gpus if 0 < share < WHOLE_GPU)),
            memory_mb=self.memory_mb,
        )


class Room(NamedTuple):
    """How much is free on a node. The number of different rooms depends on the hardware, not on the nodes."""

    hardware: Hardware
    cores: int
    threads: int
    gpus: int
    shares: tuple[int, ...]
    """What is left of GPUs that are partly in use."""
    memory_mb: int

    def take(self, waiting: Batch, grain: Grain, most: int) -> Batch:
        """As many of the first `most` waiting ranks as fit here."""
        hardware, cores, threads, gpus, shares, memory_mb = self
        taken = []
        for group, rank, count in waiting:
            need_cores, need_threads = hardware.demand(rank, grain)
            fit = min(count, most, cores // need_cores if need_cores else threads // need_threads)
            if need_cores and threads < self.threads - (self.cores - cores) * hardware.widest:
                fit = min(fit, threads // (need_cores * hardware.widest))  # Loose threads have broken cores.
            if rank.memory_mb and hardware.memory_mb:
                fit = min(fit, memory_mb // rank.memory_mb)
            if rank.gpus >= WHOLE_GPU:
                fit = min(fit, gpus // (rank.gpus // WHOLE_GPU))
                gpus -= fit * (rank.gpus // WHOLE_GPU)
            elif rank.gpus:
                fit, gpus, shares = _take_shares(fit, rank.gpus, gpus, shares)
            if fit > 0:
                taken.append((group, rank, fit))
            if fit < count:
                break
            most -= fit
            cores -= fit * need_cores
            threads -= fit * (need_threads or need_cores * hardware.widest)
            memory_mb -= fit * rank.memory_mb
        return tuple(taken)


def _take_shares(
    ranks: int, share: int, gpus: int, shares: tuple[int, ...]
) -> tuple[int, int, tuple[int, ...]]:
    """Fills GPUs that are in use before it opens another."""
    placed, left = 0, []
    for free in shares:
        fit = min(ranks - placed, free // share)
        placed += fit
        left.append(free - fit * share)
    while placed < ranks and gpus:
        fit = min(ranks - placed, WHOLE_GPU // share)
        placed, gpus = placed + fit, gpus - 1
        left.append(WHOLE_GPU - fit * share)
    return placed, gpus, tuple(sorted(left))


def size(batch: Batch) -> int:
    return sum(count for _, _, count in batch)


def after(waiting: Batch, taken: Batch) -> Batch:
    """The ranks that still wait when a node has taken its part."""
    if not taken:
        return waiting
    group, rank, count = waiting[len(taken) - 1]
    rest = count - taken[-1][2]
    return (((group, rank, rest),) if rest else ()) + waiting[len(taken) :]
