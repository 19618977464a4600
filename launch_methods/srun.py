"""Starts ranks with Slurm's srun."""

import re
import signal
from collections.abc import Sequence

from launch_methods.base import LauncherCall, LaunchMethod, LaunchRequest, Site, Verdict, one_line_a_rank
from launch_methods.slurm_steps import INHERITED_OPTIONS, slurm_workers, step_options

_SIGNALS = {signal.strsignal(number): number for number in range(1, 32)}
"""By the words in which srun reports them."""


class Srun(LaunchMethod):
    """Runs each task as a step that overlaps all others, with a host file that names each rank's node."""

    name = "srun"
    program = "srun"
    rank_variable = "SLURM_PROCID"
    started_by_slurm = True
    takes_guard = outlives_notice = True

    def call(self, request: LaunchRequest, site: Site) -> LauncherCall:
        hosts = request.file("hosts")
        own = site.own_options(
            *step_options(site, request.layout.node_names),
            *("--export=ALL", "--kill-on-bad-exit=1", "--wait=0", "--distribution=arbitrary"),
            f"--ntasks={request.layout.size}",
            f"--job-name={request.uid}",
            *([f"--mpi={site.settings.mpi}"] if site.settings.mpi else []),
        )
        argv = [*self.head(site), *own, *request.rank_command]
        lines = one_line_a_rank(request.layout)
        # With arbitrary distribution the host file gives the node count; the job's own would contradict it.
        unset = (*INHERITED_OPTIONS, "SLURM_NNODES", "SLURM_JOB_NUM_NODES")
        return LauncherCall(argv, env={"SLURM_HOSTFILE": hosts}, unset=unset, files={hosts: lines})

    def workers(self, site: Site, command: Sequence[str], nodes: Sequence[str]) -> LauncherCall | None:
        return slurm_workers(site, command, nodes)

    def verdict(self, stderr: str) -> Verdict | None:
        if "Node failure" in stderr or "launch failed" in stderr:
            return None
        # Slurm's PMIx plugin kills the other ranks itself, so srun names only those.
        if left := re.search(r"Error handler invoked: status = -\d+, source = \[\S+:(\d+)\]", stderr):
            first = re.search(
                rf"srun: error: \S+ task {left[1]}: (.*?)(?: \(core dumped\))?$", stderr, re.MULTILINE
            )
            number = _SIGNALS.get(first[1]) if first else None
            return Verdict(int(left[1]), number, unfinalized=first is None)
        for rank, words in re.findall(
            r"srun: error: \S+ tasks? (\d+)\S*: (.*?)(?: \(core dumped\))?$", stderr, re.MULTILINE
        ):
            if words in _SIGNALS or words.startswith("Exited with"):
                return Verdict(int(rank), _SIGNALS.get(words))
        return None
