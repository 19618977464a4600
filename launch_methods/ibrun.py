"""Starts ranks with TACC's ibrun, a script that calls the launcher of whichever MPI is loaded."""

from collections.abc import Sequence

from launch_methods.base import BASH, LauncherCall, LaunchMethod, LaunchRequest, Site, Verdict
from launch_methods.layout import Layout
from launch_methods.mpirun import FORGET_NODE_VARIABLES, HYDRA_UNBOUND, YIELD, OpenMpi
from launch_methods.shell import join, quote
from launch_methods.slurm_steps import INHERITED_OPTIONS, slurm_workers, step_variables

# Of Open MPI, of Hydra (Intel MPI, MVAPICH 3), of MVAPICH2's mpirun_rsh, and of PMIx. Slurm's comes last,
# since under a launcher whose daemons srun has started it numbers the nodes.
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "MV2_COMM_WORLD_RANK", "PMIX_RANK", "SLURM_PROCID")

_SETTINGS = {
    # Otherwise it prints its progress among the task's output, and keeps each host file in ~/.slurm.
    "IBRUN_QUIET": "1",
    "TACC_DELETE_FILES": "1",
    # The wrapper pins the ranks, so neither the launcher nor `task_affinity` does.
    **HYDRA_UNBOUND,
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


class Ibrun(LaunchMethod):
    """Chooses a task's nodes by an offset into ibrun's list of hosts.

    ibrun lists each of the job's nodes `IBRUN_TASKS_PER_NODE` times, and takes `-n` entries from `-o` on.
    """

    name = "ibrun"
    program = "ibrun"
    rank_variable = "_ens_ibrun_rank"
    started_by_slurm = True
    ordered_nodes = True
    consecutive_nodes = True
    # As for Hydra, which is what most of TACC's MPIs use.
    abort = "kill -KILL $$"
    may_let_ranks_wait = True

    def call(self, request: LaunchRequest, site: Site) -> LauncherCall:
        layout = request.layout
        names, each = layout.node_names, max(layout.counts)
        env = step_variables(site, names) | _SETTINGS | {"IBRUN_TASKS_PER_NODE": str(each)}
        if not site.settings.pin:
            env |= YIELD
        position, listed = site.positions[names[0]], len(site.nodes)
        if site.left_out:
            # The job's own list has nodes that the layout does not count, so ibrun gets another.
            env |= dict.fromkeys(("SLURM_NODELIST", "SLURM_JOB_NODELIST"), ",".join(names))
            position, listed = 0, len(names)
        # Open MPI starts no more ranks on a node than this allows, whatever host file ibrun gives it.
        env["SLURM_TASKS_PER_NODE"] = f"{each}(x{listed})"
        offset = position * each + each - layout.counts[0]
        own = site.own_options(("-n", str(layout.size)), ("-o", str(offset)))
        # By a relative path, since not all of the launchers behind ibrun keep a word with blanks whole.
        argv = [*self.head(site), *own, BASH, f"./{request.uid}.ibrun.sh"]
        enter = f"cd -- {quote(request.directory or request.sandbox)} || exit"
        # `MY_NSLOTS` would take the place of the length of the host list.
        unset = (*INHERITED_OPTIONS, *_RANK_VARIABLES, "MY_NSLOTS")
        files = {request.file("ibrun.sh"): self._first_script(request)}
        return LauncherCall(argv, env, unset, files, before=[FORGET_NODE_VARIABLES, enter])

    def _first_script(self, request: LaunchRequest) -> str:
        """Returns the script that finds a rank's number, whichever launcher gave it, and goes on to the wrapper."""
        first_set = "".join(f"${{{name}-" for name in _RANK_VARIABLES) + "}" * len(_RANK_VARIABLES)
        return f"#!/bin/bash\n{self.rank_variable}={first_set} \\\n    exec {join(request.rank_command)}\n"

    def refusal(self, layout: Layout, site: Site) -> str | None:
        positions, counts = [site.positions[node] for node in layout.node_names], layout.counts
        in_a_row = positions == list(range(positions[0], positions[0] + len(positions)))
        if in_a_row and set(counts[1:-1]) <= {max(counts)}:
            return None
        return (
            "ibrun needs nodes that follow each other in the job's list, with the same number of ranks on all "
            "but the first and the last. Set ranks_per_node to a number that every node can hold."
        )

    def workers(self, site: Site, command: Sequence[str], nodes: Sequence[str]) -> LauncherCall | None:
        return slurm_workers(site, command, nodes)

    def verdict(self, stderr: str) -> Verdict | None:
        # Of the launchers behind ibrun, only Open MPI's says which rank ended the task.
        return OpenMpi().verdict(stderr)
