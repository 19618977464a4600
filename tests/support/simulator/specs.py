"""Makes nodes, tasks, stages and pipelines for a `Simulation`, in few words."""

from itertools import count

from ensemble.client.incremental.edit import Edit
from ensemble.model.graph import group_name
from ensemble.model.shape import WHOLE_GPU, RankShape, Shape
from ensemble.model.sweep import Numbers, mark
from ensemble.model.task import Dependency, PipelineSpec, StageSpec, Sweep, SweptTasks, TaskSpec
from ensemble.workflow.compile import Workflow
from ensemble.workflow.diff import FileChanges, Wishes, diff
from ensemble.workflow.matching import Matched
from launch_methods.recipe import Program, Recipe
from resource_configs.topology import Topology, regular_cores, spread_gpus

_uids = count()


def node(cores=4, gpus=0, threads=1, memory_mb=0):
    made = regular_cores(1, cores, threads)
    return Topology(made, spread_gpus(gpus, made), memory_mb=memory_mb)


def task(name, ranks=1, cores=1, gpus=0, memory_mb=0, command="./solver", ranks_per_node=0, **fields):
    rank = RankShape(ranks, cores=cores, gpus=round(gpus * WHOLE_GPU), memory_mb=memory_mb)
    return TaskSpec(
        f"task.{next(_uids):06}", Shape((rank,), ranks_per_node), Recipe((Program(command),)), name, **fields
    )


def sweep(name, size, **fields):
    """Returns a sweep of a task, whose name and command have the copy's number in place of `#`."""
    model = task(name.replace("#", mark(0)), command=f"./solver {mark(0)}", **fields)
    for _ in range(size - 1):
        next(_uids)
    return Sweep(model, ((Numbers(0, 1, size),),))


def after(*tasks, groups=None):
    """Returns the `after` of a task that comes after these. Several make one group, which is put into `groups`."""
    uids = tuple(each.uid for each in tasks)
    if len(uids) > 1:
        groups[group_name(uids)] = uids
    return (Dependency(group_name(uids), tasks[0].name if len(uids) == 1 else "*"),)


def stage(name, *tasks, callback=False):
    if any(isinstance(each, Sweep) for each in tasks):
        tasks = SweptTasks(tuple(each if isinstance(each, Sweep) else Sweep(each) for each in tasks))
    return StageSpec(f"stage.{next(_uids):06}", tasks, name, callback)


def pipeline(name, *stages):
    return PipelineSpec(f"pipeline.{next(_uids):06}", stages, name)


def edit_of(state, pipelines, groups=None, **wishes):
    """Returns the edit that gives a session these pipelines, whose tasks have its uids already."""
    workflow = Workflow(list(pipelines), groups=groups or {})
    specs = {each.uid: each for pipeline in pipelines for stage in pipeline.stages for each in stage.tasks}
    return Edit(
        None, diff(state, Matched(workflow, specs, {}, {}), Wishes(**wishes), FileChanges()), [], state
    )


def bag(*tasks):
    return [pipeline("p", stage("s", *tasks))]
