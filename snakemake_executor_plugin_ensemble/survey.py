"""Looks over the jobs that are still to run, so that the batch job can be sized and checked before the queue."""

from collections import defaultdict
from math import ceil
from typing import Any, NamedTuple

from snakemake.exceptions import RuleException, WorkflowError

from ensemble.exceptions import Refused
from snakemake_executor_plugin_ensemble import demand, rules
from snakemake_executor_plugin_ensemble.demand import Demand
from snakemake_executor_plugin_ensemble.rules import Job

_SAMPLE = 50
"""So many of a rule's jobs stand for all. To evaluate a job's resources, Snakemake looks at its input files."""


class Work(NamedTuple):
    """Stands for jobs that are alike."""

    title: str
    demand: Demand
    jobs: float = 1
    level: int = -1
    """Jobs of one level of the graph can run at the same time."""


def work_of(dag: Any, is_lenient: bool) -> list[Work]:
    """Returns the work that is left. Raises `Refused` for a job that cannot run, or leaves it out if `is_lenient`."""
    alike: defaultdict[tuple[int, str], list[Job]] = defaultdict(list)
    seen: set[Job] = set()
    for level, jobs in enumerate(dag.toposorted(set(dag.needrun_jobs()))):
        for member in jobs:
            if (job := dag.get_job_group(member) or member) not in seen and not job.is_local:
                seen.add(job)
                alike[level, rules.title(job)].append(job)
    work = []
    for (level, title), jobs in alike.items():
        sample = jobs[:: ceil(len(jobs) / _SAMPLE)]
        for job in sample:
            try:
                work.append(Work(title, _early_demand(job), len(jobs) / len(sample), level))
            except Refused:
                if not is_lenient:
                    raise
            except (RuleException, WorkflowError, OSError):
                pass  # Its functions need files that are still to be made.
    return work


def _early_demand(job: Job) -> Demand:
    try:
        text = rules.shell_text(job)
        if any(value == rules.UNKNOWN for name, value in job.resources.items() if name.startswith("tasks")):
            raise OSError("its ranks depend on its input")
        return demand.of(job, text)
    finally:
        job.attempt = (
            job.attempt
        )  # This has it forget the resources, which a group would keep as they are now.
