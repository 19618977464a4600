"""Finds out whether a task can ever run, and if not, why."""

from bisect import bisect_left
from collections.abc import Mapping
from math import ceil
from typing import Literal

from msgspec.structs import replace

from ensemble.model.shape import WHOLE_GPU, RankShape, Shape
from ensemble.scheduler.idle_job import IdleJob
from ensemble.scheduler.rules import Rules
from ensemble.text import count
from resource_configs.topology import Topology

Setting = Literal["local", "submitted", "attached", "running"]
"""Where the nodes come from: this computer, a new job, the job that the user is in, or one that a session has."""
_LARGER_JOB = {
    "attached": "or start a larger job, or set `new_job: true` in the resource description to submit one from here.",
    "running": "or give it a run of its own.",
}


def alike(node: Topology, number: int) -> dict[str, Topology]:
    return {f"node{i}": node for i in range(1, number + 1)}


def fewest_nodes(shape: Shape, node: Topology, rules: Rules) -> int | None:
    """Returns the fewest such nodes that hold one task of this shape; None if no number would do."""

    def fits(number: int) -> bool:
        return IdleJob(alike(node, number), rules).fits(shape)

    if any(_too_large(rank, node) for rank in shape.groups):
        return None
    least = max(1, ceil(shape.ranks / (shape.ranks_per_node or len(node.usable_cpus))))
    if least > 100_000:
        return least
    enough = least
    while not fits(enough):
        if enough >= shape.ranks or rules.single_node:
            return None
        least, enough = enough + 1, min(2 * enough, shape.ranks)
    return least + bisect_left(range(least, enough), True, key=fits)


def nodes_for_whole_cores(shape: Shape, node: Topology, rules: Rules) -> int | None:
    """Returns the fewest nodes on which no two ranks share a core."""
    groups = (replace(g, cores=g.whole_cores(node.threads_per_core)) for g in shape.groups)
    return fewest_nodes(replace(shape, groups=tuple(groups)), node, rules) or fewest_nodes(shape, node, rules)


def explain(shape: Shape, nodes: Mapping[str, Topology], rules: Rules, machine: str, setting: Setting) -> str:
    """Returns the cause and the remedy, for a task that does not fit."""
    node = max(set(nodes.values()), key=lambda node: (len(node.gpus), len(node.usable_cpus)))
    if setting == "local":
        return _explain_locally(shape, node)
    for rank in shape.groups:
        if found := _too_large(rank, node):
            needs, has, key = found
            if setting in _LARGER_JOB:
                return f"each rank needs {needs}, but this job has {has} on a node. Lower {key}, {_LARGER_JOB[setting]}"
            if key == "gpus_per_rank" and not node.gpus and machine == "generic.slurm":
                return (
                    f"each rank needs {needs}, but a node of this job has none. If the queue has GPUs, ask for them "
                    "with `gpus`: a job gets them by itself only if its first tasks need them."
                )
            return f"each rank needs {needs}, but a node of {machine} has {has}. Lower {key}, or choose other nodes."
    if rules.single_node:
        return f"its {shape.ranks} ranks do not fit one node, and `fork` spans no more. Choose another launch_method."
    needed = fewest_nodes(shape, node, rules)
    ranks = count(shape.ranks, "rank")
    if needed is None:
        return f"the launcher cannot lay out its {ranks}. Make rank_groups fill their nodes evenly."
    if rules.uniform_nodes and IdleJob(nodes, rules._replace(uniform_nodes=False)).fits(shape):
        return (
            f"the launcher needs the same number of ranks on all nodes but the last, so its {ranks} need {needed} "
            f"nodes, and the job has {len(nodes)}. Set `nodes` to {needed}, or put the smaller ranks first."
        )
    if rules.consecutive_nodes and IdleJob(nodes, rules._replace(consecutive_nodes=False)).fits(shape):
        return (
            "the launcher needs nodes in a row, with the same number of ranks on all but the first and the last, "
            f"and the job has none such for its {ranks}. Ask for more nodes, or set launch_method to srun."
        )
    if setting in _LARGER_JOB:
        size = count(len(nodes), "node")
        return f"its {ranks} need more than this job's part of {size}. Ask for less, {_LARGER_JOB[setting]}"
    return f"its {ranks} need {count(needed, 'node')}, but the job has {len(nodes)}. Set `nodes` to {needed} or more."


