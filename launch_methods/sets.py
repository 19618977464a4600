"""Divides ranks into resource sets: ranks that follow one another on a node, with the cores and GPUs they use."""

from collections.abc import Iterator, Sequence
from math import gcd
from typing import NamedTuple

from launch_methods.base import RankGrant, Site
from launch_methods.layout import Layout, NodeRun, Slot
from resource_configs.topology import Core, Topology


class Size(NamedTuple):
    ranks: int
    cores: int
    gpus: int


def size_of(slots: Sequence[Slot], node: Topology) -> Size:
    return Size(len(slots), len(_cores(slots, node)), len(_gpus(slots)))


def grant(slots: Sequence[Slot], node: Topology) -> RankGrant:
    """Returns what a set of these slots is given. Launchers hand out whole cores."""
    return RankGrant(_gpus(slots), [cpu for core in _cores(slots, node) for cpu in core.cpus])


def grants(run: NodeRun, site: Site, ranks: int) -> list[RankGrant]:
    """Returns the grant of each slot of `run`, where a set has this many ranks."""
    sets = [grant(slots, site.nodes[run.nodes[0]]) for slots in _chunks(run.slots, ranks)]
    return [sets[local // ranks] for local in range(len(run.slots))]


def separate(slots: Sequence[Slot], node: Topology) -> Iterator[Sequence[Slot]]:
    """Yields the smallest sets that share no core and no GPU."""
    core_of = {cpu: core.index for core in node.cores for cpu in core.cpus}
    uses = [[*(("core", core_of[cpu]) for cpu in s.cpus), *(("gpu", gpu) for gpu in s.gpus)] for s in slots]
    last_user = {thing: local for local, things in enumerate(uses) for thing in things}
    start = end = 0
    for local, things in enumerate(uses):
        end = max([end, local, *(last_user[thing] for thing in things)])
        if local == end:
            yield slots[start : end + 1]
            start = end + 1


def per_node(layout: Layout, site: Site) -> Size | None:
    """Returns what the task has on each node, if that is the same on all."""
    sizes = {size_of(run.slots, site.nodes[run.nodes[0]]) for run in layout.runs}
    return sizes.pop() if len(sizes) == 1 else None


def smallest_even(layout: Layout, site: Site) -> Size | None:
    """Returns the smallest size such that the task is so many separate sets of it."""
    common = gcd(*(len(run.slots) for run in layout.runs))
    for ranks in (n for n in range(1, common + 1) if common % n == 0):
        sizes: set[Size] = set()
        for run in layout.runs:
            node = site.nodes[run.nodes[0]]
            parts = [size_of(slots, node) for slots in _chunks(run.slots, ranks)]
            sizes.update(parts)
            if len(sizes) > 1 or tuple(len(parts) * n for n in parts[0]) != size_of(run.slots, node):
                break
        else:
            return sizes.pop()
    return None


def _chunks(slots: Sequence[Slot], ranks: int) -> Iterator[Sequence[Slot]]:
    return (slots[first : first + ranks] for first in range(0, len(slots), ranks))


def _cores(slots: Sequence[Slot], node: Topology) -> list[Core]:
    cpus = {cpu for slot in slots for cpu in slot.cpus}
    return [core for core in node.cores if not cpus.isdisjoint(core.cpus)]


def _gpus(slots: Sequence[Slot]) -> list[int]:
    return sorted({gpu for slot in slots for gpu in slot.gpus})
