"""Turns a run that is meant for another machine into one on this computer."""

import os
from collections.abc import Mapping
from dataclasses import replace

import msgspec

from ensemble.client.job.request import RunRequest
from ensemble.client.job.target import JobPlan, resolve
from ensemble.exceptions import Refused
from ensemble.journal.pools import Pool, Pools
from ensemble.model.job import JobRequest, Limits
from ensemble.model.task import Sweep
from ensemble.session.config import Config
from ensemble.text import count
from ensemble.workflow.sweeps import walks
from ensemble.workflow.sweeps.marks import MARK

_RANKS_AT_ONCE = 256
_MOST_RANKS = 2048


def resolve_as_asked(request: RunRequest, rehearsal: bool = False) -> JobPlan:
    """Returns the job of a new session: a rehearsal if the caller or `ENSEMBLE_REHEARSE` asks for one."""
    return resolve_here(request) if is_asked_for(rehearsal) else resolve(request)


def is_asked_for(by_the_caller: bool = False) -> bool:
    return by_the_caller or os.environ.get("ENSEMBLE_REHEARSE", "").lower() not in ("", "0", "false", "no")


def resolve_here(request: RunRequest) -> JobPlan:
    """Returns the job with which this computer rehearses the run. Refuses all that the real run would refuse."""
    real = resolve(request, here=False)
    real.config = msgspec.structs.replace(real.config, spares_files=True)
    stages = (stage for pipeline in request.workflow.pipelines for stage in pipeline.stages)
    tasks = [task for stage in stages for task in walks.differing(stage, _start_of_workdir)]
    if workdir := next((task.workdir for task in tasks if os.path.isabs(task.workdir)), None):
        real.warnings.append(
            f"A rehearsal too runs commands in their `workdir`, such as {workdir}, where they can replace real results."
        )
    if real.setting == "local":
        return real
    widest = max(tasks, key=lambda task: task.shape.ranks, default=None)
    ranks = widest.shape.ranks if widest else 1
    if widest and ranks > _MOST_RANKS:
        raise Refused(
            f"{request.workflow.place(widest.uid)}{widest.name or widest.uid}: a rehearsal starts every rank on this "
            f"computer, and takes tasks of at most {_MOST_RANKS:,}, not {ranks:,}. Rehearse a smaller one."
        )
    at_once = max(1, _RANKS_AT_ONCE // ranks)
    config = _played(real, at_once)
    nodes = config.job.nodes
    if pools := config.pools:
        played = {
            name: _played(plan, max(1, at_once // len(real.pools))) for name, plan in real.pools.items()
        }
        config = msgspec.structs.replace(config, pools=_one_job_each(pools, played))
        nodes = sum(each.job.nodes for each in played.values())
    note = f"This is a rehearsal: this computer plays {count(nodes, 'node')} of {config.resource}, unpinned"
    note += ", in one job for each pool" if len(real.pools) > 1 else ""
    note += ", and the `setup` lines are left out." if real.config.job.setup else "."
    return replace(real, config=config, setting="local", scratch=None, warnings=[note, *real.warnings])


def _start_of_workdir(sweep: Sweep) -> str:
    """Returns the mark that decides whether a copy's `workdir` is absolute, if there is one."""
    return found[0] if (found := MARK.match(sweep.model.workdir)) else ""


def _one_job_each(pools: Pools, played: Mapping[str, Config]) -> Pools:
    """Returns the pools as this computer plays them: no queue is waited in, and nothing is charged."""
    own = (
        Pool(pool.name, played[pool.name].job_settings, pool.node, pool.rules, pool.least_nodes)
        for pool in pools.pools
    )
    return msgspec.structs.replace(pools, pools=tuple(own), max_allocations=len(played), max_node_hours=0)


def _played(real: JobPlan, at_once: int) -> Config:
    """Returns the settings with which this computer plays a job, with so many launches at once."""
    config = real.config
    return msgspec.structs.replace(
        config,
        job=JobRequest("local", config.job.name, config.job.nodes, smt=config.job.smt),
        # No launcher here lists or renumbers a rank's GPUs, so the wrapper gives it the planned ids.
        launch=msgspec.structs.replace(config.launch, pin=False, gpu_numbering="node"),
        topology=next(iter(real.nodes.values())),
        limits=Limits(min(at_once, config.limits.concurrent or at_once)),
        mps=False,
        rehearsal=True,
        max_allocations=config.max_allocations if config.pools else 1,
    )
