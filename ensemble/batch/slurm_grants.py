"""What a Slurm job has on each of its nodes, and what a step has to ask for in order to hold it."""

import re
from collections.abc import Callable, Mapping

from ensemble.batch import hostlist
from ensemble.batch.base import BatchError, NodeGrant, NodeKind
from ensemble.batch.slurm_text import field, generic_resources, is_gpu
from launch_methods.base import Gres
from resource_configs.idlist import parse_ids

_DETAILS = re.compile(r"^\s+Nodes=(\S+) CPU_IDs=(\S*) Mem=(\d+) GRES\w*=(.*)$", re.MULTILINE)
_GRANTED_GPUS = re.compile(r"(?:^|,)(gpu(?::[^:(,]+?)??)(?::(\d+))?\((?:IDX:([^)]*)|CNT:(\d+))\)")


def grants(job: str, kinds: Mapping[str, NodeKind], has_cgroups: Callable[[], bool]) -> dict[str, NodeGrant]:
    """Returns the job's part of each node, from the reply of `scontrol --details show job`."""
    found = dict.fromkeys(hostlist.expand(field(job, "NodeList")), NodeGrant())
    is_implied = not _gpus_asked_for(job)
    for nodes, cpus, memory_mb, granted in _DETAILS.findall(job):
        by_kind: dict[NodeKind, NodeGrant] = {}
        for node in hostlist.expand(nodes):
            if (kind := kinds.get(node)) is None:
                raise BatchError(f"sinfo does not list the job's node {node}")
            if kind not in by_kind:
                # These are Slurm's own CPU numbers, in which the threads of a core are adjacent.
                cores = sorted({cpu // kind.threads_per_core for cpu in parse_ids(cpus)})
                gpus, gres = _gpus(job, granted, kind)
                # Slurm confines a step only to devices whose files it knows, and only by cgroups.
                step_decides = bool(re.search(r"IDX:\d", granted)) and (not is_implied or has_cgroups())
                by_kind[kind] = NodeGrant(
                    kind, tuple(cores), gpus, int(memory_mb) or None, gres, is_implied, step_decides
                )
            found[node] = by_kind[kind]
    return found


def _gpus_asked_for(job: str) -> set[str]:
    """Returns the names, such as `gpu:a100`, by which the job has asked for GPUs."""
    requests = (field(job, f"TresPer{scope}") for scope in ("Job", "Node", "Socket", "Task"))
    return {name for request in requests for name, _ in generic_resources(request) if is_gpu(name)}


def _gpus(job: str, granted: str, kind: NodeKind) -> tuple[tuple[int, ...] | None, Gres]:
    """Returns the ids of the GPUs that the job is to use on a node, and a step's request for them."""
    if not kind.gpus:
        return None, ()  # If the node has any, Slurm does not hand them out.
    per_node = dict(generic_resources(field(job, "TresPerNode")))
    asked = _gpus_asked_for(job)
    by_type: dict[str, tuple[int, ...]] = {}
    for name, count, listed, counted in _GRANTED_GPUS.findall(granted):
        if re.fullmatch(r"[\d,-]+", listed):
            by_type[name] = by_type.get(name, ()) + parse_ids(listed)
        elif int(count or counted or 0) == kind.gpus:
            # Slurm only counts these, so nothing says which they are unless they are all.
            by_type[name] = tuple(range(kind.gpus))
    # An exclusive job is granted all GPUs of its nodes. It is to use those that it has asked for.
    if is_typed := bool(asked) and asked <= by_type.keys() - {"gpu"}:
        by_type = {name: ids[: per_node.get(name)] for name, ids in by_type.items() if name in asked}
    ids = sorted(gpu for each in by_type.values() for gpu in each)[: per_node.get("gpu")]
    counts = {name: len(set(ids).intersection(each)) for name, each in by_type.items()}
    # Slurm 22.05 refuses a step that names no types in an exclusive job with several, and in a shared job
    # one that names types which the job has not.
    if not is_typed and not (len(by_type) > 1 and field(job, "OverSubscribe") == "NO"):
        counts = {"gpu": len(ids)}
    # A step that names any generic resource gets no others.
    others = {name: count for name, count in per_node.items() if not is_gpu(name)}
    return tuple(ids), tuple((name, count) for name, count in (counts | others).items() if count and ids)
