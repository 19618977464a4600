"""mpirun, in its three dialects: Open MPI 4, Open MPI 5, and Hydra (MPICH, Intel MPI, MVAPICH)."""

import re
from collections.abc import Sequence
from typing import ClassVar

from launch_methods.base import Call, LaunchMethod, Request, Site, Verdict
from launch_methods.srun import INHERITED_OPTIONS

# In a Slurm job mpirun starts its daemons with srun. Without this, launches run one after another.
_SLURM_STEP = {"SLURM_OVERLAP": "1", "SLURM_CPU_BIND": "none", "SLURM_MEM_PER_NODE": "0"}


class OpenMpi(LaunchMethod):
    name = "mpirun"
    program = "mpirun"
    rank_variable = "OMPI_COMM_WORLD_RANK"
    sequential_mapping: ClassVar[Sequence[str]] = ("--mca", "rmaps", "seq", "--oversubscribe")

    def call(self, request: Request, site: Site) -> Call:
        # A host file with slot counts does not fix the order of ranks; one line a rank does.
        lines = "".join(f"{node}\n" * len(slots) for node, slots in request.layout.nodes())
        argv = [
            *self.head(site),
            *("--bind-to", "none", *self.sequential_mapping),
            *("--hostfile", f"{request.uid}.hosts", "-n", str(request.layout.size)),
            *request.rank_command,
        ]
        # Open MPI makes busy ranks yield only if it counts too few slots, which says nothing of our layout.
        env = _SLURM_STEP | ({} if site.settings.pin else {"OMPI_MCA_mpi_yield_when_idle": "1"})
        return Call(argv, env=env, unset=INHERITED_OPTIONS, files={request.file("hosts"): lines})

    def verdict(self, stderr: str) -> Verdict | None:
        if match := re.search(
            r"process rank (\d+) with PID \d+ on node \S+ exited on\s+signal (\d+)", stderr
        ):
            return Verdict(int(match[1]), int(match[2]))
        if match := re.search(r"Process name: \[\S+,(\d+)\]|due to process rank (\d+) with PID", stderr):
            return Verdict(int(match[1] or match[2]))
        return None


class OpenMpi5(OpenMpi):
    sequential_mapping = ("--map-by", "seq:oversubscribe")


class Hydra(LaunchMethod):
    name = "mpirun"
    program = "mpirun"
    rank_variable = "PMI_RANK"
    # Under Slurm, Hydra silently hands its rank counts to the hosts in Slurm's order, not the file's.
    ordered_nodes = True
    # Hydra lets the others wait in MPI_Init for a rank that has exited, but not for one that was killed.
    abort = "kill -KILL $$"

    def call(self, request: Request, site: Site) -> Call:
        lines = "".join(f"{node}:{len(slots)}\n" for node, slots in request.layout.nodes())
        argv = [
            *self.head(site),
            *("-f", request.file("hosts"), "-n", str(request.layout.size)),
            *request.rank_command,
        ]
        env = _SLURM_STEP | {
            "HYDRA_BINDING": "none",
            "I_MPI_PIN": "off",
            "I_MPI_JOB_RESPECT_PROCESS_PLACEMENT": "0",
            "MV2_ENABLE_AFFINITY": "0",
        }
        return Call(argv, env=env, unset=INHERITED_OPTIONS, files={request.file("hosts"): lines})


def dialect(version: str) -> LaunchMethod | None:
    """The method for a launcher that printed `version` when it was asked for `--version`."""
    if match := re.search(r"\((?:Open MPI|OpenRTE)\) (\d+)", version):
        return OpenMpi5() if int(match[1]) >= 5 else OpenMpi()
    if re.search(r"HYDRA|Intel\(R\) MPI", version):
        return Hydra()
    return None
