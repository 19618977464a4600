"""Sizes the batch job for a workflow's work, and holds the `Executor` that runs its tasks there."""

import re
import subprocess
import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from math import ceil
from typing import Any, NamedTuple

from ensemble.client.executor.pool import Executor
from ensemble.client.job import rehearse
from ensemble.client.job.request import Source
from ensemble.client.job.target import JobPlan
from ensemble.exceptions import InputError, Refused
from ensemble.model.task import PipelineSpec, StageSpec, TaskSpec
from ensemble.session.config import usable_seconds
from ensemble.workflow.compile import Workflow
from ensemble.workflow.objects import Compiler
from ensemble.workflow.task import Task
from launch_methods.base import BASH
from snakemake_executor_plugin_ensemble.demand import Demand
from snakemake_executor_plugin_ensemble.description import Description, Keywords, option
from snakemake_executor_plugin_ensemble.survey import Work

_SIZES = {"nodes", "cpus", "gpus"}
_IN_SNAKEMAKES_WORDS = {
    r"^Executor: |^rules/sizes/[^:]*: ": "",
    r"threads_per_rank( \(cpu_threads\))?": "its `threads` (--cores caps those of all rules)",
    r"gpus_per_rank": "its `gpu`",
    r"`?mem_per_process`?": "`mem_mb`",
    r"ranks_per_node": "`tasks_per_node` or `nodes`",
    r"put `(cpus|gpus): (\d+)` in the resource description": r"give --ensemble-\1 \2",
    r"put `memory: (\d+)` in the resource description": r"put `memory: \1` in the file of --ensemble-config",
    r"set `new_job: true` in the resource description": "give --ensemble-new-job",
    r"(?<=Set )`nodes`": option("nodes"),
    r"^(resource|walltime|nodes|cpus|gpus|project|queue):": r"--ensemble-\1:",
    r"^max_allocations:": f"{option('max_allocations')}:",
}


def reworded(message: object) -> str:
    """Returns one of Ensemble's messages with the names that a Snakefile and its options have for things."""
    text = str(message)
    for ours, theirs in _IN_SNAKEMAKES_WORDS.items():
        text = re.sub(ours, theirs, text)
    return text


class Request(NamedTuple):
    """Holds what the user has said about the whole run."""

    keywords: Keywords
    most_at_once: int
    """Snakemake's `--jobs`."""
    secrets: Collection[str]


class _SizedExecutor(Executor):
    """Sizes its job for some tasks that it is told of, and not only for its first."""

    def __init__(self, keywords: Keywords, specs: Iterable[TaskSpec], secrets: Collection[str]) -> None:
        super().__init__(name="snakemake", **keywords)
        self._trial = [PipelineSpec("rules", (StageSpec("sizes", tuple(specs)),))]
        # The running script is Snakemake's own, and says nothing about the workflow.
        self._run.request = replace(
            self._run.request, resource_place="", source=Source(is_command=False, secrets=secrets)
        )
        try:
            self.plan = rehearse.resolve_as_asked(replace(self._run.request, workflow=Workflow(self._trial)))
        except BaseException:
            self.shutdown()
            raise

    def check_open(self) -> None:
        self._run.check_open()

    def _start(self, trial: list[PipelineSpec]) -> JobPlan:
        return super()._start(self._trial)


