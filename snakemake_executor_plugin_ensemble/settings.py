"""Declares the `--ensemble-*` options, and tells Snakemake what kind of executor this is."""

import os
from dataclasses import dataclass, field, fields
from typing import Any

from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

_TRAITS = {
    "non_local_exec": True,
    "implies_no_shared_fs": False,
    "job_deploy_sources": False,
    "auto_deploy_default_storage_provider": False,
    "pass_group_args": True,
    # The batch job inherits the variables. In a command, the session would store their values.
    "pass_envvar_declarations_to_cmd": False,
}
common_settings = CommonSettings(
    **{each.name: _TRAITS[each.name] for each in fields(CommonSettings) if each.name in _TRAITS}
)


def _option(metavar: str, text: str, **more: object) -> Any:
    """Returns a field that takes any text, which is checked later as in a resource description."""
    return field(default="", metadata={"metavar": metavar, "help": text, **more})


def _from_here(name: str) -> str:
    """Returns a YAML file's path from the root, since `--directory` changes the current one."""
    return os.path.abspath(os.path.expanduser(name)) if os.path.isfile(os.path.expanduser(name)) else name


_MAY_BE_A_FILE = {"parse_func": _from_here, "unparse_func": str}


@dataclass
class ExecutorSettings(ExecutorSettingsBase):
    """Holds the options. All but `config` and `max_allocations` are keys of a resource description."""

    resource: str = _option(
        "NAME",
        "generic.slurm, a known machine or a machine file. Without it, this computer.",
        **_MAY_BE_A_FILE,
    )
    walltime: str = _option("TIME", "The batch job's time limit: minutes, 01:30:00 or 1h30m.")
    nodes: str = _option("N", "The batch job's nodes. Without it, the job is sized by the rules.")
    cpus: str = _option("N", "The batch job's size in CPUs.")
    gpus: str = _option("N", "The batch job's size in GPUs.")
    project: str = _option("NAME", "The account to charge, in place of the rules' slurm_account.")
    queue: str = _option("NAME", "The queue or partition, in place of the rules' slurm_partition.")
    mpi: str = _option("PLUGIN", "srun's plugin for MPI: pmix for Open MPI, pmi2 for MPICH.")
    launch_method: str = _option("NAME", "Another launcher than the machine's own, such as mpirun.")
    max_jobs: str = _option("N", "How many batch jobs may be queued or running at once.")
    max_allocations: str = _option("N", "How many batch jobs the run may use in all.")
    max_node_hours: str = _option("HOURS", "No batch job is submitted that could take the run over this.")
    new_job: bool = field(default=False, metadata={"help": "Submit a batch job even from inside one."})
    config: str = _option(
        "FILE", "A YAML file with `resource` and `pools`, as in a workflow's file.", **_MAY_BE_A_FILE
    )
