"""Describes a node's free resources, and how many ranks they hold. This only counts; `carve` picks the ids."""

from collections.abc import Iterable
from enum import Enum
from functools import lru_cache
from operator import add, sub
from typing import NamedTuple

from ensemble.model.shape import WHOLE_GPU, RankShape
from resource_configs.topology import Topology

Batch = tuple[tuple[int, RankShape, int], ...]
"""Ranks for one node: (index of the group, its shape, how many of its ranks)."""


class Grain(str, Enum):  # A plain Enum is slow to hash, and this is in the key of every cache.
    CORES = "each rank has cores to itself"
    THREADS = "ranks may be on hardware threads of one core"


def bits(cpus: Iterable[int]) -> int:
    return sum(1 << cpu for cpu in cpus)


class Hardware:
    """Lays a topology out for the scheduler. Nodes that are alike share one, compared by identity.

    A set of CPUs is a mask with a bit for each CPU id. A set of cores is a mask of their `core_bits`.
    """

    def __init__(self, topology: Topology) -> None:
        self.cores = topology.usable_cores
        self.masks = tuple(bits(core.cpus) for core in self.cores)
        self.memory_mb, self.scratch_mb = topology.memory_mb, topology.scratch_mb
        widths = [len(core.cpus) for core in self.cores] or [1]
        self.narrowest, self.widest = min(widths), max(widths)
        # In the order of their cores, so that ranks ascend through both together.
        self.gpus = sorted(topology.gpus, key=lambda gpu: (min(gpu.cores, default=0), gpu.id))
        # These ascend with `cores`. Mostly each is its core's lowest CPU, so few shifts turn CPUs into cores.
        numbers = sorted(min(core.cpus) for core in self.cores)
        self.core_bits = [1 << number for number in numbers]
        self.position = {number: position for position, number in enumerate(numbers)}
        """By the number of its bit, where a core is in `cores`."""
        self._all_cores = bits(numbers)
        by_offset: dict[int, int] = {}
        for core, number in zip(self.cores, numbers, strict=True):
            for cpu in core.cpus:
                by_offset[cpu - number] = by_offset.get(cpu - number, 0) | 1 << cpu
        self._shifts = [(cpus, max(-offset, 0), max(offset, 0)) for offset, cpus in by_offset.items()]
        """Sets of CPUs, with how far up or down their cores' bits are."""
        bit_of = {core.index: bit for core, bit in zip(self.cores, self.core_bits, strict=True)}
        self.near = [sum({bit_of.get(core, 0) for core in gpu.cores}) for gpu in self.gpus]
        """For each of `gpus`, the cores that are near it."""
        self.empty = Free(
            self, sum(self.masks), (WHOLE_GPU,) * len(self.gpus), self.memory_mb, self.scratch_mb
        )

    def cores_with(self, cpus: int) -> int:
        """Returns the cores that have any of these CPUs."""
        cores = 0
        for alike, up, down in self._shifts:
            cores |= (cpus & alike) << up >> down
        return cores

    def whole_cores(self, cpus: int) -> int:
        """Returns the cores all of whose CPUs are among these."""
        return self._all_cores ^ self.cores_with(~cpus)

    def cpus_of(self, cores: int) -> int:
        cpus = 0
        for alike, up, down in self._shifts:
            cpus |= cores << down >> up & alike
        return cpus

    def with_siblings(self, cpus: int) -> int:
        """Returns all CPUs of the cores that have any of these."""
        return self.cpus_of(self.cores_with(cpus))

    def demand(self, rank: RankShape, grain: Grain) -> tuple[int, int]:
        """Returns the whole cores, or else loose hardware threads, that one such rank needs."""
        if rank.cores or grain is Grain.CORES:
            return rank.whole_cores(self.narrowest), 0
        return 0, rank.threads

    def hardest_first(self, batch: Batch, grain: Grain) -> Batch:
        """Returns the order in which ranks get their places. Counting follows it too, so that the two agree."""

        def ease(entry: tuple[int, RankShape, int]) -> tuple[bool, int, int]:
            cores, threads = self.demand(entry[1], grain)
            return not cores, -entry[1].gpus, -(cores or threads)

        return tuple(sorted(batch, key=ease)) if len(batch) > 1 else batch


hardware_of = lru_cache(maxsize=1024)(Hardware)


class Free(NamedTuple):
    """Says exactly what is free on a node, or what a task holds of it."""

    hardware: Hardware
    cpus: int
    """A bit for each CPU id."""
    gpus: tuple[int, ...]
    """For each of `hardware.gpus`, its free share."""
    memory_mb: int
    scratch_mb: int

    @property
    def cores(self) -> float:
        """Returns how many cores its CPUs make. A hardware thread is a part of one."""
        return _cores(self.hardware, self.cpus)

    def minus(self, held: "Free") -> "Free":
        gpus = tuple(map(sub, self.gpus, held.gpus))
        memory_mb, scratch_mb = self.memory_mb - held.memory_mb, self.scratch_mb - held.scratch_mb
        return Free(self.hardware, self.cpus & ~held.cpus, gpus, memory_mb, scratch_mb)

    def plus(self, held: "Free") -> "Free":
        gpus = tuple(map(add, self.gpus, held.gpus))
        memory_mb, scratch_mb = self.memory_mb + held.memory_mb, self.scratch_mb + held.scratch_mb
        return Free(self.hardware, self.cpus | held.cpus, gpus, memory_mb, scratch_mb)

    def covers(self, held: "Free") -> bool:
        left = self.minus(held)
        return not held.cpus & ~self.cpus and min(left.memory_mb, left.scratch_mb, *left.gpus) >= 0

    def room(self) -> "Room":
        hardware, cpus, gpus, memory_mb, scratch_mb = self
        cores, whole = hardware.whole_cores(cpus).bit_count(), gpus.count(WHOLE_GPU)
        is_shared = sum(gpus) != whole * WHOLE_GPU
        shares = tuple(sorted(share for share in gpus if 0 < share < WHOLE_GPU)) if is_shared else ()
        return Room(hardware, cores, cpus.bit_count(), whole, shares, memory_mb, scratch_mb)


