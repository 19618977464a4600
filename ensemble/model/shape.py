"""Describes the resources that a task asks for. Tasks of one shape are interchangeable to the scheduler."""

from msgspec import Struct

WHOLE_GPU = 1_000_000
"""GPUs are counted in millionths, so that shares add up exactly."""


class RankShape(Struct, frozen=True, omit_defaults=True, cache_hash=True, gc=False):
    """Describes `count` ranks that are alike. Each asks for physical `cores`, or if 0, for hardware `threads`."""

    count: int = 1
    cores: int = 0
    threads: int = 1
    gpus: int = 0
    """A multiple of `WHOLE_GPU`, or a share of one."""
    memory_mb: int = 0
    scratch_mb: int = 0
    """Of the node's own disk."""


class Shape(Struct, frozen=True, omit_defaults=True, cache_hash=True, gc=False):
    """Describes all ranks of a task, in groups that are alike, and how they are to be placed."""

    groups: tuple[RankShape, ...]
    ranks_per_node: int = 0
    """The most ranks on one node; 0 is as many as fit. Exact on all but the last, if the nodes allow."""
    mpi: bool = False
    priority: int = 0
    on_one_node: bool = False
    """Set by the scheduler, for a task whose node's worker starts it with an mpirun of its own."""

    @property
    def ranks(self) -> int:
        return sum(group.count for group in self.groups)

    @property
    def launched(self) -> bool:
        """Returns whether the task goes through the launcher. Other tasks are started by their node's worker."""
        return self.mpi or len(self.groups) > 1 or self.groups[0].count > 1
