"""Runs a rehearsal: the target machine's layouts and wrappers, with all ranks started on this computer."""

import socket
from collections.abc import Sequence
from dataclasses import replace

from ensemble.exceptions import Refused
from ensemble.launching import launchers
from ensemble.model.shape import RankShape, Shape
from launch_methods import environment
from launch_methods.base import LauncherCall, LaunchMethod, LaunchRequest, RankGrant, Settings, Site, Verdict
from launch_methods.layout import Layout, NodeRun, Slot
from launch_methods.registry import FORK
from launch_methods.shell import join

_MOST_MPI_RANKS = 64
_SHIM = """\
#!/bin/bash
# In a rehearsal this stands between the local launcher and the wrapper, in place of {name}.
export {variable}=${{{own}-0}}
{unset}exec {command}
"""


def stand_in(target: LaunchMethod) -> LaunchMethod:
    """Returns a launch method that starts the ranks here, and renders the wrapper as `target` does.

    Small tasks get this computer's MPI, if it has one.
    """
    try:
        mpi = launchers.find(Settings("mpirun"), [Shape((RankShape(),), mpi=True)], local=True).method
    except Refused:
        mpi = FORK

    class Rehearsed(LaunchMethod):
        """Has the target's variables and limits, but starts all ranks on this computer."""

        name = f"{target.name} (rehearsed)"
        rank_variable = target.rank_variable
        ordered_nodes = target.ordered_nodes
        uniform_nodes = target.uniform_nodes
        consecutive_nodes = target.consecutive_nodes
        abort = mpi.abort

        def call(self, request: LaunchRequest, site: Site) -> LauncherCall:
            size = request.layout.size
            local = mpi if size <= _MOST_MPI_RANKS and size > 1 else FORK
            here = Layout((NodeRun((socket.gethostname(),), (Slot(()),) * size),))
            inner = replace(request, uid=f"{request.uid}.rehearsal", layout=here)
            # This computer's own list of GPUs must not pass for the launcher's.
            gpus = environment.gpu_variable(request.recipe, site)
            shim = _SHIM.format(
                name=target.name,
                variable=target.rank_variable,
                own=local.rank_variable,
                unset=f"unset {gpus}\n" if gpus else "",
                command=join(request.rank_command),
            )
            call = local.call(inner, replace(site, settings=Settings(local.name, pin=False)))
            return replace(call, files={**call.files, inner.file("rank.sh"): shim})

        def grants(self, request: LaunchRequest, site: Site, run: NodeRun) -> Sequence[RankGrant]:
            return target.grants(request, site, run)

        def verdict(self, stderr: str) -> Verdict | None:
            return mpi.verdict(stderr)

    return target if target.single_node else Rehearsed()
