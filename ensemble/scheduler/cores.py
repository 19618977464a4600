"""Picks the cores for one rank, among those that are free on a node.

Sets of CPUs and of cores are masks, as `Hardware` describes them.
"""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from ensemble.scheduler.node import Hardware, bits
from ensemble.scheduler.zone import Members
from resource_configs.topology import Core

_CACHE, _NUMA, _SOCKET, _NODE = range(4)

Rating = tuple[bool, int, int]
"""The first three fields of a `Pick`. Less is better."""
FLAWLESS: Rating = (False, 0, 0)


class Pick(NamedTuple):
    """Names the cores that a rank would get, and says how good they are."""

    spans: bool
    """Whether they are in more than one NUMA domain."""
    distance: int
    broken: int
    """Cores that already have a rank on another of their threads."""
    first: int
    """The position of the first of them in the hardware's list."""
    cpus: tuple[int, ...]
    """Their free CPUs, the best first."""
    mask: int
    """The same CPUs."""


class Domain(NamedTuple):
    """Holds the cores of one cache, NUMA domain, socket or node."""

    level: int
    cores: int
    cpus: int
    is_in_one_numa: bool


class CoreChoice:
    """Finds the domains that have enough for a rank, of the smallest kind that has any, and picks cores in them."""

    __slots__ = ("_cpus", "_hardware", "_is_loose", "_need", "cores", "domains")

    def __init__(self, hardware: Hardware, cpus: int, need_cores: int, need_threads: int) -> None:
        """The rank needs whole cores or else loose threads, out of these `cpus`."""
        self._hardware, self._cpus = hardware, cpus
        self._need = need = need_cores or need_threads
        self._is_loose = not need_cores
        self.cores = cores = hardware.whole_cores(cpus) if need_cores else hardware.cores_with(cpus)
        self.domains: list[tuple[int, int, int, int, Domain]] = []
        """Each with its free cores. The fullest come first, which keeps the others whole for larger ranks."""
        for domains in _domains(hardware, with_caches=bool(need_cores)):
            self.domains = [
                (domain.level, (free := cores & domain.cores).bit_count(), free & -free, free, domain)
                for domain in domains
                if (cores & domain.cores if need_cores else cpus & domain.cpus).bit_count() >= need
            ]
            if self.domains:
                self.domains.sort()
                break

    def best(self, near: int) -> tuple[Rating, Domain]:
        """Returns the best domain for a rank whose GPUs are near these cores. There must be one."""
        need, (in_numa, in_socket) = self._need, _surroundings(self._hardware, near)
        best = None
        for _, _, _, free, domain in self.domains:
            if self._is_loose or not domain.is_in_one_numa:
                rating = self.pick(domain, near)[:3]
            elif not near or (distance := need - (free & near).bit_count()) <= 0:
                return FLAWLESS, domain
            else:
                # The nearest cores would be picked, so counting them gives the distance.
                if (outside := need - (free & in_numa).bit_count()) > 0:
                    distance += outside + max(0, need - (free & in_socket).bit_count())
                rating = False, distance, 0
            if best is None or rating < best[0]:
                best = rating, domain
        assert best is not None
        return best

    def pick(self, domain: Domain, near: int) -> Pick:
        hardware, need = self._hardware, self._need
        if self._is_loose or not domain.is_in_one_numa or not (near or domain.level == _CACHE):
            return _pick(hardware, self._cpus & domain.cpus, need, self._is_loose, near)
        # All that are not near are equally good here.
        free = self.cores & domain.cores
        chosen = _lowest(free & near, need)
        return _rate_whole(hardware, chosen | _lowest(free & ~near, need - chosen.bit_count()), near)


def next_cores(hardware: Hardware, cpus: int, need: int, nears: Iterable[int]) -> list[Pick]:
    """Returns the first whole cores of these CPUs, rated for each set of near cores. Is empty if there are too few."""
    chosen = _lowest(hardware.whole_cores(cpus), need)
    return [_rate_whole(hardware, chosen, near) for near in nears] if chosen.bit_count() == need else []


def _lowest(cores: int, count: int) -> int:
    """Returns the first `count` of the cores, or all if they are fewer."""
    if cores.bit_count() <= count:
        return cores
    rest = cores
    for _ in range(count):
        rest &= rest - 1
    return cores ^ rest


