"""Checks tasks against the pools and the jobs that a running session has, without asking the site again."""

from collections.abc import Mapping

from ensemble.client.job import fit
from ensemble.client.job.admission import JobAdmission, PoolAdmission
from ensemble.journal.jobs import Job
from ensemble.journal.state import SessionState
from ensemble.launching.choice import EarlyCheck
from ensemble.model.task import TaskSpec
from ensemble.scheduler.rules import Rules
from ensemble.session.config import Config
from ensemble.views.job_nodes import JobNodes
from launch_methods.base import Site
from launch_methods.registry import METHODS
from resource_configs.topology import Topology


class LivePools(PoolAdmission):
    """Refuses tasks that fit neither a pool of the session nor a job that has joined it."""

    def __init__(self, state: SessionState, config: Config) -> None:
        assert state.pools is not None, "the session has pools"
        pools = {}
        for pool in state.pools.pools:
            job = pool.settings.job
            nodes = fit.alike(pool.node, job.nodes)
            pools[pool.name] = _admission(config.for_job(pool.settings), nodes, pool.rules, job.minutes)
        super().__init__(pools, {})
        self._joined = [(job, of_job(job, config)) for job in state.live_jobs if job.is_joined and job.ready]

    def problem(self, task: TaskSpec, size: int) -> str | None:
        if task.pool in ("", *self._pools):
            allowed = (
                each for job, each in self._joined if "" in (task.pool, job.pool) or task.pool == job.pool
            )
            problems = [admission.obstacle(task, size) for admission in allowed]
            if None in problems or not self._pools:
                return None if None in problems else next(iter(problems), None)
        return super().problem(task, size)


def of_job(job: Job, config: Config) -> JobAdmission:
    """Returns the check for a job whose nodes are known."""
    own = config.for_job(job.settings) if job.settings else config
    found = JobNodes(job, own)
    return _admission(
        own, {name: kind.topology for name, kind in found.live_nodes().items()}, found.rules, None
    )


def _admission(
    config: Config, nodes: Mapping[str, Topology], rules: Rules, minutes: int | None
) -> JobAdmission:
    site = Site(config.launch, nodes, "/", config.origin, config.job.system)
    setting: fit.Setting = "local" if config.job.system == "local" and not config.rehearsal else "running"
    # The pilot's PATH may not be this process's.
    check = EarlyCheck(config.launch, local=False, is_submitted=True, has_setup=False)
    return JobAdmission(site, METHODS[config.launch.method], rules, config.resource, setting, minutes, check)
