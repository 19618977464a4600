"""Prepares the environment that a job starts from: the user's, without what describes an outer launch."""

import os
import re

from ensemble.model.job import MIRROR_VARIABLES

# With these a task would take itself for a rank of the launch that started the client, as in
# `srun ensemble run`. Each pattern counts only beside its first name, since users set some of its names too.
_OF_A_RANK = {
    "PMIX_RANK": r"PMIX_(?!MCA_|INSTALL_PREFIX).*",
    "PMI_RANK": r"PMI_(RANK|SIZE|FD|ID|JOBID|LOCAL_.*|UNIVERSE_SIZE|(CONTROL_)?PORT|SHARED_SECRET|SPAWNED)",
    "OMPI_COMM_WORLD_RANK": r"OMPI_(?!MCA_|ALLOW_|CC|CXX|FC).*|OMPI_MCA_(orte_|ess|pmix|initial_wdir|shmem_).*",
    "MPI_LOCALRANKID": r"MPI_LOCAL.*|HYDI_.*",
    "PALS_RANKID": r"PALS_(AP.*|.*RANKID|LOCAL_SIZE|NODEID|SPOOL_DIR|FD|DEPTH)|SLINGSHOT_(VNIS|SVC_IDS)",
    "SLURM_STEP_ID": (
        r"SLURM_(STEP.*|PMIX.*|SRUN_COMM_.*|LAUNCH_NODE_IPADDR|CPU_BIND.*|PTY_.*)|SLINGSHOT_(VNIS|SVC_IDS)"
    ),
    "FLUX_TASK_RANK": r"FLUX_(TASK_.*|PMI_LIBRARY_PATH|JOB_(ID|ID_PATH|SIZE|NNODES|TMPDIR))",
}
# Exported, they would change how every script of ours runs.
_SHELL_OPTIONS = ("SHELLOPTS", "BASHOPTS")


def inherited_environment() -> dict[str, str]:
    """Returns what every job starts from. Batch systems store a job's environment, and some show it to all."""
    of_ranks = [pattern for name, pattern in _OF_A_RANK.items() if name in os.environ]
    dropped = re.compile("|".join([*of_ranks, *MIRROR_VARIABLES, *_SHELL_OPTIONS]))
    kept = {name: value for name, value in os.environ.items() if not dropped.fullmatch(name)}
    if held := os.environ.get("SLURM_STEP_GPUS"):
        kept["SLURM_JOB_GPUS"] = held  # Ranks that mpirun starts beside the pilot can open only these.
    return kept


def outer_rank() -> int:
    """Returns this process's rank in the launch that has started it, or 0 if none has."""
    names = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "FLUX_TASK_RANK", "SLURM_PROCID"]
    rank = next(filter(None, map(os.environ.get, names)), "0")
    return int(rank) if rank.isdecimal() else 0


def umask() -> str:
    """Returns this process's umask in octal digits."""
    mask = os.umask(0o077)  # It can be read only by setting it.
    os.umask(mask)
    return f"{mask:04o}"
