"""Defines the error for a file or description that cannot be used, and helps with misspelt names."""

from collections.abc import Iterable

_MOST_NAMES_LISTED = 16
# Our keys, with what Slurm, PBS, Parsl, HyperQueue and others call them. The first that is known is offered.
_ALSO_CALLED = {
    "environment": "env envs env_vars environ export",
    "project": "account allocation bank",
    "queue": "partition",
    "walltime": "time time_limit timelimit runtime wall_clock duration timeout",
    "timeout": "time time_limit timelimit walltime",
    "duration": "time_request runtime",
    "nodes": "nnodes num_nodes nodes_per_block workers_per_alloc",
    "cpus": "cores ncpus ntasks max_workers",
    "gpus": "gres ngpus available_accelerators",
    "memory": "mem",
    "smt": "threads_per_core",
    "setup": "worker_init modules worker_start_cmd",
    "batch_options": "scheduler_options sbatch directives qos constraint reservation exclusive",
    "launch_method": "launcher",
    "resource": "machine cluster system",
    "ranks": "ntasks np nprocs num_ranks processes",
    "ranks_per_node": "ntasks_per_node tasks_per_node ppn",
    "cores_per_rank": "cpus_per_task cores_per_task cores_per_worker cpus cores",
    "gpus_per_rank": "gpus_per_task gpus gpu gres",
    "mem_per_process": "mem memory mem_per_cpu",
    "command": "cmd run script program",
    "arguments": "args argv",
    "pre_exec": "modules setup worker_init",
    "retries": "max_retries crash_limit",
    "sandbox": "cwd chdir workdir working_dir",
    "stdout": "output",
    "stderr": "error",
    "sweep": "array each_line matrix",
    "name": "job_name",
}


class ConfigError(Exception):
    """A file or a description cannot be used.

    The message is for the user: it has the place, the cause and the remedy.
    """


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the known name nearest to `name`, or else lists the choices."""
    by_lower = {choice.lower(): choice for choice in known}
    wanted = name.lower()
    for key, others in _ALSO_CALLED.items():
        if key in by_lower and wanted.lstrip("-").replace("-", "_") in others.split():
            return f"Did you mean '{by_lower[key]}'?"
    containing = sorted((choice for choice in by_lower if len(wanted) > 2 and wanted in choice), key=len)
    from difflib import get_close_matches  # Only a mistake needs it.

    nearest = get_close_matches(wanted, by_lower, n=1, cutoff=0.75) or containing
    if nearest := nearest or get_close_matches(wanted, by_lower, n=1, cutoff=0.6):
        return f"Did you mean '{by_lower[nearest[0]]}'?"
    choices = list(by_lower.values())
    more = ", ..." if len(choices) > _MOST_NAMES_LISTED else ""
    return f"Choose from: {', '.join(choices[:_MOST_NAMES_LISTED])}{more}." if choices else "There are none."
