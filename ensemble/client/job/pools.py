"""Turns a resource description with pools into the kinds of job that its session may submit."""

import dataclasses
from collections.abc import Sequence

from msgspec.structs import replace

from ensemble.batch.registry import SYSTEMS
from ensemble.client import files
from ensemble.client.job import local_pools, pool_checks, target
from ensemble.client.job.admission import PoolAdmission
from ensemble.client.job.pool_size import SizedPool, shapes_by_pool
from ensemble.client.job.request import RunRequest
from ensemble.client.job.target import JobPlan
from ensemble.exceptions import Refused
from ensemble.journal.pools import Pool, Pools
from ensemble.model.shape import Shape
from ensemble.session.config import NO_IDLE_TIMEOUT
from ensemble.text import count
from ensemble.worker.probe import probe
from ensemble.workflow.sweeps import walks
from resource_configs.schema import Machine, QueueSpec


def resolve(request: RunRequest, here: bool) -> JobPlan:
    """Does as `target.resolve`, for a description that has pools."""
    return _Resolver(request, here).resolve()


class _Resolver:
    """Works out the pools step by step: their machines, their largest jobs, the checks of the tasks, the limits."""

    def __init__(self, request: RunRequest, here: bool) -> None:
        self._request, self._here = request, here
        self._stages = [stage for pipeline in request.workflow.pipelines for stage in pipeline.stages]
        self._has_callbacks = any(stage.callback for stage in self._stages)
        self._shapes = shapes_by_pool(request.workflow.pipelines)
        self._requests = {name: self._request_for(name) for name in request.resource.by_pool()}
        self._machines = self._load_machines()
        self._warnings = list(request.warnings)

    def resolve(self) -> JobPlan:
        request, workflow = self._request, self._request.workflow
        sized = self._sized()
        admission = PoolAdmission(
            {name: pool.admission for name, pool in sized.items()},
            {(name, shape): why for name, pool in sized.items() for shape, why in pool.refusals.items()},
        )
        self._warnings += target.check_workflow(request, admission)
        pools = self._limited([self._pool(name, pool) for name, pool in sized.items()])
        pool_checks.check_budget(request, pools)
        first = next(iter(sized.values())).plan.config
        config = replace(
            first,
            pools=pools,
            max_allocations=request.max_allocations,
            shared_data=files.parse("shared_data", workflow.shared_data),
            outputs=files.parse("outputs", workflow.outputs),
            adaptive=first.adaptive or self._has_callbacks,
            wanted=request.resource.model_dump(exclude_defaults=True),
        )
        plans = {
            pool.name: dataclasses.replace(sized[pool.name].plan, config=config.for_job(pool.settings))
            for pool in pools.pools
        }
        self._warnings += (warning for plan in plans.values() for warning in plan.warnings)
        self._warnings += pool_checks.warnings(request, pools, plans)
        self._note_the_current_job(first.job.system)
        return dataclasses.replace(
            next(iter(plans.values())),
            request=request,
            admission=admission,
            warnings=list(dict.fromkeys(self._warnings)),
            pools=plans,
        )

    def _request_for(self, name: str) -> RunRequest:
        """Returns the request for one job of a pool. It is a new job, also for a run that is started inside one."""
        request = self._request
        place = request.pool_places.get(name, request.resource_place)
        return dataclasses.replace(
            request,
            resource=request.resource.by_pool()[name].model_copy(update={"new_job": True}),
            resource_place=f"{place}pools.{name}: " if name else place,
            max_allocations=1,
            adaptive=request.adaptive or bool(request.idle_seconds) or self._has_callbacks,
            warnings=(),
        )

    def _load_machines(self) -> dict[str, Machine]:
        machines = {
            name: target.machine_of(each.resource, each.origin, each.resource_place)
            for name, each in self._requests.items()
        }
        (first_name, first), *others = machines.items()
        for name, machine in others:
            if machine.batch.system != first.batch.system:
                raise Refused(
                    f"{self._requests[name].resource_place}{machine.name} does not have the batch system of "
                    f"{first.name}, which the pool '{first_name}' uses. All pools are on one cluster: give that "
                    "work a run of its own."
                )
        return machines

    def _own_shapes(self, name: str) -> Sequence[Shape]:
        """Returns the shapes of the tasks that can go to no other pool."""
        return [
            *(self._shapes[name] if name else ()),
            *(self._shapes[""] if len(self._requests) == 1 else ()),
        ]

    def _sized(self) -> dict[str, SizedPool]:
        free = self._shapes[""] if len(self._requests) > 1 else []
        parts = self._parts_of_this_computer(free)
        sized = {}
        for name, each in self._requests.items():
            host, jobs = parts.get(name, (None, each.resource.max_jobs))
            request = dataclasses.replace(each, resource=each.resource.model_copy(update={"max_jobs": jobs}))
            sized[name] = SizedPool(request, self._here, host, self._own_shapes(name), free)
        for shape in free:
            is_placed = any(pool.holds(shape) for pool in sized.values())
            if not (is_placed or any(pool.stretch_to(shape) for pool in sized.values())):
                break  # The run is refused for it.
        return sized

    def _parts_of_this_computer(self, free: Sequence[Shape]) -> dict[str, local_pools.Part]:
        name, machine = next(iter(self._machines.items()))
        if machine.batch.system != "local":
            return {}
        wanted = self._requests[name].resource
        with target.errors_at(self._request.resource_place):
            parts, warnings = local_pools.divide(
                {name: each.resource for name, each in self._requests.items()},
                {name: [*self._own_shapes(name), *free] for name in self._requests},
                probe(),
                machine.topology(wanted.smt, wanted.gpu_unit) if machine.node else None,
            )
        self._warnings += warnings
        return parts

    def _pool(self, name: str, sized: SizedPool) -> Pool:
        wanted, machine, sizing = sized.request.resource, self._machines[name], sized.sizing
        settings = sized.plan.config.job_settings
        job, names = settings.job, (name, "") if len(self._requests) == 1 else (name,)
        with target.errors_at(sized.request.resource_place):
            if (wanted.min_nodes or 0) > job.nodes:
                raise Refused(
                    f"min_nodes: {wanted.min_nodes} is more than the {count(job.nodes, 'node')} of the largest job. "
                    "Lower it, or give that size as `nodes`."
                )
            if most := machine.launch.max_steps:
                tasks = (each for stage in self._stages for each in walks.models(stage))
                shapes = walks.shape_counts(each for each in tasks if each[0].pool in names)
                sized.admission.check_steps(shapes, most, wanted.max_jobs)
        shortest = machine.batch.queues.get(job.queue, QueueSpec()).min_minutes
        job = replace(
            job,
            min_nodes=self._least(name, "min_nodes", wanted.min_nodes, sizing.least_nodes),
            min_minutes=self._least(name, "min_walltime", wanted.min_walltime, shortest),
        )
        return Pool(
            name,
            replace(settings, job=job),
            sizing.node,
            sizing.rules,
            sizing.least_nodes,
            wanted.max_jobs,
            wanted.shrink,
            job.node_share,
        )

    def _least(self, name: str, key: str, wanted: int | None, of_the_queue: int) -> int:
        """Returns the value of a `min_` key, raised to what the pool's queue takes."""
        if wanted and wanted < of_the_queue:
            self._warnings.append(
                f"{self._requests[name].resource_place}{key}: the queue takes no such job below {of_the_queue:,}, "
                f"so that is used in place of {wanted:,}."
            )
        return max(wanted, of_the_queue) if wanted else 0

    def _limited(self, pools: Sequence[Pool]) -> Pools:
        """Returns the pools with the limits that hold for all of them."""
        request, wanted = self._request, self._request.resource
        budget = wanted.max_node_hours or 0
        if budget and not all(pool.settings.job.minutes for pool in pools):
            self._warnings.append("`max_node_hours` has no effect, since not every job has a `walltime`.")
            budget = 0
        by_default = 0 if budget else sum(pool.max_jobs for pool in pools)
        return Pools(
            tuple(pools),
            max_allocations=request.max_allocations or by_default,
            max_node_hours=budget,
            idle_seconds=request.idle_timeout or NO_IDLE_TIMEOUT,
            counts_every_job=not wanted.pools,
        )

    def _note_the_current_job(self, system: str) -> None:
        if self._here and not self._request.resource.new_job and (job := SYSTEMS[system].current_job()):
            self._warnings.append(
                f"This runs inside job {job}, but a session with pools submits jobs of its own. "
                "`ensemble join` gives it this job's nodes too."
            )
