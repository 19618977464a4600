"""Starts ranks with mpirun, in its three dialects: Open MPI 4, Open MPI 5, and Hydra (MPICH, Intel MPI, MVAPICH)."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from launch_methods.base import (
    BASH,
    LauncherCall,
    LaunchMethod,
    LaunchRequest,
    Site,
    Verdict,
    one_line_a_rank,
    one_rank_a_node,
)
from launch_methods.layout import Layout
from launch_methods.preemption import BLOCK_TERM, CAN_BLOCK_TERM, UNBLOCK_TERM
from launch_methods.shell import quote
from launch_methods.slurm_steps import INHERITED_OPTIONS, slurm_workers, step_variables

# Open MPI splits a host file's path at commas, and version 5 makes a relative path absolute first.
HERE = "/proc/self/cwd"
YIELD = {"OMPI_MCA_mpi_yield_when_idle": "1"}
HYDRA_UNBOUND = {
    "HYDRA_BINDING": "none",
    "I_MPI_PIN": "off",
    "I_MPI_JOB_RESPECT_PROCESS_PLACEMENT": "0",
    "MV2_ENABLE_AFFINITY": "0",
}
_SLURM_GPU_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "ZE_AFFINITY_MASK",
    "SLURM_STEP_GPUS",
)
# Hydra copies this node's variables over those that Slurm sets on each node.
FORGET_NODE_VARIABLES = (
    f"[[ -z ${{SLURM_JOB_ID-}} ]] || unset SLURMD_NODENAME {' '.join(_SLURM_GPU_VARIABLES)}"
)
# Hydra puts these words between srun's options and its proxy, which hands its blocked signals on to the ranks.
_SHIELD_PROXIES = (
    f"[[ ${{HYDRA_LAUNCHER:-${{HYDRA_BOOTSTRAP:-slurm}}}} != slurm ]] || ! {CAN_BLOCK_TERM} || "
    f'export HYDRA_LAUNCHER_EXTRA_ARGS+=" {BLOCK_TERM}"'
)
_UNBLOCKED = f'! {CAN_BLOCK_TERM} || exec {UNBLOCK_TERM} "$@"; exec "$@"'
# Through ssh, Open MPI gives ranks on other nodes only the variables that it is told of. It refuses `-x`
# beside a list of the user's own.
_WITH_ENVIRONMENT = (
    "_ens_with_environment() {",
    "    local name names=()",
    "    [[ ${OMPI_MCA_mca_base_env_list-} ]] || for name in $(compgen -e); do",
    "        case $name in",
    "            OMPI_* | PBS_*NUM | HOST | HOSTNAME | TMPDIR | *_VISIBLE_DEVICES | _ | *PWD | SHLVL) ;;",
    '            *) names+=(-x "$name") ;;',
    "        esac",
    "    done",
    '    exec "$1" "${names[@]}" "${@:2}"',
    "}",
)


class _Mpirun(LaunchMethod):
    name = "mpirun"
    program = "mpirun"
    workers_end_together = True
    started_by_slurm = takes_guard = True

    def workers(self, site: Site, command: Sequence[str], nodes: Sequence[str]) -> LauncherCall | None:
        # srun's step outlives the loss of a node; mpirun's does not.
        if site.batch_system == "slurm":
            return slurm_workers(site, command, nodes)
        return one_rank_a_node(self, site, command, nodes)


class OpenMpi(_Mpirun):
    """Calls Open MPI's mpirun with a host file of one line for each rank."""

    rank_variable = "OMPI_COMM_WORLD_RANK"
    daemon: ClassVar[tuple[str, str]] = ("OMPI_MCA_orte_launch_agent", "orted")
    """The variable that holds the command of its daemon, and the default."""
    sequential_mapping: ClassVar[Sequence[tuple[str, ...]]] = (
        ("--mca", "rmaps", "seq"),
        ("--oversubscribe",),
    )

    def call(self, request: LaunchRequest, site: Site) -> LauncherCall:
        # A host file with slot counts does not fix the order of ranks; one line a rank does.
        lines = one_line_a_rank(request.layout)
        own = site.own_options(
            ("--bind-to", "none"),
            *self.sequential_mapping,
            ("--hostfile", f"{HERE}/{request.uid}.hosts"),
            ("-n", str(request.layout.size)),
        )
        argv = [*self.head(site), *own, *request.rank_command]
        # In a Slurm job mpirun starts its daemons with srun. Without these, launches run one after another.
        env = step_variables(site, request.layout.node_names)
        # Open MPI makes busy ranks yield only if it counts too few slots, which says nothing of our layout.
        if not site.settings.pin:
            env |= YIELD
        enter = f"cd -- {quote(request.directory or request.sandbox)} || exit"
        call = LauncherCall(argv, env, INHERITED_OPTIONS, {request.file("hosts"): lines}, before=[enter])
        if request.is_guarded:
            name, default = self.daemon
            shield = f'! {CAN_BLOCK_TERM} || export {name}="{BLOCK_TERM} ${{{name}:-{default}}}"'
            return replace(call, before=[enter, shield])
        if site.batch_system in ("slurm", "local"):
            return call
        return replace(call, before=[enter, *_WITH_ENVIRONMENT], runner="_ens_with_environment")

    def verdict(self, stderr: str) -> Verdict | None:
        if match := re.search(
            r"process rank (\d+) with PID \d+ on node \S+ exited on\s+signal (\d+)", stderr
        ):
            return Verdict(int(match[1]), int(match[2]))
        if match := re.search(r"Process name: \[\S+,(\d+)\]|due to process rank (\d+) with PID", stderr):
            return Verdict(int(match[1] or match[2]), unfinalized="exiting improperly" in stderr)
        return None


