"""The nodes of a Slurm cluster that has no machine file, as Slurm describes them."""

from collections.abc import Collection
from typing import NamedTuple

from ensemble.batch.base import NodeKind
from ensemble.batch.nodes import nominal
from ensemble.batch.slurm import Slurm
from ensemble.exceptions import Refused
from ensemble.scheduler.shape import WHOLE_GPU, Shape
from ensemble.text import count
from ensemble.workflow.resource import ResourceDescription
from resource_configs.topology import Topology


class Partition(NamedTuple):
    name: str
    node: Topology
    size: int
    minutes: int | None
    directives: tuple[str, ...]
    """Those that get such nodes, with their GPUs."""


def describe(
    queue: str | None, smt: int | None, wanted: ResourceDescription, shapes: Collection[Shape]
) -> Partition:
    name, kinds, minutes = Slurm().partition(queue)
    ranks = [rank for shape in shapes for rank in shape.groups]
    gpus = max([-(-rank.gpus // WHOLE_GPU) for rank in ranks] + [min(1, wanted.gpus or 0)])

    def merit(kind: NodeKind) -> tuple[bool, bool, int]:
        cores = kind.sockets * kind.cores_per_socket
        threads = cores * min(smt or kind.threads_per_core, kind.threads_per_core)
        holds = all(
            rank.cores <= cores
            and rank.threads <= threads
            and rank.memory_mb <= (kind.memory_mb or rank.memory_mb)
            for rank in ranks
        )
        return kind.gpus >= gpus, holds, kinds[kind]

    kind = max(kinds, key=merit)
    if smt and smt > kind.threads_per_core:
        threads = count(kind.threads_per_core, "hardware thread")
        raise Refused(f"smt: a core in the partition '{name}' has {threads}. Lower it, or leave it out.")
    directives = [f"--threads-per-core={smt}"] if smt else []
    # A step gets the GPUs that the job has asked for, but not those that `--exclusive` implies.
    directives += [f"--gres=gpu:{kind.gpus}"] if gpus and kind.gpus else []
    cores = kind.sockets * kind.cores_per_socket
    if any(other.sockets * other.cores_per_socket < cores for other in kinds):
        directives += [f"--sockets-per-node={kind.sockets}", f"--cores-per-socket={kind.cores_per_socket}"]
    node = nominal(kind if gpus else kind._replace(gpus=0))
    return Partition(name, node.at_smt(smt) if smt else node, kinds.total(), minutes, tuple(directives))
