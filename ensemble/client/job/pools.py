"""Turns a resource description with pools into the kinds of job that its session may submit."""

import dataclasses
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from ensemble.client import files
from ensemble.client.job import local_pools, target
from ensemble.client.job.admission import PoolAdmission
from ensemble.client.job.pool_size import SizedPool, shapes_by_pool
from ensemble.client.job.request import RunRequest
from ensemble.client.job.target import JobPlan
from ensemble.exceptions import Refused
from ensemble.journal.pools import Pool, Pools
from ensemble.model.shape import Shape
from ensemble.session.config import NO_IDLE_TIMEOUT
from ensemble.worker.probe import probe


def resolve(request: RunRequest, here: bool) -> JobPlan:
    """Does as `target.resolve`, for a description that has pools."""
    workflow, shapes = request.workflow, shapes_by_pool(request.workflow.pipelines)
    sized, warnings = _sized(request, here, shapes)
    for shape in shapes[""]:
        if not any(pool.holds(shape) for pool in sized.values()):
            any(pool.stretch_to(shape) for pool in sized.values())
    admission = PoolAdmission(
        {name: pool.admission for name, pool in sized.items()},
        {(name, shape): why for name, pool in sized.items() for shape, why in pool.refusals.items()},
    )
    warnings = [*request.warnings, *warnings, *target.check_workflow(request, admission)]
    pools = _pools(request, [_pool(name, pool) for name, pool in sized.items()])
    first = next(iter(sized.values())).plan
    config = replace(
        first.config,
        pools=pools,
        max_allocations=request.max_allocations,
        shared_data=files.parse("shared_data", workflow.shared_data),
        outputs=files.parse("outputs", workflow.outputs),
        adaptive=first.config.adaptive or any(s.callback for each in workflow.pipelines for s in each.stages),
        wanted=request.resource.model_dump(exclude_defaults=True),
    )
    plans = {
        pool.name: dataclasses.replace(sized[pool.name].plan, config=config.for_job(pool.settings))
        for pool in pools.pools
    }
    warnings += (warning for plan in plans.values() for warning in plan.warnings)
    return dataclasses.replace(
        next(iter(plans.values())),
        request=request,
        admission=admission,
        warnings=list(dict.fromkeys(warnings)),
        pools=plans,
    )


def _sized(
    request: RunRequest, here: bool, shapes: Mapping[str, Sequence[Shape]]
) -> tuple[dict[str, SizedPool], list[str]]:
    """Returns the pools with their largest jobs, and the warnings about where they run."""
    requests = _requests(request)
    machines = {
        name: target.machine_of(each.resource, each.origin, each.resource_place)
        for name, each in requests.items()
    }
    (first_name, first), *others = machines.items()
    for name, machine in others:
        if machine.batch.system != first.batch.system:
            raise Refused(
                f"{requests[name].resource_place}{machine.name} does not have the batch system of {first.name}, "
                f"which the pool '{first_name}' uses. All pools are on one cluster: give that work a run of its own."
            )
    own = {name: shapes[name] if name else () for name in requests}
    parts: dict[str, local_pools.Part] = {}
    warnings: list[str] = []
    if first.batch.system == "local":
        wanted = requests[first_name].resource
        with target.errors_at(request.resource_place):
            parts, warnings = local_pools.divide(
                {name: each.resource for name, each in requests.items()},
                {name: [*own[name], *shapes[""]] for name in requests},
                probe(),
                first.topology(wanted.smt, wanted.gpu_unit) if first.node else None,
            )
    sized = {}
    for name, each in requests.items():
        host, jobs = parts.get(name, (None, each.resource.max_jobs))
        wanted = each.resource.model_copy(update={"max_jobs": jobs})
        sized[name] = SizedPool(dataclasses.replace(each, resource=wanted), here, host, own[name], shapes[""])
    return sized, warnings


def _requests(request: RunRequest) -> dict[str, RunRequest]:
    """Returns the request for one job of each pool. It is a new job, also for a run that is started inside one."""
    requests = {}
    for name, wanted in request.resource.by_pool().items():
        place = request.pool_places.get(name, request.resource_place)
        requests[name] = dataclasses.replace(
            request,
            resource=wanted.model_copy(update={"new_job": True}),
            resource_place=f"{place}pools.{name}: " if name else place,
            max_allocations=1,
            warnings=(),
        )
    return requests


def _pool(name: str, sized: SizedPool) -> Pool:
    wanted, settings = sized.request.resource, sized.plan.config.job_settings
    job = replace(settings.job, min_nodes=wanted.min_nodes or 0, min_minutes=wanted.min_walltime or 0)
    node, rules, least_nodes = sized.sizing.node, sized.sizing.rules, sized.sizing.least_nodes
    return Pool(name, replace(settings, job=job), node, rules, least_nodes, wanted.max_jobs, wanted.shrink)


def _pools(request: RunRequest, pools: Sequence[Pool]) -> Pools:
    wanted = request.resource
    by_default = 0 if wanted.max_node_hours else sum(pool.max_jobs for pool in pools)
    return Pools(
        tuple(pools),
        max_allocations=request.max_allocations or by_default,
        max_node_hours=wanted.max_node_hours or 0,
        idle_seconds=request.idle_timeout or NO_IDLE_TIMEOUT,
        counts_every_job=not wanted.pools,
    )
