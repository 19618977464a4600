"""Corrects what the batch system has said about the job's nodes by what their workers have found."""

import asyncio
import re
import socket
from collections.abc import Collection, Mapping
from dataclasses import replace

import msgspec

from ensemble.batch.base import NodeGrant
from ensemble.launching import nodes
from ensemble.model.shape import Shape
from ensemble.pilot.core.events import Noticed
from ensemble.pilot.worker_connections import WorkerConnections
from ensemble.session.config import Config
from ensemble.text import count, shorten
from launch_methods.base import Settings, Site
from launch_methods.environment import DEFAULT_GPU_VARIABLE
from launch_methods.held_gpus import ORDINARY_STEP
from launch_methods.slurm_steps import common_gres
from resource_configs.topology import GpuNumbering, Topology

_NAMES_TRIED = 32
_LOOK_UP_SECONDS = 10


def without_implied_gpus(grants: Mapping[str, NodeGrant]) -> Mapping[str, NodeGrant]:
    """Returns the grants for a run that needs no GPU. Its steps then ask for none that the job has not."""
    return {
        node: grant._replace(gpus=(), gres=()) if grant.gres and grant.gpus_are_implied else grant
        for node, grant in grants.items()
    }


def evened(
    grants: Mapping[str, NodeGrant], shapes: Collection[Shape]
) -> tuple[Mapping[str, NodeGrant], list[Noticed]]:
    """Returns grants with which a Slurm step can hold the GPUs on any of the nodes, since it asks the same of each."""
    kinds = {grant.gres for grant in grants.values() if grant.gres}
    may_span = any(shape.ranks > 1 and any(rank.gpus for rank in shape.groups) for shape in shapes)
    if len(kinds) < 2 or not may_span:
        return grants, []
    common = common_gres(kinds)
    if not (each := sum(number for name, number in common if name.startswith("gpu"))):
        return grants, []
    even = {
        node: grant._replace(gres=common, gpus=grant.gpus[:each]) if grant.gpus and grant.gres else grant
        for node, grant in grants.items()
    }
    if not (idle := sum(len(grants[node].gpus or ()) - len(even[node].gpus or ()) for node in grants)):
        return even, []
    message = (
        f"The job's nodes have different numbers of GPUs, and a step across nodes gets the same on each. So tasks "
        f"use {count(each, 'GPU')} per node, which leaves {idle} idle. Ask for GPUs with --gpus-per-node."
    )
    return even, [Noticed("uneven gpus", message)]


def missing_gpus(grants: Mapping[str, NodeGrant], shapes: Collection[Shape], config: Config) -> list[Noticed]:
    """Returns a notice if tasks need the GPUs that the machine file describes, and Flux has granted none."""
    is_needed = any(rank.gpus for shape in shapes for rank in shape.groups)
    if config.job.system != "flux" or not is_needed or any(grant.gpus != () for grant in grants.values()):
        return []
    message = (
        "Flux lists no GPU on the job's nodes, so tasks that need one cannot run. Check `queue`, and that "
        "`flux resource list` shows GPUs inside a job: an instance that looks for them itself needs a hwloc "
        "with GPU support."
    )
    return [Noticed("no gpus", message)]


