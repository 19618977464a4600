"""Flux: the job's own instance, or one that is started inside another system's job."""

import re
from collections.abc import Sequence
from dataclasses import replace
from zlib import crc32

from launch_methods import sets
from launch_methods.base import BASH, Call, Grant, LaunchMethod, Request, Service, Site
from launch_methods.jsrun import BREAKS_JSRUN
from launch_methods.layout import Layout, Run
from launch_methods.shell import join, quote
from launch_methods.slurm_steps import one_per_node
from resource_configs.idlist import format_ids

_ADDRESS = "flux.address"
_KEEP_OPEN = """\
#!/bin/bash
# The instance's first program. Says where the instance is; it lasts as long as this script.
read -r host </proc/sys/kernel/hostname
echo "$host ${{FLUX_URI#local://}}" >{address}.new && mv {address}.new {address} && exec sleep infinity
"""
_RUNNER = """\
# Until March 2025, `flux run` did not forward TERM, and its job went on without it.
_ens_cancel() {{ {cancel}; }}
_ens_flux() {{
    trap '_ens_cancel; exit 143' HUP INT TERM
    "$@" &
    wait $!
}}"""


class Flux(LaunchMethod):
    """No workers: Flux queues a job until its cores are free, so they would hold up tasks."""

    name = "flux"
    program = "flux"
    rank_variable = "FLUX_TASK_RANK"
    ordered_nodes = True
    picks_cores = True
    local_rank_variable = "FLUX_TASK_LOCAL_ID"
    gpu_list_variable = "CUDA_VISIBLE_DEVICES"  # For AMD's GPUs too.
    may_let_ranks_wait = True  # `exit-on-error` looks only at the rank that exits first.

    def call(self, request: Request, site: Site) -> Call:
        layout = request.layout
        flux, *options = self.head(site)
        # Two runs in one instance have the same uids.
        name = f"{request.uid}-{crc32(request.sandbox.encode(errors='replace')):08x}"
        size = self._size(request, site)
        affinity = "per-task" if size.ranks == 1 else "on"
        # By default Flux kills a job 30 s after its first rank has ended, and LLNL's mpibind binds anew.
        shell = (f"cpu-affinity={affinity}", f"gpu-affinity={affinity}", "mpibind=off")
        shell_options = (*shell, "exit-timeout=none", "exit-on-error")
        argv = [
            *(flux, "run", *options, f"--job-name={name}"),
            *_resources(layout, site, size),
            f"--requires=rank:{format_ids(site.positions[node] for node, _ in layout.nodes())}",
            *(word for option in shell_options for word in ("-o", option)),
            *request.rank_command,
        ]
        cancel = join((flux, "pkill", "--wait", "--max-entries=1000000", f"name:^{re.escape(name)}$"))
        before = [*(_connect(site.service) if site.service else ()), _RUNNER.format(cancel=cancel)]
        return Call(argv, before=before, runner="_ens_flux")

    def grants(self, request: Request, site: Site, run: Run) -> Sequence[Grant]:
        size = self._size(request, site)
        grants = sets.grants(run, site, size.ranks)
        if _takes_whole_nodes(request.layout, site, size):
            every_gpu = [gpu.id for gpu in site.nodes[run.nodes[0]].gpus]
            return [grant._replace(gpus=every_gpu) for grant in grants]
        return grants

    def refusal(self, layout: Layout, site: Site) -> str | None:
        if sets.per_node(layout, site) or _per_rank(layout, site):
            return None
        return (
            "Flux gives the same cores and GPUs to every rank, or the same to every node, and these ranks "
            "allow neither. Make the ranks alike, or set ranks_per_node so that all nodes hold the same."
        )

    def service(self, site: Site, batch_system: str, directory: str) -> Service | None:
        if batch_system == "flux":
            return None
        script, address = f"{directory}/flux.sh", f"{directory}/{_ADDRESS}"
        brokers = _one_broker_a_node(batch_system, site)
        argv = [*brokers.argv, self.head(site)[0], "start", BASH, script]
        files = {script: _KEEP_OPEN.format(address=quote(address))}
        return Service(replace(brokers, argv=argv, files=files), ready=address)

    def _size(self, request: Request, site: Site) -> sets.Size:
        """What Flux is asked for as one piece: a rank's part, or a node's."""
        layout = request.layout
        rank, node = _per_rank(layout, site), sets.per_node(layout, site)
        if node and (request.recipe.gpu_visibility == "node" or _takes_whole_nodes(layout, site, node)):
            return node
        if size := rank or node:
            return size
        raise ValueError(self.refusal(layout, site))


def _per_rank(layout: Layout, site: Site) -> sets.Size | None:
    size = sets.smallest_even(layout, site)
    return size if size and size.ranks == 1 else None


def _takes_whole_nodes(layout: Layout, site: Site, size: sets.Size) -> bool:
    """Then Flux has nothing to pick, and the wrapper can follow the plan exactly."""
    return all(size.cores == len(site.nodes[run.nodes[0]].usable_cores) for run in layout.runs)


def _resources(layout: Layout, site: Site, size: sets.Size) -> list[str]:
    nodes = len(layout.counts)
    if _takes_whole_nodes(layout, site, size):
        return [f"--nodes={nodes}", f"--tasks-per-node={size.ranks}", "--exclusive"]
    if size.ranks > 1:
        gpus = [f"--gpus-per-node={size.gpus}"] if size.gpus else []
        return [f"--nodes={nodes}", f"--tasks-per-node={size.ranks}", f"--cores={nodes * size.cores}", *gpus]
    return [
        # With --nodes, Flux would reserve the fullest node's share on each of them.
        *([f"--nodes={nodes}"] if len(set(layout.counts)) == 1 else []),
        f"--ntasks={layout.size}",
        f"--cores-per-task={size.cores}",
        *([f"--gpus-per-task={size.gpus}"] if size.gpus else []),
    ]


def _one_broker_a_node(batch_system: str, site: Site) -> Call:
    """Unbound, since a broker finds only the cores and GPUs that are open to it."""
    nodes = len(site.nodes)
    if batch_system == "slurm":
        return one_per_node(site, list(site.nodes), (), "flux", ["--mpi=pmi2"])
    if batch_system == "lsf":
        whole_nodes = ("-n", str(nodes), "-r", "1", "-a", "1", "-c", "ALL_CPUS", "-g", "ALL_GPUS")
        return Call(
            ("jsrun", *whole_nodes, "-b", "none", "--smpiargs=-disable_gpu_hooks"), unset=BREAKS_JSRUN
        )
    if batch_system == "pbs":
        return Call(("mpiexec", "-n", str(nodes), "--ppn", "1", "--cpu-bind", "none"))
    return Call(())


def _connect(directory: str) -> list[str]:
    """Under LSF the caller is on a launch node, where there is no broker."""
    return [
        f"read -r _ens_broker _ens_socket <{quote(f'{directory}/{_ADDRESS}')} || exit",
        "read -r _ens_host </proc/sys/kernel/hostname",
        'export FLUX_URI="ssh://$_ens_broker$_ens_socket"',
        '[[ $_ens_host != "$_ens_broker" ]] || FLUX_URI=local://$_ens_socket',
    ]
