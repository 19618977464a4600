"""Turns what the batch system grants, and what a worker sees, into the topology that the scheduler gets."""

from functools import lru_cache

import msgspec
from msgspec.structs import replace

from ensemble.batch.base import NodeGrant, NodeKind
from ensemble.worker.probe import Probe
from resource_configs.topology import Core, Gpu, Topology, regular_cores, spread_gpus

GPU_VARIABLES = {"nvidia": "CUDA_VISIBLE_DEVICES", "amd": "ROCR_VISIBLE_DEVICES"}


class ProbedNode(msgspec.Struct, frozen=True):
    """Holds what a worker's probe has found on its node."""

    topology: Topology
    open_cpus: tuple[int, ...]
    vendor: str | None

    @classmethod
    def of(cls, probe: Probe) -> "ProbedNode":
        cores = tuple(Core(i, tuple(cpus), *place) for i, (cpus, *place) in enumerate(probe["cores"]))
        gpus = tuple(
            Gpu(i, tuple(core.index for core in cores if not near or core.cpus[0] in near), i)
            for i, near in enumerate(map(set, probe["gpus"]))
        )
        return cls(Topology(cores, gpus, (), probe["memory_mb"]), tuple(probe["open_cpus"]), probe["vendor"])


def listed_gpus(text: str) -> list[str]:
    """Returns the entries of a variable such as CUDA_VISIBLE_DEVICES."""
    return [] if text in ("", "-1", "NoDevFiles") else text.split(",")


def nominal(kind: NodeKind) -> Topology:
    """Returns the best guess at a node from its counts alone.

    Sockets stand for NUMA domains, unless they are caches.
    """
    if kind.sockets_are_caches:
        count = kind.sockets * kind.cores_per_socket
        cores = regular_cores(1, count, kind.threads_per_core, cores_per_cache=kind.cores_per_socket)
    else:
        cores = regular_cores(kind.sockets, kind.cores_per_socket, kind.threads_per_core)
    return Topology(cores, spread_gpus(kind.gpus, cores), (), kind.memory_mb)


@lru_cache(maxsize=256)
def granted(
    described: Topology | None, grant: NodeGrant, seen: ProbedNode | None, smt: int | None, most_gpus: int = 0
) -> Topology:
    """Returns the job's part of one node. A machine file's description comes first, then the worker's.

    `most_gpus`, unless it is 0, is how many GPUs the launcher has listed for the worker.
    """
    if described is None:
        assert grant.kind is not None, (
            "only a batch system that describes its nodes goes without a machine file"
        )
        described = _observed(grant.kind, seen) or nominal(grant.kind)
        described = described.at_smt(smt) if smt else described
    if grant.cores is not None:
        described = _with_granted_cores(described, grant.cores, grant.kind, seen)
    if grant.gpus is not None:
        own = set(grant.gpus)
        described = described.with_gpus([gpu.id for gpu in described.gpus if gpu.device in own])
    if most_gpus:
        described = replace(described, gpus=described.gpus[:most_gpus])
    if grant.memory_mb and grant.memory_mb > 1:
        described = replace(described, memory_mb=min(grant.memory_mb, described.memory_mb or grant.memory_mb))
    return described


def _with_granted_cores(
    node: Topology, cores: tuple[int, ...], kind: NodeKind | None, seen: ProbedNode | None
) -> Topology:
    """Returns the job's cores: those that the worker is confined to, and otherwise those of the grant."""
    if seen and len(seen.topology.cores) == len(node.cores):  # It is not pretended.
        # The grant's numbers are the batch system's own, and need not follow the CPUs' ids.
        node = node.with_cpus(seen.open_cpus) if set(node.usable_cpus) & set(seen.open_cpus) else node
        if len(node.cores) <= len(cores):
            return node
    if kind is None and cores == tuple(range(len(cores))) and len(cores) < len(node.cores):
        # A Flux instance numbers its part of a node from 0, so this is a count, and names no reserved core.
        return replace(node, cores=node.usable_cores[: len(cores)])
    if not _counts_alike(node, kind):
        return node
    own = set(cores)
    return replace(node, cores=tuple(core for core in node.cores if core.index in own))


def _counts_alike(topology: Topology, kind: NodeKind | None) -> bool:
    """Returns whether the batch system's core numbers mean the same cores as this topology's."""
    return kind is None or max(core.index for core in topology.cores) < kind.sockets * kind.cores_per_socket


def _observed(kind: NodeKind, seen: ProbedNode | None) -> Topology | None:
    """Returns the real node, with its NUMA domains and CPU ids, if it is the node that the batch system describes."""
    if seen is None or len(seen.topology.cores) != kind.sockets * kind.cores_per_socket:
        return None
    real = seen.topology
    # A job that is confined to some of the GPUs cannot tell which ones it sees.
    gpus = real.gpus if len(real.gpus) == kind.gpus else spread_gpus(kind.gpus, real.cores)
    return replace(real, gpus=gpus, memory_mb=kind.memory_mb)
