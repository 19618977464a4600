"""Writes the shell text that runs one job on its node: the rule's own command, or a Snakemake for that job."""

import asyncio
from os.path import dirname
from posixpath import basename
from shlex import join, quote

from snakemake.io import is_flagged
from snakemake.shell import shell

from snakemake_executor_plugin_ensemble import latency, rules
from snakemake_executor_plugin_ensemble.demand import Demand
from snakemake_executor_plugin_ensemble.rules import Job

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS", "GOTO_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)  # fmt: skip
_TMPDIR_VARIABLES = ("TMPDIR", "TMP", "TEMPDIR", "TEMP")
"""Snakemake sets both kinds for each command."""
LONGEST_ARGUMENT = 64_000
"""In bytes, and well below what Linux allows."""


def spawned(job: Job, demand: Demand, command: str) -> str:
    """Returns the text that runs the command which starts a Snakemake for the job."""
    return "\n".join([*_start(job, demand, []), command])


def plain(job: Job, demand: Demand, text: str) -> str:
    """Returns the text that runs the rule's command as Snakemake would. The job has to be `rules.is_plain`."""
    for launcher in sorted(demand.launchers, key=len, reverse=True):
        text = text.replace(launcher, basename(launcher))
    program = job.resources.get("shell_exec") or shell.get_executable() or "/bin/sh"
    whole = " ".join([shell._get_process_prefix(program), text, shell._process_suffix]).strip()
    lines = _start(job, demand, [dirname(file) for file in (*job.output, *job.log)])
    for flag, are_folders in (("-f", False), ("-rf", True)):
        if files := [file for file in job.output if bool(is_flagged(file, "directory")) == are_folders]:
            # Ensemble starts a task again that has lost its node or its batch job, and Snakemake never hears of it.
            lines.append(f"((ENSEMBLE_ATTEMPT == 1)) || rm {flag} -- {join(files)}")
    if tmpdir := rules.tmpdir(job):
        lines.append(f"mkdir -p -- {quote(tmpdir)} && export TMPDIR={quote(tmpdir)} || exit")
    else:
        lines.append("[[ -d ${TMPDIR-} && -w $TMPDIR ]] || TMPDIR=/tmp")
    threads = min(job.threads, demand.threads) if demand.is_mpi else job.threads
    variables = [
        *(f'{name}="$TMPDIR"' for name in _TMPDIR_VARIABLES),
        *(f"{name}={threads}" for name in _THREAD_VARIABLES),
    ]
    lines.append(f"export {' '.join(variables)}")
    if len(whole.encode(errors="replace")) < LONGEST_ARGUMENT:
        return "\n".join([*lines, f"exec {join([program, '-c', whole])}"])
    return "\n".join([*lines, f"exec {quote(program)} <(printf %s {quote(whole)})"])


def prepare(job: Job) -> None:
    """Removes a plain job's earlier outputs and makes their folders, as its own Snakemake would."""

    async def clear() -> None:
        await job.check_protected_output()
        await job.remove_existing_output()

    asyncio.run(clear())
    for file in (*job.output, *job.log):
        file.prepare()


def _start(job: Job, demand: Demand, folders: list[str]) -> list[str]:
    """Returns the lines that wait until the node sees the job's input and these folders."""
    inputs = (file for file in job.get_wait_for_files() if not getattr(file, "is_storage", False))
    files = dict.fromkeys(str(path) for path in (*inputs, *folders) if path)
    return [
        *latency.await_on_the_node(files, job.dag.workflow.execution_settings.latency_wait),
        # They would describe the whole batch job, where a rule expects its own.
        f"[[ -z ${{SLURM_JOB_ID-}} ]] || export SLURM_NTASKS={demand.ranks} SLURM_CPUS_PER_TASK={demand.threads}",
    ]
