"""Reads from Snakemake's jobs and rules what its interface for executors does not tell."""

import inspect
import re
from typing import Any

from snakemake.io import is_flagged

Job = Any
"""One of Snakemake's jobs or groups of jobs."""

UNKNOWN = "<TBD>"
"""Snakemake's stand-in for a value that it can work out only later, or only on the node."""
_GUESSED_MEMORY = re.compile(r"(min\()?max\(2\*input\.size_mb, 1000\)(, 8000\))?")
_PLAIN_PATH = re.compile(r"""(['"]?)(/[\w./-]*)\1""")
_OF_THE_JOB = {
    "input", "output", "params", "wildcards", "threads", "resources", "log", "jobid", "rule", "bench_iteration",
}  # fmt: skip
_OF_THE_FORMATTER = {"self", "string", "stepout"}


def members(job: Job) -> list[Job]:
    return list(job.jobs) if job.is_group() else [job]


def title(job: Job) -> str:
    return f"group {job.groupid}" if job.is_group() else f"rule {job.name}"


def has_guessed_memory(job: Job) -> bool:
    """Returns whether its `mem_mb` is only what Snakemake makes up for a rule without one."""
    return all(_GUESSED_MEMORY.fullmatch(_expression(each.rule, "mem_mb")) for each in members(job))


def tmpdir(job: Job) -> str | None:
    """Returns its `tmpdir`: empty for the node's own, and None if only a Snakemake on the node can tell."""
    if (value := job.resources.get("tmpdir", "")) != UNKNOWN:
        return str(value)
    expression = _expression(job.rule, "tmpdir")
    if path := _PLAIN_PATH.fullmatch(expression):
        return path[2]
    return "" if expression == "system_tmpdir" else None


def _expression(rule: Any, name: str) -> str:
    """Returns the text from which a default resource's function was made; nothing for any other resource."""
    resource = rule.resources.get(name)
    function = getattr(resource, "_evaluator", resource)
    if not inspect.isfunction(function):
        return ""
    known = inspect.getclosurevars(inspect.unwrap(function)).nonlocals
    return str(known.get("value", known.get("val", "")))


def shell_text(job: Job) -> str:
    """Returns the command of a `shell` rule, and nothing for any other job."""
    if job.is_group() or not job.is_shell:
        return ""
    # A rule from a module sees that module's `config` and variables, which `job.shellcmd` does not.
    visible = job.rule.run_func.__globals__
    own = {name: visible[name] for name in visible.keys() - _OF_THE_JOB - _OF_THE_FORMATTER}
    return str(job.format_wildcards(job.rule.shellcmd, **own))


def deployments(job: Job) -> set[str]:
    """Returns the ways in which a job that is no group gets its software in this run."""
    rule = job.rule
    has = {"CONDA": rule.conda_env, "APPTAINER": rule.container_img, "ENV_MODULES": rule.env_modules}
    methods = job.dag.workflow.deployment_settings.deployment_method
    used = {method.name for method in methods if has.get(method.name, True)}
    return {"ENV_MODULES"} if "ENV_MODULES" in used else used


def is_plain(job: Job, text: str) -> bool:
    """Returns whether all that Snakemake would do on the node is to run this `shell_text`."""
    if not text or UNKNOWN in text:
        return False
    workflow = job.dag.workflow
    return not (
        job.is_shadow
        or job.benchmark is not None
        or deployments(job)
        or tmpdir(job) is None
        or workflow.remote_execution_settings.precommand
        or (workflow.workflow_settings.cache is not None and getattr(job.rule, "cache", True))
        or any(file.is_storage for file in (*job.input, *job.output, *job.log))
        or any(is_flagged(file, "update") for file in job.output)
    )
