"""Picks the cores and GPUs for some ranks on one node."""

from collections import Counter
from enum import Enum
from functools import lru_cache, reduce
from operator import itemgetter, or_, sub
from typing import NamedTuple

from ensemble.model.shape import WHOLE_GPU, RankShape
from ensemble.scheduler.cores import FLAWLESS, CoreChoice, Pick, next_cores
from ensemble.scheduler.node import Batch, Free, Grain, Hardware, bits
from launch_methods.layout import Slot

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
    ranks, memory_mb, scratch_mb = [], 0, 0
    for group, rank, count in batch:
        ranks.append((group, RankShape(1, rank.cores, rank.threads, rank.gpus), count))
        memory_mb += count * rank.memory_mb if hardware.memory_mb else 0
        scratch_mb += count * rank.scratch_mb if hardware.scratch_mb else 0
    carving = _carve(Free(hardware, free.cpus, free.gpus, 0, 0), tuple(ranks), grain, share_cores)
    if carving is None:
        return None
    slots, held, flaws = carving
    return Carving(slots, Free(hardware, held.cpus, held.gpus, memory_mb, scratch_mb), flaws)


@lru_cache(maxsize=16384)
def carve_flawless(
    free: Free, rank: RankShape, grain: Grain, share_cores: bool
) -> tuple[Carving, Free] | None:
    """Returns a place for one rank and what is then left, if it fits and sits well."""
    carving = carve(free, ((0, rank, 1),), grain, share_cores)
    if carving is None or any(carving.flaws) or not free.covers(carving.held):
        return None
    return carving, free.minus(carving.held)


@lru_cache(maxsize=16384)
def _carve(free: Free, batch: Batch, grain: Grain, share_cores: bool) -> Carving | None:
    """Carves without memory and scratch, so that nodes and tasks that differ only in those share the answer."""
    hardware = free.hardware
    cores = hardware.cores_with(free.cpus).bit_count()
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


class _Gpus(NamedTuple):
    """Describes the GPUs that one rank could get."""

    ids: tuple[int, ...]
    near: int
    """The cores that are near any of them."""
    left: tuple[int, ...]
    """What would then be free of each of the node's GPUs."""


class _Carver:
    """Makes one try, in one style, at placing ranks on a node.

    GPUs are named here by their position in the hardware's list.
    """

    def __init__(self, free: Free, grain: Grain, share_cores: bool, style: _Style) -> None:
        self.before, self.hardware = free, free.hardware
        self.grain, self.share_cores, self.style = grain, share_cores, style
        self.cpus, self.gpus = free.cpus, free.gpus
        """What is still free."""
        self.given = 0
        """The CPUs that ranks have got."""
        self.spared: int | None = None
        """The CPUs that ranks without GPUs leave alone."""
        self.spanning = self.distance = 0

    def run(self, batch: Batch, spare: int) -> Carving | None:
        hardware, before = self.hardware, self.before
        slots: dict[int, list[tuple[int, Slot]]] = {group: [] for group, _, _ in batch}
        for group, rank, count in hardware.hardest_first(batch, self.grain):
            if not rank.gpus and self.spared is None:
                self.spared = hardware.cpus_of(sum(self._last_near_cores()[::-1][:spare])) if spare else 0
            demand = hardware.demand(rank, self.grain)
            for _ in range(count):
                if (placed := self._place(rank, demand, group)) is None:
                    return None
                slots[group].append(placed)
        cpus = self.given if self.share_cores else hardware.with_siblings(self.given)
        held = Free(hardware, cpus, tuple(map(sub, before.gpus, self.gpus)), 0, 0)
        if stranded := _stranded(hardware, before.cpus & ~cpus, self.gpus):
            stranded = max(0, stranded - _stranded(hardware, before.cpus, before.gpus))
        ordered = [slot for group in slots.values() for _, slot in sorted(group, key=itemgetter(0))]
        return Carving(tuple(ordered), held, Flaws(self.spanning, self.distance, stranded))

    def _last_near_cores(self) -> list[int]:
        """Returns a different free core near each free GPU, as far as there are any."""
        cores, free = [], self.hardware.cores_with(self.cpus)
        for share, near in zip(self.gpus, self.hardware.near, strict=True):
            if share > _ROUNDING_REST and (left := free & near):
                cores.append(last := 1 << left.bit_length() - 1)
                free ^= last
        return cores

    def _place(self, rank: RankShape, demand: tuple[int, int], group: int) -> tuple[int, Slot] | None:
        """Gives one rank its GPUs and cores. Returns the position of its first core, and its slot."""
        choices = _gpu_choices(self.hardware, self.gpus, rank.gpus, self.style is _Style.PACKED)
        if self.style is _Style.BLOCKS:
            found = self._next_block(choices, demand[0])
        else:
            found = self._best_place(choices, demand, self.cpus & ~(0 if rank.gpus else self.spared or 0))
        if found is None:
            return None
        gpus, pick = found
        self.gpus = gpus.left
        self.spanning += pick.spans
        self.distance += pick.distance
        cpus, mask = pick.cpus, pick.mask
        if not rank.cores and (self.share_cores or self.grain is Grain.THREADS):
            cpus = cpus[: rank.threads]
            mask = bits(cpus)
        self.given |= mask
        self.cpus &= ~(mask if self.grain is Grain.THREADS else pick.mask)
        return pick.first, _slot(cpus, gpus.ids, group)

    def _next_block(self, choices: list[_Gpus], need: int) -> tuple[_Gpus, Pick] | None:
        picks = next_cores(self.hardware, self.cpus, need, [gpus.near for gpus in choices])
        return min(zip(choices, picks, strict=False), key=lambda option: option[1][:3], default=None)

    def _best_place(
        self, choices: list[_Gpus], demand: tuple[int, int], cpus: int
    ) -> tuple[_Gpus, Pick] | None:
        """Returns the first of the choices of GPUs that get the best cores, with those."""
        choice = CoreChoice(self.hardware, cpus, *demand)
        if not (choices and choice.domains):
            return None
        best = None
        for gpus in choices:
            # Each core that is not near is at least 1 away, which rules out most choices.
            if (
                best
                and gpus.near
                and (False, demand[0] - (choice.cores & gpus.near).bit_count(), 0) >= best[0]
            ):
                continue
            rating, domain = choice.best(gpus.near)
            if best is None or rating < best[0]:
                best = rating, gpus, domain
                if rating == FLAWLESS:
                    break
        assert best is not None
        _, gpus, domain = best
        return gpus, choice.pick(domain, gpus.near)


