"""Fits a job to what its Slurm cluster says of itself: the nodes that suit the tasks, and the memory limit."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ensemble.batch import slurm_text
from ensemble.batch.base import NodeKind
from ensemble.batch.slurm_cluster import Partition, SlurmCluster
from ensemble.exceptions import Refused
from ensemble.launching.nodes import nominal
from ensemble.model.shape import Shape
from ensemble.text import count
from resource_configs.directives import names_gpus
from resource_configs.topology import Topology


class Memory(NamedTuple):
    """Holds a job's request for memory, where it cannot be all that the nodes have."""

    megabytes: int
    """For each node."""
    directive: str = ""
    """Empty where the user's own options ask for it."""


class Choice(NamedTuple):
    """Holds the kind of node that a job asks for, on a cluster that has no machine file."""

    partition: Partition
    kind: NodeKind
    node: Topology
    directives: tuple[str, ...]
    """Those that get such nodes, with their GPUs."""
    needs_its_memory: bool
    """Whether some task is too large for the memory of the partition's other nodes."""


def choose(
    partition: Partition,
    smt: int | None,
    needs_gpus: bool,
    shapes: Collection[Shape],
    fits: Callable[[Shape, Topology], bool],
    users_options: Sequence[str],
) -> Choice:
    """Returns the most common kind of node among those on which the most kinds of task fit."""

    def topology(kind: NodeKind) -> Topology:
        node = nominal(kind if needs_gpus else kind._replace(gpus=0))
        return with_users_gpus(node.at_smt(smt) if smt else node, users_options, kind.gpu_types)

    def merit(kind: NodeKind) -> tuple[bool, int]:
        node = topology(kind)
        return bool(node.gpus), sum(fits(shape, node) for shape in shapes)

    kinds = partition.nodes
    if needs_gpus and partition.others_with_gpus and not any(kind.gpus for kind in kinds):
        raise Refused(
            f"queue: tasks need GPUs, and the partition '{partition.name}' has none. "
            f"Set `queue` to one that has: {', '.join(partition.others_with_gpus)}."
        )
    merits = {kind: merit(kind) if len(kinds) > 1 else (True, 0) for kind in kinds}
    kind = max(kinds, key=lambda kind: (merits[kind], len(kinds[kind])))
    if smt and smt > kind.threads_per_core:
        threads = count(kind.threads_per_core, "hardware thread")
        raise Refused(
            f"smt: a core in the partition '{partition.name}' has {threads}. Lower it, or leave it out."
        )
    directives = [f"--threads-per-core={smt}"] if smt else []
    if needs_gpus and kind.gpus and not names_gpus(users_options):
        directives.append(f"--gres=gpu:{kind.gpus}")
    cores = kind.sockets * kind.cores_per_socket
    if any(other.sockets * other.cores_per_socket < cores for other in kinds):
        directives += [f"--sockets-per-node={kind.sockets}", f"--cores-per-socket={kind.cores_per_socket}"]
    smaller = {other.memory_mb for other in kinds if 0 < other.memory_mb < kind.memory_mb}
    needs_its_memory = bool(smaller) and merit(kind._replace(memory_mb=min(smaller))) < merits[kind]
    return Choice(partition, kind, topology(kind), tuple(directives), needs_its_memory)


def with_users_gpus(node: Topology, users_options: Sequence[str], types: Sequence[str] = ()) -> Topology:
    """Returns the node with only the GPUs that the user's own options ask for. `types` has each GPU's."""
    asked = slurm_text.generic_resources(slurm_text.option(users_options, "--gres") or "")
    if listed := slurm_text.option(users_options, "--gpus-per-node"):
        asked += slurm_text.generic_resources(",".join(f"gpu:{item}" for item in listed.split(",")))
    if not (wanted := [(name, number) for name, number in asked if slurm_text.is_gpu(name)]):
        return node
    devices = sorted({gpu.device for gpu in node.gpus})
    kept: list[int] = []
    for name, number in wanted:
        kept += [each for each in devices if name == "gpu" or not types or types[each] == name][:number]
    return node.with_gpus([gpu.id for gpu in node.gpus if gpu.device in kept])


def check_gpu_nodes(choice: Choice, number: int) -> None:
    """Refuses a job of `number` nodes that asks for GPUs on each, if the partition has too few such nodes."""
    each = len(choice.node.gpus)
    enough = sum(len(names) for kind, names in choice.partition.nodes.items() if kind.gpus >= each)
    if enough < number and any(directive.startswith("--gres") for directive in choice.directives):
        raise Refused(
            f"the job needs {number} nodes with {count(each, 'GPU')} each, and the partition "
            f"'{choice.partition.name}' has {enough}. Ask for fewer nodes, or for fewer GPUs with --gres in "
            "`batch_options`."
        )


def needs_cpu_request(replacements: Mapping[str, str | None], options: Sequence[str]) -> bool:
    """Whether a job would get one CPU of each node: it is not exclusive, and nothing says how many it wants."""
    sizes = r"(?:^|\s)(--exclusive(\s|$)|--ntasks|--cpus-per|--mincpus|-[nc])"
    stated = [replacements.get("--exclusive", "--exclusive") or "", *options]
    return not any(re.search(sizes, option) for option in stated)


def within_cpu_limit(node: Topology, most_cpus: int | None) -> Topology:
    """Returns the node with no more cores than a partition's MaxCPUsPerNode allows."""
    if not most_cpus or most_cpus >= len(node.usable_cpus):
        return node
    return replace(node, cores=node.usable_cores[: max(1, most_cpus // node.threads_per_core)], reserved=())


def memory(
    cluster: SlurmCluster | None, queue: str | None, node: Topology, options: Sequence[str]
) -> Memory | None:
    """Returns what a job with these `options` gets, or None if it may have all memory of its nodes.

    Without a `cluster` to ask for its limit, only the options count.
    """
    cpus = sum(len(core.cpus) for core in node.cores)
    if (own := slurm_text.option(options, "--mem")) is not None:
        return Memory(size) if (size := slurm_text.megabytes(own)) else None
    if own := slurm_text.option(options, "--mem-per-cpu"):
        return Memory(slurm_text.megabytes(own) * cpus or node.memory_mb)
    if own := slurm_text.option(options, "--mem-per-gpu"):
        return Memory(slurm_text.megabytes(own) * len(node.gpus) or node.memory_mb)
    if not (limit := cluster and cluster.memory_limit(queue)):
        return None
    if limit.per_cpu:
        # Slurm refuses `--mem=0` under any such limit, and also a request for more than a node has.
        each = min(limit.megabytes, node.memory_mb // cpus or limit.megabytes)
        return Memory(each * cpus, f"--mem-per-cpu={each}")
    if 0 < node.memory_mb <= limit.megabytes:
        return None
    return Memory(limit.megabytes, f"--mem={limit.megabytes}")


def large_nodes(cluster: SlurmCluster, choice: Choice, number: int) -> str:
    """Returns the directive that gets a job of `number` nodes those with the memory of the chosen kind."""
    kind = choice.kind
    names = [
        name
        for other, of_it in choice.partition.nodes.items()
        if other.memory_mb >= kind.memory_mb
        for name in of_it
    ]
    if len(names) < number:
        return f"--nodelist={','.join(names)}"  # Slurm adds others.
    return f"--mem={kind.memory_mb - cluster.reserved_memory(choice.partition.nodes[kind][0])}"


def limited(node: Topology, request: Memory | None) -> Topology:
    """Returns the node with no more memory than the job asks for."""
    if request is None:
        return node
    return replace(node, memory_mb=min(node.memory_mb or request.megabytes, request.megabytes))
