"""Renders the wrapper's lines that keep the MPICH of HPE Cray machines from aborting over a task's placement."""

from collections.abc import Sequence

from launch_methods.base import LaunchMethod, Site
from launch_methods.layout import NodeRun
from resource_configs.topology import Topology

NIC_POLICY = "MPICH_OFI_NIC_POLICY"

WITHOUT_GPUS = {"MPIR_CVAR_ENABLE_GPU": "0"}
"""For a task that sees no Intel GPU, where an MPICH that was built for them would fail in MPI_Init."""


def nic_policy(method: LaunchMethod, runs: Sequence[NodeRun], site: Site) -> list[str]:
    """Returns the lines that give all ranks a way to pick their network card that suits the layout."""
    if site.settings.network != "slingshot":
        return []
    if not any(_may_span(method, run, site.nodes[run.nodes[0]]) for run in runs):
        return []
    return [
        "# Under the policy NUMA, which sites' modules set, Cray MPICH aborts a rank in several NUMA domains.",
        f"[[ ${{{NIC_POLICY}:-NUMA}} != NUMA ]] || export {NIC_POLICY}=BLOCK",
    ]


def _may_span(method: LaunchMethod, run: NodeRun, node: Topology) -> bool:
    """Returns whether a rank of the run has cores in several NUMA domains, or the launcher may give it such."""
    core_of = {cpu: core for core in node.cores for cpu in core.cpus}
    for slot in run.slots:
        cores = {core_of[cpu] for cpu in slot.cpus}
        if len(cores if method.picks_cores else {core.numa for core in cores}) > 1:
            return True
    return False
