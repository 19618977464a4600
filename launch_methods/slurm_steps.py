"""Defines what every step in a Slurm job is given, whether srun is called by Ensemble or by another launcher."""

from collections.abc import Iterable, Sequence

from launch_methods.base import BASH, Gres, LauncherCall, Site, workers_name
from launch_methods.rank_variables import name_of
from resource_configs.own_options import value_of

# srun reads these as options. They describe the user's job or an outer step, never our step.
INHERITED_OPTIONS = (
    "SLURM_CPU_BIND", "SLURM_CPU_BIND_LIST", "SLURM_CPU_BIND_TYPE", "SLURM_CPUS_PER_GPU",
    "SLURM_CPUS_PER_TASK", "SLURM_DISTRIBUTION", "SLURM_EXACT", "SLURM_EXCLUSIVE", "SLURM_EXPORT_ENV",
    "SLURM_GPU_BIND", "SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_SOCKET", "SLURM_GPUS_PER_TASK",
    "SLURM_GRES", "SLURM_HINT", "SLURM_HOSTFILE", "SLURM_LABELIO", "SLURM_MEM_BIND", "SLURM_MEM_PER_CPU",
    "SLURM_MEM_PER_GPU", "SLURM_MEM_PER_NODE", "SLURM_NPROCS", "SLURM_NTASKS", "SLURM_NTASKS_PER_CORE",
    "SLURM_NTASKS_PER_GPU", "SLURM_NTASKS_PER_NODE", "SLURM_NTASKS_PER_SOCKET", "SLURM_TRES_BIND",
    "SLURM_TRES_PER_TASK", "SRUN_CPUS_PER_TASK", "SRUN_EXPORT_ENV",
)  # fmt: skip

# The step may use all that the job has on its nodes and reserves none of it: the wrapper divides it.
_SHARE_THE_JOB = ("--overlap", "--mem=0", "--cpu-bind=none")
_AS_VARIABLES = {
    "--overlap": "SLURM_OVERLAP",
    "--mem": "SLURM_MEM_PER_NODE",
    "--mem-per-cpu": "SLURM_MEM_PER_CPU",
    "--cpu-bind": "SLURM_CPU_BIND",
    "--gres": "SLURM_GRES",
    "--gpus-per-node": "SLURM_GPUS_PER_NODE",
}


def step_options(site: Site, nodes: Iterable[str]) -> list[str]:
    """Returns the options of a step on these nodes that holds all that the job has there."""
    # A step that names no GPUs copies the job's request, which may be one for each task, or none at all.
    if not site.gres:
        return list(_SHARE_THE_JOB)
    gres = common_gres(site.gres.get(node, ()) for node in nodes)
    listed = ",".join(f"{name}:{count}" for name, count in gres)
    return [*_SHARE_THE_JOB, f"--gres={listed or 'none'}"]


def step_variables(site: Site, nodes: Iterable[str]) -> dict[str, str]:
    """Returns `step_options` as variables, for a launcher that starts its daemons with srun."""
    return {
        variable: value or "1"
        for word in site.own_options(*step_options(site, nodes))
        for name, variable in _AS_VARIABLES.items()
        if (value := value_of(word, name)) is not None
    }


def common_gres(of_nodes: Iterable[Gres]) -> Gres:
    """Returns the most that one step can ask for on all of these nodes, since it asks the same of each."""
    kinds = [dict(gres) for gres in dict.fromkeys(of_nodes)]
    gpu_types = [[name for name in kind if name.startswith("gpu:")] for kind in kinds]
    if all(len(types) <= 1 for types in gpu_types) and len(set(map(tuple, gpu_types))) > 1:
        # Only a node with GPUs of several types needs them named.
        for kind, types in zip(kinds, gpu_types, strict=True):
            if types:
                kind["gpu"] = kind.pop(types[0])
    least = ((name, min(kind.get(name, 0) for kind in kinds)) for name in kinds[0])
    return tuple((name, count) for name, count in least if count)


def one_per_node(
    site: Site, nodes: Sequence[str], command: Sequence[str], name: str, options: Sequence[str]
) -> LauncherCall:
    """Returns a step beside all others, with one process on each of `nodes`, that outlives the loss of any."""
    # In a file, since Linux limits the length of one argument.
    files = {}
    if len(nodes) < len(site.nodes) or site.left_out:
        files[f"{site.shared}/{workers_name(site, nodes)}.hosts"] = "".join(f"{node}\n" for node in nodes)
    own = site.own_options(
        *step_options(site, nodes),
        *("--export=ALL", "--no-kill", "--kill-on-bad-exit=0", "--wait=0"),
        *(f"--nodelist=./{file.rpartition('/')[2]}" for file in files),
        *(f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", "--ntasks-per-node=1"),
        *options,
        f"--job-name={name}",
    )
    # Where a site sets OOMKillStep, one task's lack of memory would end the whole step, on all nodes.
    return LauncherCall(("srun", *own, *command), {"SLURM_OOM_KILL_STEP": "0"}, INHERITED_OPTIONS, files)


def slurm_workers(site: Site, command: Sequence[str], nodes: Sequence[str]) -> LauncherCall:
    """Returns the step of the workers. It runs in the shared directory."""
    named = (BASH, "-c", f'{name_of("node")}=$SLURMD_NODENAME exec "$@"', "worker", *command)
    # A Slingshot card serves only three steps that use it, and workers talk over TCP.
    network = ["--network=no_vni"] if site.settings.network == "slingshot" else []
    return one_per_node(site, nodes, named, "workers", ["--mpi=none", *network])