@lru_cache(maxsize=32768)
def _rate_whole(hardware: Hardware, cores: int, near: int) -> Pick:
    chosen = [hardware.position[core] for core in Members(cores)]
    chosen.sort(key=_distances(hardware, near).__getitem__)
    return _rate(hardware, hardware.empty.cpus, chosen, near)


# A domain is small, so the same few patterns come back although no two nodes are alike.
@lru_cache(maxsize=32768)
def _pick(hardware: Hardware, cpus: int, need: int, is_loose: bool, near: int) -> Pick:
    """Returns the best cores among the CPUs of one domain, which are enough."""
    cores, distance = hardware.cores, _distances(hardware, near)
    supply = {
        core: free.bit_count() if is_loose else 1
        for core, mask in enumerate(hardware.masks)
        if (free := cpus & mask) and (is_loose or free == mask)
    }
    in_numa = Counter([cores[core].numa for core in supply])
    in_cache = Counter([cores[core].cache for core in supply])

    def preference(core: int) -> tuple[int, ...]:
        # One cache is better than two, but not at the price of cores farther from the GPU.
        cache = 0 if near else -in_cache[cores[core].cache]
        return distance[core], -supply[core], -in_numa[cores[core].numa], cores[core].numa, cache, core

    chosen = []
    for core in sorted(supply, key=preference):
        chosen.append(core)
        if (need := need - supply[core]) <= 0:
            break
    return _rate(hardware, cpus, chosen, near)


def _rate(hardware: Hardware, cpus: int, chosen: list[int], near: int) -> Pick:
    cores, distance = hardware.cores, _distances(hardware, near)
    free = tuple([cpu for core in chosen for cpu in cores[core].cpus if cpus >> cpu & 1])
    return Pick(
        len({cores[core].numa for core in chosen}) > 1,
        sum([distance[core] for core in chosen]),
        sum([bool(hardware.masks[core] & ~cpus) for core in chosen]),
        min(chosen),
        free,
        bits(free),
    )


@lru_cache(maxsize=1024)
def _domains(hardware: Hardware, with_caches: bool) -> tuple[list[Domain], ...]:
    """Returns the domains in the groups in which they are tried. Caches compete with NUMA domains."""

    def of_kind(level: int, ids: Iterable[int]) -> list[Domain]:
        members: dict[int, list[int]] = {}
        for core, domain in enumerate(ids):
            members.setdefault(domain, []).append(core)
        return [
            Domain(
                level,
                cores=sum(hardware.core_bits[core] for core in cores),
                cpus=sum(hardware.masks[core] for core in cores),
                is_in_one_numa=len({hardware.cores[core].numa for core in cores}) == 1,
            )
            for cores in members.values()
        ]

    caches = of_kind(_CACHE, (core.cache for core in hardware.cores)) if with_caches else []
    return (
        caches + of_kind(_NUMA, (core.numa for core in hardware.cores)),
        of_kind(_SOCKET, (core.socket for core in hardware.cores)),
        of_kind(_NODE, (0 for _ in hardware.cores)),
    )


@lru_cache(maxsize=1024)
def _distances(hardware: Hardware, near: int) -> tuple[int, ...]:
    """Returns for each core 0 if it is one of `near`, or else 1, 2 or 3 for their NUMA domain, socket or node."""
    own = [core for core, bit in zip(hardware.cores, hardware.core_bits, strict=True) if bit & near]
    domains, sockets = {core.numa for core in own}, {core.socket for core in own}

    def distance(core: Core, bit: int) -> int:
        if bit & near or not near:
            return 0
        if core.numa in domains:
            return 1
        return 2 if core.socket in sockets else 3

    return tuple(map(distance, hardware.cores, hardware.core_bits))


@lru_cache(maxsize=1024)
def _surroundings(hardware: Hardware, near: int) -> tuple[int, ...]:
    """Returns the cores whose distance is at most 1, and at most 2."""
    cores = list(zip(hardware.core_bits, _distances(hardware, near), strict=True))
    return tuple(sum(bit for bit, distance in cores if distance <= most) for most in (1, 2))
