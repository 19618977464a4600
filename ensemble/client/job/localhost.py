"""Describes this computer as a node, cut down or enlarged to what the user asks for."""

import os
from typing import NamedTuple

from msgspec.structs import replace

from ensemble.exceptions import Refused
from ensemble.launching.nodes import GPU_VARIABLES, ProbedNode
from ensemble.text import count
from ensemble.worker.probe import Probe
from ensemble.workflow.resource import ResourceDescription
from resource_configs.topology import GpuNumbering, Topology, regular_cores, spread_gpus

_MOST_PRETENDED = 16384


class Localhost(NamedTuple):
    topology: Topology
    pin: bool
    gpu_variable: str | None
    gpu_numbering: GpuNumbering
    warning: str | None


def describe(wanted: ResourceDescription, probe: Probe, described: Topology | None = None) -> Localhost:
    """Returns this computer with the CPUs, GPUs and memory that are `wanted`; what it lacks is pretended.

    `described` is a machine file's node, which stands in place of the real one.
    """
    if wanted.nodes not in (None, 1):
        raise Refused(f"nodes: this computer is one node, not {wanted.nodes}. Use `cpus` and `gpus` here.")
    if max(wanted.cpus or 0, wanted.gpus or 0) > _MOST_PRETENDED:
        raise Refused(
            f"cpus, gpus: at most {_MOST_PRETENDED} of each can be pretended. Name the real machine."
        )
    seen = ProbedNode.of(probe)
    variable = GPU_VARIABLES.get(seen.vendor or "")
    node, numbering = _visible_gpus(seen.topology.with_cpus(seen.open_cpus), variable)
    if described:
        node, numbering = described, "node"
    elif wanted.smt and wanted.smt > node.threads_per_core:
        raise Refused(
            f"smt: cores here have {count(node.threads_per_core, 'thread')}. Lower it, or leave it out."
        )
    elif wanted.smt:
        node = node.at_smt(wanted.smt)
    cpus, gpus = len(node.usable_cpus), len(node.gpus)
    lacking = []
    if wanted.cpus and wanted.cpus > cpus:
        lacking.append(f"{count(wanted.cpus, 'CPU')} (it has {cpus}, so ranks run unpinned)")
        cores = regular_cores(1, wanted.cpus, 1)
        near = tuple(core.index for core in cores)
        node = replace(node, cores=cores, gpus=tuple(replace(g, cores=near) for g in node.gpus), reserved=())
    elif wanted.cpus:
        # One thread of every core before the second of any.
        spread = sorted(
            (thread, i, cpu) for i, c in enumerate(node.usable_cores) for thread, cpu in enumerate(c.cpus)
        )
        node = node.with_cpus([cpu for _, _, cpu in spread[: wanted.cpus]])
    if wanted.gpus is not None and wanted.gpus > gpus:
        lacking.append(f"{count(wanted.gpus, 'GPU')} (it has {gpus})")
        node, numbering = replace(node, gpus=spread_gpus(wanted.gpus, node.cores)), "node"
    elif wanted.gpus is not None:
        node = replace(node, gpus=node.gpus[: wanted.gpus])
    pin = (wanted.cpus or 0) <= cpus and set(node.usable_cpus) <= set(seen.open_cpus)
    warning = f"Pretending that this computer has {' and '.join(lacking)}." if lacking else None
    return Localhost(
        replace(node, memory_mb=wanted.memory or node.memory_mb), pin, variable, numbering, warning
    )


def _visible_gpus(node: Topology, variable: str | None) -> tuple[Topology, GpuNumbering]:
    """Returns the node with only the GPUs that the caller's own `variable` lists, and how they are numbered."""
    if variable is None or variable not in os.environ:
        return node, "node"
    names = [name for name in os.environ[variable].replace(" ", "").split(",") if name not in ("", "-1")]
    if all(name.isdecimal() for name in names):
        return node.with_gpus([int(name) for name in names]), "node"
    return replace(node, gpus=spread_gpus(len(names), node.cores)), "launcher"  # UUIDs, or MIG slices.
