"""Describes the hardware of one node. A CPU is a hardware thread, named by its operating-system id."""

from collections.abc import Collection
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

CpuNumbering = Literal["adjacent", "strided", "alternating"]
GpuNumbering = Literal["node", "step", "launcher"]


class Core(Struct, frozen=True, array_like=True):
    index: int
    """Counted from 0 across the node, socket by socket and domain by domain, reserved cores included."""
    cpus: tuple[int, ...]
    socket: int = 0
    numa: int = 0
    cache: int = 0
    """Which last-level cache the core uses."""


class Gpu(Struct, frozen=True, array_like=True):
    id: int
    cores: tuple[int, ...]
    """The cores nearest to it."""
    device: int
    """The card it is on. This differs from `id` where GPUs are counted in tiles."""


class Topology(Struct, frozen=True):
    """Describes the cores, GPUs, memory and disk of one node, or of the part of it that a job has."""

    cores: tuple[Core, ...]
    gpus: tuple[Gpu, ...] = ()
    reserved: tuple[int, ...] = ()
    """Cores that tasks never get."""
    memory_mb: int = 0
    """0 where it is unknown; memory is then not counted."""
    scratch_mb: int = 0
    """The node's own disk; 0 as for memory."""

    @property
    def usable_cores(self) -> tuple[Core, ...]:
        reserved = set(self.reserved)
        return tuple(core for core in self.cores if core.index not in reserved)

    @property
    def usable_cpus(self) -> tuple[int, ...]:
        return tuple(cpu for core in self.usable_cores for cpu in core.cpus)

    @property
    def threads_per_core(self) -> int:
        return max((len(core.cpus) for core in self.cores), default=1)

    def at_smt(self, level: int) -> "Topology":
        """Returns the node with only the first `level` threads of each core. A lower level never renumbers CPUs."""
        return replace(self, cores=tuple(replace(core, cpus=core.cpus[:level]) for core in self.cores))

    def with_cpus(self, cpus: Collection[int]) -> "Topology":
        """Returns the part of the node that has these CPUs."""
        granted = set(cpus)
        cores = (replace(core, cpus=tuple(c for c in core.cpus if c in granted)) for core in self.cores)
        return replace(self, cores=tuple(core for core in cores if core.cpus))

    def with_gpus(self, ids: Collection[int]) -> "Topology":
        return replace(self, gpus=tuple(gpu for gpu in self.gpus if gpu.id in ids))


def regular_cores(
    sockets: int,
    cores_per_socket: int,
    threads_per_core: int,
    *,
    numbering: CpuNumbering = "adjacent",
    numa_per_socket: int = 1,
    cores_per_cache: int | None = None,
) -> tuple[Core, ...]:
    """Returns the cores of a node whose sockets are all alike."""
    count = sockets * cores_per_socket
    cores_per_numa = cores_per_socket // numa_per_socket

    def cpus(core: int) -> range:
        if numbering == "adjacent":
            return range(core * threads_per_core, (core + 1) * threads_per_core)
        first = core
        if numbering == "alternating":
            # Ids go round the sockets, and within a socket round its NUMA domains.
            socket, in_socket = divmod(core, cores_per_socket)
            domain, in_domain = divmod(in_socket, cores_per_numa)
            first = (in_domain * numa_per_socket + domain) * sockets + socket
        return range(first, count * threads_per_core, count)

    return tuple(
        Core(
            index=core,
            cpus=tuple(cpus(core)),
            socket=core // cores_per_socket,
            numa=core // cores_per_numa,
            cache=core // (cores_per_cache or cores_per_numa),
        )
        for core in range(count)
    )


def spread_gpus(count: int, cores: Collection[Core]) -> tuple[Gpu, ...]:
    """Returns `count` GPUs divided among the sockets in order: the best guess where only their number is known."""
    sockets = sorted({core.socket for core in cores})
    near = [tuple(core.index for core in cores if core.socket == socket) for socket in sockets]
    return tuple(Gpu(gpu, near[gpu * len(sockets) // count], gpu) for gpu in range(count))