class OpenMpi5(OpenMpi):
    daemon = ("PRTE_MCA_prte_launch_agent", "prted")
    sequential_mapping = (("--map-by", "seq:oversubscribe"),)


class Hydra(_Mpirun):
    """Calls Hydra's mpirun with a host file that gives each node's number of ranks."""

    rank_variable = "PMI_RANK"
    # Under Slurm, Hydra silently hands its rank counts to the hosts in Slurm's order, not the file's.
    ordered_nodes = True
    # Hydra lets the others wait in MPI_Init for a rank that has exited, but not for one that was killed.
    abort = "kill -KILL $$"
    # Even then it stops only the nodes that it has heard from so far.
    may_let_ranks_wait = True

    def call(self, request: LaunchRequest, site: Site) -> LauncherCall:
        lines = "".join(f"{node}:{len(slots)}\n" for node, slots in request.layout.nodes())
        own = site.own_options(("-f", request.file("hosts")), ("-n", str(request.layout.size)))
        command, before = request.rank_command, [FORGET_NODE_VARIABLES]
        if request.is_guarded:
            command, before = (BASH, "-c", _UNBLOCKED, "rank", *command), [*before, _SHIELD_PROXIES]
        argv = [*self.head(site), *own, *command]
        env = step_variables(site, request.layout.node_names) | HYDRA_UNBOUND
        return LauncherCall(argv, env, INHERITED_OPTIONS, {request.file("hosts"): lines}, before=before)

    def refusal(self, layout: Layout, site: Site) -> str | None:
        order = [site.positions[node] for node, _ in layout.nodes()]
        if order == sorted(order):
            return None
        return "Hydra numbers ranks in the batch system's order of nodes. Use launch_method srun."


def on_one_node(method: LaunchMethod) -> LaunchMethod:
    """Returns the same mpirun, told to start all ranks where it runs, and to ask no batch system for anything."""
    # Both prefixes: Open MPI 5 has moved these settings to PRRTE.
    no_batch_system = {
        f"{prefix}_MCA_{part}": "^slurm,lsf,tm,pbs,alps"
        for prefix in ("OMPI", "PRTE")
        for part in ("ras", "plm")
    }

    class OnOneNode(LaunchMethod):
        name = "mpirun"
        program = method.program
        rank_variable = method.rank_variable
        abort = method.abort
        takes_guard = True

        def call(self, request: LaunchRequest, site: Site) -> LauncherCall:
            size = str(request.layout.size)
            if isinstance(method, Hydra):
                options, env = ["-launcher", "fork", "-rmk", "user", "-hosts", "localhost"], HYDRA_UNBOUND
            else:
                options = ["--bind-to", "none", "--oversubscribe", "--host", f"localhost:{size}"]
                env = no_batch_system | ({} if site.settings.pin else YIELD)
            return LauncherCall([*self.head(site), *options, "-n", size, *request.rank_command], env)

        def verdict(self, stderr: str) -> Verdict | None:
            return method.verdict(stderr)

    return OnOneNode()


def dialect(version: str) -> LaunchMethod | None:
    """Returns the method for a launcher that printed `version` when it was asked for `--version`."""
    if match := re.search(r"\((?:Open MPI|OpenRTE)\) (\d+)", version):
        return OpenMpi5() if int(match[1]) >= 5 else OpenMpi()
    if re.search(r"HYDRA|Intel\(R\) MPI", version):
        return Hydra()
    return None
