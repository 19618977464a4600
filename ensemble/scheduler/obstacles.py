"""Defines the scheduler's answers to why a task cannot start, and measures what a task lacks."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from ensemble.model.shape import WHOLE_GPU, Shape
from ensemble.scheduler.node import Free

_ROUNDING = 1e-9


class Amount(NamedTuple):
    """Counts cores and GPUs, with fractions where tasks share them."""

    cores: float
    gpus: float


class Shortage(NamedTuple):
    """The nodes have too few cores or GPUs free."""

    needed: Amount
    free: Amount
    is_scattered: bool
    """Whether enough is free in sum, but not together on nodes that can hold the ranks."""


class SpaceShortage(NamedTuple):
    """Too few nodes have the memory or the local scratch for a rank."""

    space: Literal["memory", "scratch"]
    needed_mb: int
    most_free_mb: int


class Cap(NamedTuple):
    """There is room, but a rule allows no further launch."""

    rule: Literal["max_launches", "max_launches_per_node", "max_multi_node"]
    most: int


class Turn(NamedTuple):
    """There is room, but it is kept for a task ahead in line, unless it is only on nodes that the task avoids."""

    avoids_the_room: bool


Obstacle = Shortage | SpaceShortage | Cap | Turn


def shortage(shape: Shape, needed: Amount, nodes: Sequence[Free]) -> Shortage | SpaceShortage:
    """Says what these nodes lack for a task that has no room on them."""
    free = Amount(sum(node.cores for node in nodes), sum(sum(node.gpus) for node in nodes) / WHOLE_GPU)
    if needed.cores > free.cores + _ROUNDING or needed.gpus > free.gpus + _ROUNDING:
        return Shortage(needed, free, is_scattered=False)
    for rank in shape.groups:
        # A node that does not say how much it has sets no limit.
        if rank.memory_mb and all(node.hardware.memory_mb for node in nodes):
            left = [node.memory_mb for node in nodes]
            if sum(each // rank.memory_mb for each in left) < rank.count:
                return SpaceShortage("memory", rank.memory_mb, max(left))
        if rank.scratch_mb and all(node.hardware.scratch_mb for node in nodes):
            left = [node.scratch_mb for node in nodes]
            if sum(each // rank.scratch_mb for each in left) < rank.count:
                return SpaceShortage("scratch", rank.scratch_mb, max(left))
    return Shortage(needed, free, is_scattered=True)
