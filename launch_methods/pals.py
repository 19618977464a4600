"""Starts ranks with the mpiexec of Cray's Parallel Application Launch Service."""

from collections.abc import Sequence
from dataclasses import replace

from launch_methods.base import LauncherCall, LaunchMethod, LaunchRequest, Site, one_rank_a_node
from launch_methods.layout import Layout

# mpiexec makes each rank's TMPDIR below this one. Below PBS's, the path is too long for a Unix socket, and
# Python's multiprocessing fails. A directory of the user's own choice stays.
_SHORT_TMPDIR = "[[ ${TMPDIR-} != */pbs.[0-9]* ]] || export TMPDIR=/tmp"


class Pals(LaunchMethod):
    """Calls PALS's mpiexec, which puts the same number of ranks on every node but the last."""

    name = "pals"
    program = "mpiexec"
    rank_variable = "PALS_RANKID"
    uniform_nodes = True
    may_let_ranks_wait = True

    def call(self, request: LaunchRequest, site: Site) -> LauncherCall:
        layout, hosts = request.layout, request.file("hosts")
        own = site.own_options(
            ("-n", str(layout.size)),
            ("--ppn", str(len(layout.runs[0].slots))),
            ("--hostfile", hosts),
            ("--cpu-bind", "none"),
        )
        argv = [*self.head(site), *own, *request.rank_command]
        return LauncherCall(
            argv, files={hosts: "".join(f"{node}\n" for node, _ in layout.nodes())}, before=[_SHORT_TMPDIR]
        )

    def refusal(self, layout: Layout, site: Site) -> str | None:
        *full, last = layout.counts
        if all(count == full[0] and count >= last for count in full):
            return None
        return (
            "PALS starts the same number of ranks on every node, or fewer on the last, and these ranks need "
            f"between {min(*full, last)} and {max(*full, last)} per node. "
            "Set ranks_per_node to a number that every node can hold."
        )

    def workers(self, site: Site, command: Sequence[str], nodes: Sequence[str]) -> LauncherCall | None:
        call = one_rank_a_node(self, site, command, nodes)
        # A Slingshot card serves only three launches that use it, and workers talk over TCP.
        network = ["--no-vni"] if site.settings.network == "slingshot" else []
        own = site.own_options("--no-abort-on-failure", *network)
        return replace(call, argv=[call.argv[0], *own, *call.argv[1:]])