@lru_cache(maxsize=16384)
def _cores(hardware: Hardware, cpus: int) -> float:
    return sum((cpus & mask).bit_count() / mask.bit_count() for mask in hardware.masks if cpus & mask)


class Room(NamedTuple):
    """Says how much is free on a node. Many nodes have the same room."""

    hardware: Hardware
    cores: int
    threads: int
    gpus: int
    shares: tuple[int, ...]
    """What is left of GPUs that are partly in use."""
    memory_mb: int
    scratch_mb: int

    def places(self, rank: RankShape, grain: Grain) -> int:
        """Returns how many such ranks fit here: the most that `holds` allows, without a search."""
        hardware = self.hardware
        cores, threads = hardware.demand(rank, grain)
        most = self.cores // cores if cores else self.threads // threads
        if rank.gpus >= WHOLE_GPU:
            most = min(most, self.gpus // (rank.gpus // WHOLE_GPU))
        elif rank.gpus:
            in_shares = sum(share // rank.gpus for share in self.shares)
            most = min(most, self.gpus * (WHOLE_GPU // rank.gpus) + in_shares)
        if rank.memory_mb and hardware.memory_mb:
            most = min(most, self.memory_mb // rank.memory_mb)
        if rank.scratch_mb and hardware.scratch_mb:
            most = min(most, self.scratch_mb // rank.scratch_mb)
        return most

    def take(self, waiting: Batch, grain: Grain, most: int) -> Batch:
        """Returns as many of the first `most` waiting ranks as fit here."""
        if len(waiting) == 1:
            group, rank, count = waiting[0]
            count = min(count, most, self.places(rank, grain))
            return ((group, rank, count),) if count > 0 else ()
        # Cut first to what could ever fit, so that every node of a wide task asks the same question.
        return _longest_fit(self, first(waiting, min(most, self.threads)), grain)

    def holds(self, batch: Batch, grain: Grain) -> bool:
        if len(batch) == 1:
            return batch[0][2] <= self.places(batch[0][1], grain)
        hardware = self.hardware
        cores = loose = memory_mb = scratch_mb = 0
        gpus = [*self.shares, *[WHOLE_GPU] * self.gpus]
        for _, rank, count in hardware.hardest_first(batch, grain):
            need_cores, need_threads = hardware.demand(rank, grain)
            cores += count * need_cores
            loose += count * need_threads
            memory_mb += count * rank.memory_mb
            scratch_mb += count * rank.scratch_mb
            if rank.gpus and not _take_gpus(gpus, rank.gpus, count):
                return False
        if loose and loose + cores * hardware.widest > self.threads:
            return False
        if scratch_mb > self.scratch_mb and hardware.scratch_mb:
            return False
        return cores <= self.cores and (memory_mb <= self.memory_mb or not hardware.memory_mb)


@lru_cache(maxsize=65536)
def _longest_fit(room: Room, batch: Batch, grain: Grain) -> Batch:
    fits, too_many = 0, size(batch)
    if room.holds(batch, grain):
        return batch
    while too_many - fits > 1:
        middle = (fits + too_many) // 2
        if room.holds(first(batch, middle), grain):
            fits = middle
        else:
            too_many = middle
    return first(batch, fits)


def _take_gpus(free: list[int], each: int, ranks: int) -> bool:
    """Takes from the fullest GPUs first. `free` is in rising order, and stays so."""
    share, pieces = min(each, WHOLE_GPU), ranks * max(1, each // WHOLE_GPU)
    for gpu, left in enumerate(free):
        taken = min(pieces, left // share)
        free[gpu] -= taken * share
        pieces -= taken
    free.sort()
    return not pieces


def first(batch: Batch, ranks: int) -> Batch:
    head = []
    for group, rank, count in batch:
        if ranks <= 0:
            break
        head.append((group, rank, min(count, ranks)))
        ranks -= count
    return tuple(head)


def size(batch: Batch) -> int:
    return batch[0][2] if len(batch) == 1 else sum(count for _, _, count in batch)


def after(waiting: Batch, taken: Batch) -> Batch:
    """Returns the ranks that still wait when a node has taken its part."""
    if not taken:
        return waiting
    group, rank, count = waiting[len(taken) - 1]
    rest = count - taken[-1][2]
    return (((group, rank, rest),) if rest else ()) + waiting[len(taken) :]
