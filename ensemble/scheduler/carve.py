"""Picks the cores and GPUs for some ranks on one node."""

from collections import Counter
from collections.abc import Callable, Sequence
from enum import Enum
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from ensemble.model.shape import WHOLE_GPU, RankShape
from ensemble.scheduler.holding import held_by_ranks
from ensemble.scheduler.node import Batch, Free, Grain, Hardware
from launch_methods.layout import Slot
from resource_configs.topology import Core

_CACHE, _NUMA, _SOCKET, _NODE = range(4)
_DOMAIN_OF: dict[int, Callable[[Core], int]] = {
    _CACHE: lambda core: core.cache,
    _NUMA: lambda core: core.numa,
    _SOCKET: lambda core: core.socket,
    _NODE: lambda core: 0,
}
_ROUNDING_REST = WHOLE_GPU // 1000
"""Less than this is what rounding leaves of a GPU that three thirds have filled."""


class _Style(Enum):
    PACKED = "shares fill one GPU before they open the next"
    SPREAD = "a share opens another GPU if that one has nearer cores"
    BLOCKS = "each rank takes the next cores in order"


class Flaws(NamedTuple):
    """Counts what is less than ideal in a placement, the worst first."""

    spanning: int = 0
    """Ranks whose cores are in more than one NUMA domain."""
    distance: int = 0
    """How far the cores of GPU ranks are from their GPUs."""
    stranded: int = 0
    """Free GPUs that have lost their last near core."""


class Carving(NamedTuple):
    slots: tuple[Slot, ...]
    held: Free
    flaws: Flaws


# Nodes are alike and tasks are alike, so the same few questions come back all the time.
@lru_cache(maxsize=16384)
def carve(free: Free, batch: Batch, grain: Grain, share_cores: bool) -> Carving | None:
    """Returns the best choice of cores and GPUs for the ranks that it finds.

    Returns None if there are too few; never for a batch that `Room.take` gave. It checks no memory or scratch.
    """
    hardware = free.hardware
    cores = sum(bool(free.cpus & mask) for mask in hardware.masks)
    left_over = cores - sum(hardware.demand(rank, grain)[0] * count for _, rank, count in batch)
    carvings: list[Carving] = []

    def attempt(style: _Style, spare: int) -> None:
        if carving := _Carver(free, grain, share_cores, style).run(batch, spare):
            carvings.append(carving)

    # Ranks that fill the node get the blocks that one would write by hand, unless others are better.
    if left_over == 0 and grain is Grain.CORES:
        attempt(_Style.BLOCKS, 0)
        if carvings and carvings[0].flaws[:2] == (0, 0):
            return carvings[0]
    wanting = 0
    if any(not rank.gpus for _, rank, _ in batch):
        wanting = sum(share > _ROUNDING_REST for share in free.gpus)
    has_shares = any(0 < rank.gpus < WHOLE_GPU for _, rank, _ in batch)
    # Spare a core for as many free GPUs as can be done without splitting more ranks across NUMA domains.
    for spare in range(max(0, min(wanting, left_over)), -1, -1):
        attempt(_Style.PACKED, spare)
        if has_shares and all(carving.flaws.distance for carving in carvings):
            attempt(_Style.SPREAD, spare)
        if any(carving.flaws.spanning == 0 for carving in carvings):
            break
    return min(carvings, key=lambda carving: carving.flaws, default=None)


class _Pick(NamedTuple):
    spans: bool
    distance: int
    broken: int
    """Cores that already have a rank on another of their threads."""
    cores: list[int]


