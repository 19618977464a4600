"""No launcher: the ranks are plain processes on one node, with no MPI between them."""

from launch_methods.base import BASH, Call, LaunchMethod, Request, Site
from launch_methods.shell import join

_LOOP = """\
#!/bin/bash
# Starts the ranks, and ends with the first that fails.
for ((rank = 0; rank < {size}; rank++)); do
    ENSEMBLE_FORK_RANK=$rank {command} &
done
for ((rank = 0; rank < {size}; rank++)); do
    wait -n || exit
done
"""


class Fork(LaunchMethod):
    name = "fork"
    program = BASH
    rank_variable = "ENSEMBLE_FORK_RANK"
    single_node = True

    def call(self, request: Request, site: Site) -> Call:
        if request.layout.size == 1:
            return Call(request.rank_command)
        loop = _LOOP.format(size=request.layout.size, command=join(request.rank_command))
        return Call((BASH, request.file("fork.sh")), files={request.file("fork.sh"): loop})
