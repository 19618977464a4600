"""Slurm's srun."""

import re
import signal
from collections.abc import Sequence

from launch_methods.base import BASH, Call, LaunchMethod, Request, Site, Verdict, one_line_a_rank

# srun reads these as options. They describe the user's job or an outer step, never our step.
INHERITED_OPTIONS = (
    "SLURM_CPU_BIND", "SLURM_CPU_BIND_LIST", "SLURM_CPU_BIND_TYPE", "SLURM_CPUS_PER_GPU",
    "SLURM_CPUS_PER_TASK", "SLURM_DISTRIBUTION", "SLURM_EXACT", "SLURM_EXCLUSIVE", "SLURM_EXPORT_ENV",
    "SLURM_GPU_BIND", "SLURM_GPUS", "SLURM_GPUS_PER_SOCKET", "SLURM_GPUS_PER_TASK", "SLURM_HINT",
    "SLURM_HOSTFILE", "SLURM_LABELIO", "SLURM_MEM_BIND", "SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU",
    "SLURM_MEM_PER_NODE", "SLURM_NPROCS", "SLURM_NTASKS", "SLURM_NTASKS_PER_CORE", "SLURM_NTASKS_PER_GPU",
    "SLURM_NTASKS_PER_NODE", "SLURM_NTASKS_PER_SOCKET", "SLURM_TRES_BIND", "SLURM_TRES_PER_TASK",
    "SRUN_CPUS_PER_TASK", "SRUN_EXPORT_ENV",
)  # fmt: skip

# The step may use all that the job has on its nodes and reserves none of it: the wrapper divides it.
_SHARE_THE_JOB = ("--overlap", "--mem=0", "--cpu-bind=none", "--export=ALL")
_SIGNALS = {signal.strsignal(number): number for number in range(1, 32)}
"""By the words in which srun reports them."""


class Srun(LaunchMethod):
    name = "srun"
    program = "srun"
    rank_variable = "SLURM_PROCID"

    def call(self, request: Request, site: Site) -> Call:
        hosts = request.file("hosts")
        argv = [
            *self.head(site),
            *_SHARE_THE_JOB,
            "--kill-on-bad-exit=1",
            "--wait=0",
            "--distribution=arbitrary",
            f"--ntasks={request.layout.size}",
            f"--job-name={request.uid}",
            *([f"--mpi={site.settings.mpi}"] if site.settings.mpi else []),
            *request.rank_command,
        ]
        lines = one_line_a_rank(request.layout)
        # With arbitrary distribution the host file gives the node count; the job's own would contradict it.
        unset = (*INHERITED_OPTIONS, "SLURM_NNODES", "SLURM_JOB_NUM_NODES")
        return Call(argv, env={"SLURM_HOSTFILE": hosts}, unset=unset, files={hosts: lines})

    def workers(self, site: Site, command: Sequence[str]) -> Call | None:
        return slurm_workers(site, command)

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


def one_per_node(nodes: int, command: Sequence[str], mpi: str = "none", name: str = "workers") -> Call:
    """A step beside all others, with one process a node, that outlives the loss of any of them."""
    keep_going = ("--no-kill", "--kill-on-bad-exit=0", "--wait=0")
    size = (f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1")
    argv = ("srun", *_SHARE_THE_JOB, *keep_going, *size, f"--mpi={mpi}", f"--job-name={name}", *command)
    return Call(argv, unset=INHERITED_OPTIONS)


def slurm_workers(site: Site, command: Sequence[str]) -> Call:
    named = (BASH, "-c", 'ENSEMBLE_NODE=$SLURMD_NODENAME exec "$@"', "worker", *command)
    return one_per_node(len(site.nodes), named)