class _Carver:
    """Makes one try, in one style, at placing ranks on a node.

    Cores and GPUs are named here by their position in the hardware's lists.
    """

    def __init__(self, free: Free, grain: Grain, share_cores: bool, style: _Style) -> None:
        self.before, self.hardware = free, free.hardware
        self.grain, self.share_cores, self.style = grain, share_cores, style
        self.threads = [[cpu for cpu in core.cpus if free.cpus >> cpu & 1] for core in self.hardware.cores]
        self.gpus = list(free.gpus)
        self.spared: frozenset[int] | None = None
        self.spanning = self.distance = 0

    def run(self, batch: Batch, spare: int) -> Carving | None:
        slots: dict[int, list[tuple[int, Slot]]] = {group: [] for group, _, _ in batch}
        for group, rank, count in self.hardware.hardest_first(batch, self.grain):
            if not rank.gpus and self.spared is None:
                self.spared = frozenset(self._last_near_cores()[::-1][:spare])
            for _ in range(count):
                if (placed := self._place(rank, group)) is None:
                    return None
                slots[group].append(placed)
        ranks = ((rank, slot) for group, rank, _ in batch for _, slot in slots[group])
        held = held_by_ranks(ranks, self.hardware, self.share_cores)
        stranded = _stranded(self.before.minus(held))
        flaws = Flaws(self.spanning, self.distance, max(0, stranded - _stranded(self.before)))
        ordered = (slot for group in slots.values() for _, slot in sorted(group, key=lambda pair: pair[0]))
        return Carving(tuple(ordered), held, flaws)

    def _last_near_cores(self) -> list[int]:
        """Returns a different free core near each free GPU, as far as there are any."""
        cores: list[int] = []
        for share, near in zip(self.gpus, self.hardware.near, strict=True):
            if share > _ROUNDING_REST and (
                left := [core for core in near if self.threads[core] and core not in cores]
            ):
                cores.append(max(left))
        return cores

    def _place(self, rank: RankShape, group: int) -> tuple[int, Slot] | None:
        pick_cores = self._next_cores if self.style is _Style.BLOCKS else self._pick_cores
        picks: dict[frozenset[int], _Pick | None] = {}
        options = []
        for gpus in self._gpu_choices(rank.gpus):
            near = frozenset[int]().union(*(self.hardware.near[gpu] for gpu in gpus))
            if near not in picks:
                picks[near] = pick_cores(rank, near)
            if pick := picks[near]:
                left = self.gpus[gpus[0]] if gpus else 0
                tight, near_by = (left, *self._scatter(gpus)), pick[:3]
                merit = tight + near_by if self.style is _Style.PACKED else near_by + tight
                options.append((merit, gpus, pick))
        if not options:
            return None
        _, gpus, pick = min(options, key=lambda option: option[0])
        for gpu in gpus:
            self.gpus[gpu] -= min(rank.gpus, WHOLE_GPU)
        self.spanning += pick.spans
        self.distance += pick.distance
        ids = tuple(sorted(self.hardware.gpus[gpu].id for gpu in gpus))
        return min(pick.cores), Slot(self._take_cpus(rank, pick.cores), ids, group)

    def _gpu_choices(self, wanted: int) -> list[list[int]]:
        if not wanted:
            return [[]]
        count = max(1, wanted // WHOLE_GPU)
        free = [gpu for gpu, share in enumerate(self.gpus) if share >= min(wanted, WHOLE_GPU)]
        return [free[first : first + count] for first in range(len(free) - count + 1)]

    def _scatter(self, gpus: Sequence[int]) -> tuple[int, int, int]:
        """Returns over how many sockets, NUMA domains and cards one rank's GPUs would lie."""
        if len(gpus) < 2:
            return 0, 0, 0
        cores = [self.hardware.cores[core] for gpu in gpus for core in self.hardware.near[gpu]]
        cards = {self.hardware.gpus[gpu].device for gpu in gpus}
        return len({core.socket for core in cores}), len({core.numa for core in cores}), len(cards)

    def _next_cores(self, rank: RankShape, near: frozenset[int]) -> _Pick | None:
        cores, (need, _) = self.hardware.cores, self.hardware.demand(rank, self.grain)
        whole = (core for core, threads in enumerate(self.threads) if len(threads) == len(cores[core].cpus))
        chosen = list(islice(whole, need))
        return self._rate(chosen, near) if len(chosen) == need else None

    def _pick_cores(self, rank: RankShape, near: frozenset[int]) -> _Pick | None:
        """Returns the best cores in the smallest kind of domain that has enough of them."""
        cores = self.hardware.cores
        need_cores, need_threads = self.hardware.demand(rank, self.grain)
        spared = (self.spared or ()) if not rank.gpus else ()
        supply = {
            core: 1 if need_cores else len(threads)
            for core, threads in enumerate(self.threads)
            if threads and core not in spared and (need_threads or len(threads) == len(cores[core].cpus))
        }
        distance = _distances(self.hardware, near)
        in_numa = Counter(cores[core].numa for core in supply)
        in_cache = Counter(cores[core].cache for core in supply)

        def preference(core: int) -> tuple[int, ...]:
            cache = 0 if near else -in_cache[cores[core].cache]
            return distance[core], -supply[core], -in_numa[cores[core].numa], cores[core].numa, cache, core

        ordered = sorted(supply, key=preference)
        # One cache is better than two, but not at the price of cores farther from the GPU.
        for levels in ((_NUMA,) if need_threads else (_CACHE, _NUMA), (_SOCKET,), (_NODE,)):
            domains: dict[tuple[int, int], list[int]] = {}
            for level in levels:
                for core in ordered:
                    domains.setdefault((level, _DOMAIN_OF[level](cores[core])), []).append(core)
            options = []
            for (level, _), members in domains.items():
                if chosen := _enough(members, supply, need_cores or need_threads):
                    pick = self._rate(chosen, near)
                    # The fullest domain that will do, which keeps the others whole for larger ranks.
                    options.append(((pick[:3], level, len(members), min(members)), pick))
            if options:
                return min(options, key=lambda option: option[0])[1]
        return None

    def _rate(self, chosen: list[int], near: frozenset[int]) -> _Pick:
        cores, distance = self.hardware.cores, _distances(self.hardware, near)
        return _Pick(
            len({cores[core].numa for core in chosen}) > 1,
            sum(distance[core] for core in chosen),
            sum(len(self.threads[core]) < len(cores[core].cpus) for core in chosen),
            chosen,
        )

    def _take_cpus(self, rank: RankShape, cores: Sequence[int]) -> tuple[int, ...]:
        cpus = [cpu for core in cores for cpu in self.threads[core]]
        if not rank.cores and (self.share_cores or self.grain is Grain.THREADS):
            cpus = cpus[: rank.threads]
        for core in cores:
            rest = [cpu for cpu in self.threads[core] if cpu not in cpus]
            self.threads[core] = rest if self.grain is Grain.THREADS else []
        return tuple(sorted(cpus))


def _enough(cores: Sequence[int], supply: dict[int, int], need: int) -> list[int]:
    for count, core in enumerate(cores, 1):
        need -= supply[core]
        if need <= 0:
            return list(cores[:count])
    return []


@lru_cache(maxsize=1024)
def _distances(hardware: Hardware, near: frozenset[int]) -> tuple[int, ...]:
    """Returns for each core 0 if it is one of `near`, or else 1, 2 or 3 for their NUMA domain, socket or node."""
    domains = {hardware.cores[core].numa for core in near}
    sockets = {hardware.cores[core].socket for core in near}

    def distance(position: int, core: Core) -> int:
        if position in near or not near:
            return 0
        if core.numa in domains:
            return 1
        return 2 if core.socket in sockets else 3

    return tuple(distance(position, core) for position, core in enumerate(hardware.cores))


def _stranded(free: Free) -> int:
    """Returns how many free GPUs cannot each have a free near core."""
    hardware = free.hardware
    wanting = Counter(
        near for share, near in zip(free.gpus, hardware.near, strict=True) if share > _ROUNDING_REST
    )
    return sum(
        max(0, gpus - sum(bool(free.cpus & hardware.masks[core]) for core in near))
        for near, gpus in wanting.items()
    )