class Allocation:
    """Holds the batch job, or the pools, for some work. Nothing is submitted before the first task."""

    def __init__(self, request: Request, work: Sequence[Work]) -> None:
        """Raises `InputError` unless it can run all of the work."""
        self._request = request
        self._demands = list(dict.fromkeys(each.demand for each in work))
        self._description = Description(request.keywords, self._demands)
        self._specs = {demand: self._spec(demand, n) for n, demand in enumerate(self._demands)}
        self._keywords = self._description.keywords
        self._executor = _SizedExecutor(self._keywords, self._specs.values(), request.secrets)
        self._problems: dict[Demand, str | None] = {}
        self._watcher: subprocess.Popen[bytes] | None = None
        for name, plan in (self.plan.pools or {"": self.plan}).items():
            own = [each for each in work if self._description.pool_of(each.demand) == name]
            self._widen(name, plan, self._nodes_to_finish(plan, own))

    @property
    def plan(self) -> JobPlan:
        return self._executor.plan

    @property
    def is_local(self) -> bool:
        return self._description.is_local

    def problem(self, demand: Demand) -> str | None:
        """Returns why it cannot run such a job, if it cannot. Raises `BrokenExecutor` once it has ended."""
        self._executor.check_open()
        if demand not in self._problems:
            if self._description.pool_of(demand) is None:
                self._problems[demand] = "it needs another partition or account than the run's jobs have."
            else:
                self._problems[demand] = self.plan.admission.problem(self._spec(demand), 0)
        return self._problems[demand]

    def submit(self, demand: Demand, **fields: Any) -> "Future[Task]":
        if demand.minutes:
            fields["timeout"] = 60 * demand.minutes
            if self._can_wait_for_a_job(demand):
                fields["duration"] = 60 * demand.minutes
        future = self._executor.submit_task(Task(**self._shape(demand), **fields))
        self._watcher = self._watcher or self._watch()
        return future

    def retire(self) -> None:
        """Has its jobs end when they have run the tasks that they have."""
        self._executor.shutdown(wait=False)

    def close(self, error: type[BaseException] | None) -> None:
        """Waits for its tasks, or cancels them after an `error`, and gives its jobs back."""
        self._executor.__exit__(error, None, None)
        if watcher := self._watcher:
            self._watcher = None
            watcher.communicate(b"\n")

    def _watch(self) -> "subprocess.Popen[bytes]":
        """Starts a process that cancels the run if Snakemake is killed. A job in the queue could not notice that."""
        cancel = sys.executable, "-m", "ensemble", "cancel", str(self._executor.session)
        return subprocess.Popen(
            (BASH, "-c", 'read -r || exec "$@"', "watcher", *cancel),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def _shape(self, demand: Demand) -> dict[str, Any]:
        return {
            "ranks": demand.ranks,
            "threads_per_rank": demand.threads,
            "gpus_per_rank": str(demand.gpus),
            "mem_per_process": demand.memory_mb,
            "ranks_per_node": None if self.is_local else demand.ranks_per_node,
            "mpi": demand.is_mpi,
            "pool": self._description.pool_of(demand) or "",
        }

    def _spec(self, demand: Demand, number: int = 0) -> TaskSpec:
        return Compiler().task(
            Task(uid=f"size.{number}", executable=":", **self._shape(demand)), "rules/sizes/it"
        )

    def _can_wait_for_a_job(self, demand: Demand) -> bool:
        """Returns whether a job that might not finish is better left for a later batch job.

        A `runtime` is a limit, and mostly a generous one. So without a later batch job it is worth trying.
        """
        request, plans = self.plan.request, self.plan.pools.values() or [self.plan]
        return bool(request.max_allocations > 1 or request.resource.max_node_hours) and all(
            60 * demand.minutes < usable_seconds(plan.config.job.minutes or 0, self.is_local)
            for plan in plans
        )

    def _nodes_to_finish(self, plan: JobPlan, work: Collection[Work]) -> int:
        """Returns the nodes that do the work in the walltime, by its `runtime`, but no more than it can keep busy."""
        wanted, minutes = plan.request.resource, plan.config.job.minutes
        is_open = (
            wanted.exclusive and wanted.max_jobs == 1 and not any(getattr(wanted, key) for key in _SIZES)
        )
        if not (work and minutes and is_open and plan.setting == "submitted"):
            return 0
        node = next(iter(plan.nodes.values()))
        worth = {
            demand: max(spec.shape.nodes_worth(node, plan.rules.share_cores))
            for demand, spec in self._specs.items()
        }
        levels: Counter[int] = Counter()
        for each in work:
            levels[each.level] += each.jobs * worth[each.demand]  # type: ignore[assignment]
        busy = min(
            max(levels.values()), self._request.most_at_once * max(worth[each.demand] for each in work)
        )
        seconds = sum(
            60 * min(each.demand.minutes, minutes) * each.jobs * worth[each.demand] for each in work
        )
        return ceil(round(min(busy, seconds / usable_seconds(minutes, False)), 6))

    def _widen(self, pool: str, plan: JobPlan, nodes: int) -> None:
        """Gives a pool's job as many of these nodes as the site allows, if it has fewer."""

        def is_refused(number: int) -> bool:
            keywords = self._keywords | {"nodes": number}
            if pools := self._keywords.get("pools"):
                keywords = self._keywords | {"pools": pools | {pool: pools[pool] | {"nodes": number}}}
            try:
                executor = _SizedExecutor(keywords, self._specs.values(), self._request.secrets)
            except Refused:
                return True
            self._executor.shutdown()
            self._keywords, self._executor = keywords, executor
            return False

        if nodes > len(plan.nodes) and is_refused(nodes):
            # The last call that is not refused has the most nodes, and leaves its job here.
            bisect_left(range(len(plan.nodes) + 1, nodes), True, key=is_refused)


def sized_for(request: Request, work: Sequence[Work], is_lenient: bool) -> Allocation:
    """Returns the allocation for the work. Raises `Refused` for a rule that it cannot hold, unless `is_lenient`."""

    def problem(some: Sequence[Work]) -> str | None:
        try:
            Allocation(request._replace(most_at_once=1), some).close(None)
        except InputError as error:
            return reworded(error)
        return None

    try:
        return Allocation(request, work)
    except InputError as error:
        whole = reworded(error)
    # What is refused even for the smallest job is no rule's fault.
    if general := problem(
        [Work("", Demand(place=each.demand.place, pool=each.demand.pool)) for each in work]
    ):
        raise Refused(general)
    refused = set()
    for demand, each in {each.demand: each for each in work}.items():
        if found := problem([each]):
            if not is_lenient:
                raise Refused(f"{each.title}: {found}")
            refused.add(demand)
    if not refused:
        raise Refused(whole)
    return sized_for(request, [each for each in work if each.demand not in refused], is_lenient=False)
