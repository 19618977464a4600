"""Starts ranks without a launcher, as plain processes on one node with no MPI between them."""

from collections.abc import Sequence

from launch_methods import options
from launch_methods.base import BASH, LauncherCall, LaunchMethod, LaunchRequest, Site
from launch_methods.layout import Layout
from launch_methods.rank_variables import name_of
from launch_methods.shell import join
from launch_methods.slurm_steps import slurm_workers

_LOOP = """\
#!/bin/bash
# Starts the ranks, and ends with the first that fails. On TERM, they get their time to end.
{reset}
trap 'wait; exit 143' TERM
for ((rank = 0; rank < {size}; rank++)); do
    {variable}=$rank {command} &
done
for ((rank = 0; rank < {size}; rank++)); do
    wait -n || exit
done
"""


class Fork(LaunchMethod):
    """Runs a single rank's wrapper itself, and several ranks from a loop in bash."""

    name = "fork"
    program = BASH
    rank_variable = "ENSEMBLE_FORK_RANK"
    single_node = takes_guard = True

    def call(self, request: LaunchRequest, site: Site) -> LauncherCall:
        if request.layout.size == 1:
            return LauncherCall(request.rank_command)
        loop = _LOOP.format(
            reset=options.RESET,
            variable=self.rank_variable,
            size=request.layout.size,
            command=join(request.rank_command),
        )
        return LauncherCall((BASH, request.file("fork.sh")), files={request.file("fork.sh"): loop})

    def refusal(self, layout: Layout, site: Site) -> str | None:
        if (nodes := len(layout.counts)) == 1:
            return None
        return (
            f"fork starts ranks on one node, and these need {nodes}. "
            "Use fewer ranks, or a launch_method that crosses nodes, such as srun or mpirun."
        )

    def workers(self, site: Site, command: Sequence[str], nodes: Sequence[str]) -> LauncherCall | None:
        if len(site.nodes) == 1:
            return LauncherCall(command, env={name_of("node"): next(iter(site.nodes))})
        return slurm_workers(site, command, nodes) if site.batch_system == "slurm" else None
