"""Prepares the environment that a job starts from: the user's, without what describes an outer launch."""

import os
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from ensemble.model.job import MIRROR_VARIABLES
from resource_configs.regexes import regex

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
_SETUP_VARIABLE = "_ENS_SETUP"
# Launchers and MPI libraries take these for an allocation, whichever system they are from.
_JOB_VARIABLES = regex(
    r"SLURM_(JOB|STEP|NODE|NNODES|TASK|NTASKS|NPROCS|PROCID|LOCALID).*"
    r"|LSB_(?!DEFAULT).*|LS_JOBPID|CSM_ALLOCATION_ID|JSM_NAMESPACE_.*"
    r"|PBS_(JOB.*|NODE.*|O_.*|ARRAY.*|ENVIRONMENT|QUEUE|TASKNUM|MOMPORT)"
    r"|FLUX_(URI|JOB_.*|TASK_.*|KVS_NAMESPACE|ENCLOSING_ID|PROXY_REMOTE)"
)
_JOB_IDS = ("SLURM_JOB_ID", "LSB_JOBID", "PBS_JOBID")
# A system sets these only for a job with GPUs, so one without would keep the outer job's.
_HELD_GPUS = regex(r"\w+_VISIBLE_DEVICES(_ORIG|[0-9]+)?|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK")
_TEMPORARY = regex("TMP|TEMP|SCRATCH")


def inherited_environment(setup: Sequence[str] | None = None) -> dict[str, str]:
    """Returns what every job starts from. Batch systems store a job's environment, and some show it to all.

    `setup` is that of the new job. A pilot whose own job has had other lines leaves out what those have changed.
    """
    source = os.environ if setup is None else _before_other_setup(setup) or os.environ
    of_ranks = [pattern for name, pattern in _OF_A_RANK.items() if name in source]
    dropped = re.compile("|".join([*of_ranks, *MIRROR_VARIABLES, *_SHELL_OPTIONS, _SETUP_VARIABLE]))
    kept = {name: value for name, value in source.items() if not dropped.fullmatch(name)}
    if held := source.get("SLURM_STEP_GPUS"):
        kept["SLURM_JOB_GPUS"] = held  # Ranks that mpirun starts beside the pilot can open only these.
    return kept


def setup_note(setup: Sequence[str]) -> str:
    """Returns the line by which a batch script tells the pilot, its child, that it has run this `setup`."""
    return f"export {_SETUP_VARIABLE}=$$:{_checksum(setup)}"


def _before_other_setup(setup: Sequence[str]) -> dict[str, str] | None:
    """Returns the environment with which this pilot's batch script started, if that has run another `setup`."""
    script, _, checksum = os.environ.get(_SETUP_VARIABLE, "").partition(":")
    if script != str(os.getppid()) or checksum == _checksum(setup):
        return None
    # Linux keeps it as it was at the start, so it need not be written anywhere with its secrets.
    try:
        entries = os.fsdecode(Path(f"/proc/{script}/environ").read_bytes()).split("\0")
    except OSError:
        return None
    return dict(entry.partition("=")[::2] for entry in entries if "=" in entry)


def _checksum(setup: Sequence[str]) -> str:
    return f"{zlib.crc32(ascii(tuple(setup)).encode()):08x}"


def without_the_outer_job(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the environment without what a batch job around this process has put there."""
    kept = {name: value for name, value in environment.items() if not _JOB_VARIABLES.fullmatch(name)}
    job = next(filter(None, map(environment.get, _JOB_IDS)), "").partition(".")[0]
    if not (job or "FLUX_URI" in environment):
        return kept  # Then a list of GPUs is the user's own.
    # Sites give each job directories of its own, which end with it.
    names_job = re.compile(rf"/[^:]*(?<![0-9]){re.escape(job)}(?![0-9])[^:]*" if job else "(?!)")
    return {
        name: value
        for name, value in kept.items()
        if not (_HELD_GPUS.fullmatch(name) or (_TEMPORARY.search(name) and names_job.fullmatch(value)))
    }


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