def surveyed(
    site: Site,
    grants: Mapping[str, NodeGrant],
    config: Config,
    connections: WorkerConnections,
    complaint: str,
) -> tuple[Site, list[Noticed]]:
    """Returns the site with only the nodes that have a worker, and of those only what the worker may use.

    `complaint` is the first error that the workers' launcher has printed, if any.
    """
    said = f" The launcher said: {shorten(complaint, 200).rstrip('.')}." if complaint else ""
    notices = []
    if absent := [node for node in site.nodes if not connections.has(node)]:
        names = shorten(", ".join(absent), 200)
        notices.append(
            Noticed("absent", f"Left out {count(len(absent), 'node')} with no worker: {names}.{said}")
        )
    present = list(filter(connections.has, site.nodes))
    # Nodes are alike, and so are most of their probes.
    texts = {node: msgspec.json.encode(connections.probes[node]) for node in present}
    examples = {text: node for node, text in texts.items()}
    by_text = {text: nodes.ProbedNode.of(connections.probes[node]) for text, node in examples.items()}
    vendor = next((seen.vendor for seen in by_text.values() if seen.vendor), "")
    settings = site.settings
    settings = msgspec.structs.replace(
        settings, gpu_variable=settings.gpu_variable or nodes.GPU_VARIABLES.get(vendor)
    )
    variable = settings.gpu_variable or DEFAULT_GPU_VARIABLE
    lists = {node: nodes.listed_gpus(connections.gpu_variables[node].get(variable, "")) for node in present}
    topologies, short = {}, []
    for node in present:
        grant = _held(grants[node], connections.gpu_variables[node])
        # Only where the list's entries are what tasks get does its length limit them.
        listed = len(lists[node]) if settings.gpu_numbering == "launcher" else 0
        topologies[node] = nodes.granted(config.topology, grant, by_text[texts[node]], config.job.smt, listed)
        if len(topologies[node].gpus) < len(site.nodes[node].gpus):
            short.append(node)
    if short:
        has, planned = len(topologies[short[0]].gpus), len(site.nodes[short[0]].gpus)
        message = (
            f"On {count(len(short), 'node')} the workers hold fewer GPUs than the job has ({short[0]}: {has} of "
            f"{planned}), and tasks get only those.{said} Check that the job asks for its GPUs, as with "
            f"--gpus-per-node, that the machine file's `launch` section takes none away, and that {variable} is not "
            "set before the run."
        )
        notices.append(Noticed("fewer gpus", message))
    numbering = _numbering(settings, config.topology, topologies, lists)
    site = replace(
        site,
        settings=msgspec.structs.replace(settings, gpu_numbering=numbering),
        nodes=topologies,
        left_out=absent,
        step_lists_gpus=any("SLURM_STEP_GPUS" in connections.gpu_variables[node] for node in present)
        and all(gpu.id == gpu.device for gpu in topologies[present[0]].gpus),
    )
    return site, notices


async def addresses(names: Collection[str], connections: WorkerConnections) -> Mapping[str, str]:
    """Returns the nodes' addresses if their names do not resolve, as Slurm's own names need not."""
    sample = list(names)[:: len(names) // _NAMES_TRIED + 1]
    loop = asyncio.get_running_loop()
    look_ups = asyncio.gather(*(loop.getaddrinfo(name, None, type=socket.SOCK_STREAM) for name in sample))
    try:
        await asyncio.wait_for(look_ups, _LOOK_UP_SECONDS)
    except (OSError, UnicodeError, asyncio.TimeoutError):
        return {name: connections.addresses[name] for name in names}
    return {}


def _held(grant: NodeGrant, variables: Mapping[str, str]) -> NodeGrant:
    """Returns the grant with the GPUs that Slurm says the workers' step holds on that node."""
    if not grant.gres or not re.fullmatch(ORDINARY_STEP, variables.get("SLURM_STEP_ID", "")):
        return grant
    ids = nodes.listed_gpus(variables.get("SLURM_STEP_GPUS", ""))
    if not ids and not grant.step_decides:
        return grant
    return grant._replace(gpus=tuple(int(each) for each in ids if each.isdecimal()))


def _numbering(
    settings: Settings,
    described: Topology | None,
    nodes: Mapping[str, Topology],
    lists: Mapping[str, list[str]],
) -> GpuNumbering:
    """Returns how ranks have to be told their GPUs, which in part of a node is not what it is in all of it."""
    with_gpus = [node for node, topology in nodes.items() if topology.gpus]
    is_partial = described is not None and any(
        len(nodes[node].gpus) < len(described.gpus) for node in with_gpus
    )
    if is_partial and all(len(lists[node]) == len(nodes[node].gpus) for node in with_gpus):
        return "launcher"
    return settings.gpu_numbering
