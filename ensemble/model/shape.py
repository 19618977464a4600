"""Describes the resources that a task asks for, and adds up what it takes.

Tasks of one shape are interchangeable to the scheduler.
"""

from math import ceil, inf
from typing import NamedTuple

from msgspec import Struct

from resource_configs.topology import Topology

WHOLE_GPU = 1_000_000
"""GPUs are counted in millionths, so that shares add up exactly."""


class NodesWorth(NamedTuple):
    """Says how many nodes' worth of each resource a task takes. It is 0 for what the node does not have or count."""

    cores: float
    gpus: float
    memory: float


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

    @property
    def cpus(self) -> int:
        """Returns the cores or the threads that one rank asks for. No layout gives it fewer hardware threads."""
        return self.cores or self.threads

    def whole_cores(self, threads_per_core: int) -> int:
        """Returns the cores that one rank takes if it shares none."""
        return self.cores or -(-self.threads // threads_per_core)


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
    def cpus(self) -> int:
        """Returns the `cpus` of all ranks together."""
        return sum(group.count * group.cpus for group in self.groups)

    @property
    def gpus(self) -> int:
        """Returns the GPUs of all ranks together, in millionths."""
        return sum(group.count * group.gpus for group in self.groups)

    @property
    def devices(self) -> int:
        """Returns how many GPUs the ranks take if groups share none. A share never spans two."""
        return sum(
            group.count * group.gpus // WHOLE_GPU
            if group.gpus >= WHOLE_GPU
            else ceil(group.count / (WHOLE_GPU // group.gpus))
            for group in self.groups
            if group.gpus
        )

    @property
    def memory_mb(self) -> int:
        return sum(group.count * group.memory_mb for group in self.groups)

    @property
    def scratch_mb(self) -> int:
        return sum(group.count * group.scratch_mb for group in self.groups)

    @property
    def spread(self) -> int:
        """Returns the fewest nodes that `ranks_per_node` allows."""
        return -(-self.ranks // (self.ranks_per_node or self.ranks))

    def cores(self, threads_per_core: int, share_cores: bool) -> float:
        """Returns the physical cores that all ranks take. With `share_cores`, a thread is a part of one."""
        if share_cores:
            return sum(g.count * (g.cores or g.threads / threads_per_core) for g in self.groups)
        return sum(group.count * group.whole_cores(threads_per_core) for group in self.groups)

    def nodes_worth(self, node: Topology, share_cores: bool) -> NodesWorth:
        """Returns what the task takes of such nodes, by sums alone. Only the scheduler knows whether it fits."""
        return NodesWorth(
            cores=self.cores(node.threads_per_core, share_cores) / len(node.usable_cores),
            gpus=self.gpus / WHOLE_GPU / (len(node.gpus) or inf),
            memory=self.memory_mb / (node.memory_mb or inf),
        )

    @property
    def launched(self) -> bool:
        """Returns whether the task goes through the launcher. Other tasks are started by their node's worker."""
        return self.mpi or len(self.groups) > 1 or self.groups[0].count > 1