@lru_cache(maxsize=16384)
def _slot(cpus: tuple[int, ...], gpus: tuple[int, ...], group: int) -> Slot:
    """Returns one object for equal slots, since finished tasks keep theirs."""
    return Slot(tuple(sorted(cpus)), gpus, group)


@lru_cache(maxsize=4096)
def _gpu_choices(
    hardware: Hardware, shares: tuple[int, ...], wanted: int, only_tightest: bool
) -> list[_Gpus]:
    """Returns the GPUs that a rank could get: first those that have the least left, and lie closest together."""
    if not wanted:
        return [_Gpus((), 0, shares)]
    count, each = max(1, wanted // WHOLE_GPU), min(wanted, WHOLE_GPU)
    free = [gpu for gpu, share in enumerate(shares) if share >= each]
    choices = []
    for first in range(len(free) - count + 1):
        gpus = free[first : first + count]
        near = reduce(or_, (hardware.near[gpu] for gpu in gpus))
        ids = tuple(sorted(hardware.gpus[gpu].id for gpu in gpus))
        left = tuple(share - each * (gpu in gpus) for gpu, share in enumerate(shares))
        choices.append(((shares[gpus[0]], *_scatter(hardware, gpus, near)), _Gpus(ids, near, left)))
    choices.sort(key=itemgetter(0))
    return [gpus for tightness, gpus in choices if not only_tightest or tightness == choices[0][0]]


def _scatter(hardware: Hardware, gpus: list[int], near: int) -> tuple[int, int, int]:
    """Returns over how many sockets, NUMA domains and cards one rank's GPUs would lie."""
    if len(gpus) < 2:
        return 0, 0, 0
    cores = [core for core, bit in zip(hardware.cores, hardware.core_bits, strict=True) if bit & near]
    cards = {hardware.gpus[gpu].device for gpu in gpus}
    return len({core.socket for core in cores}), len({core.numa for core in cores}), len(cards)


def _stranded(hardware: Hardware, cpus: int, shares: tuple[int, ...]) -> int:
    """Returns how many free GPUs cannot each have a near core among these CPUs."""
    cores, stranded = hardware.cores_with(cpus), 0
    for near, gpus in _wanting_cores(hardware, shares):
        if (lack := gpus - (cores & near).bit_count()) > 0:
            stranded += lack
    return stranded


@lru_cache(maxsize=4096)
def _wanting_cores(hardware: Hardware, shares: tuple[int, ...]) -> list[tuple[int, int]]:
    """Returns each set of near cores, with the number of free GPUs that have it."""
    free = (near for share, near in zip(shares, hardware.near, strict=True) if share > _ROUNDING_REST)
    return list(Counter(free).items())