def explain_shared(shape: Shape, nodes: Mapping[str, Topology], rules: Rules) -> str:
    """Does as `explain`, for a job that asks for a part of each node."""
    node = next(iter(nodes.values()))
    threads = node.threads_per_core
    cpus = sum(
        g.count * (g.threads if rules.share_cores and not g.cores else threads * g.whole_cores(threads))
        for g in shape.groups
    )
    for key, unit, needs, each in (
        ("gpus", "GPU", shape.devices, len(node.gpus)),
        ("cpus", "CPU", cpus, len(node.usable_cpus)),
        ("memory", "megabyte", shape.memory_mb if node.memory_mb else 0, node.memory_mb),
    ):
        if needs > each * len(nodes):
            return (
                f"it needs {count(needs, unit)}, but with `exclusive: false` the job has {each * len(nodes):,}. "
                f"Ask for less, or set `{key}: {needs}` in the resource description."
            )
    if 0 < node.scratch_mb * len(nodes) < shape.scratch_mb:
        return (
            f"it needs {shape.scratch_mb:,} MB of local scratch, but the job has {node.scratch_mb:,} MB per node. "
            "Lower lfs_per_process, or raise `cpus`."
        )
    return (
        f"its ranks cannot be laid out on the job's part of {count(len(nodes), 'node')}, which is "
        f"{count(len(node.usable_cores), 'core')} and {count(len(node.gpus), 'GPU')} on each. Change `nodes`, "
        "`cpus`, `gpus` or `memory`."
    )


def _too_large(rank: RankShape, node: Topology) -> tuple[str, str, str] | None:
    """Returns, for a rank that no node holds, what it needs, what a node has, and the field that says so."""
    if (gpus := ceil(rank.gpus / WHOLE_GPU)) > len(node.gpus):
        return count(gpus, "GPU"), str(len(node.gpus) or "none"), "gpus_per_rank"
    if rank.cores > len(node.usable_cores):
        return count(rank.cores, "core"), f"{len(node.usable_cores)} for tasks", "cores_per_rank"
    if not rank.cores and rank.threads > len(node.usable_cpus):
        has = f"{len(node.usable_cpus)} at SMT {node.threads_per_core}"
        return count(rank.threads, "hardware thread"), has, "threads_per_rank (cpu_threads)"
    if 0 < node.memory_mb < rank.memory_mb:
        return f"{rank.memory_mb:,} MB", f"{node.memory_mb:,} MB", "mem_per_process"
    if 0 < node.scratch_mb < rank.scratch_mb:
        return f"{rank.scratch_mb:,} MB of local scratch", f"{node.scratch_mb:,} MB", "lfs_per_process"
    return None


def _explain_locally(shape: Shape, node: Topology) -> str:
    if 0 < shape.ranks_per_node < shape.ranks:
        return (
            f"ranks_per_node spreads its {shape.ranks} ranks over several nodes, and this is one. Remove it."
        )
    cpus, gpus, memory_mb = shape.cpus, shape.devices, shape.memory_mb
    if 0 < node.scratch_mb < shape.scratch_mb:
        return (
            f"it needs {shape.scratch_mb:,} MB of local scratch, but this run has {node.scratch_mb:,} MB. "
            "Lower lfs_per_process, or raise node.scratch_mb in the machine file."
        )
    if gpus > len(node.gpus):
        needs, has, setting = count(gpus, "GPU"), str(len(node.gpus) or "none"), f"gpus: {gpus}"
    elif 0 < node.memory_mb < memory_mb:
        needs, has, setting = f"{memory_mb:,} MB", f"{node.memory_mb:,} MB", f"memory: {memory_mb}"
    elif any(g.cores for g in shape.groups):
        needs, has = count(cpus, "core"), str(len(node.usable_cores))
        setting = f"cpus: {max(cpus * node.threads_per_core, len(node.usable_cpus) + 1)}"
    else:
        needs, has, setting = count(cpus, "CPU"), str(len(node.usable_cpus)), f"cpus: {cpus}"
    return (
        f"it needs {needs}, but this run has {has}. Ask for less, or put `{setting}` in the resource "
        "description; what this computer lacks is then pretended."
    )
