"""Makes nodes, tasks, stages and pipelines for a `Simulation`, in few words."""

from itertools import count

from ensemble.model.graph import group_name
from ensemble.model.shape import WHOLE_GPU, RankShape, Shape
from ensemble.model.task import Dependency, PipelineSpec, StageSpec, TaskSpec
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


def after(*tasks, groups=None):
    """Returns the `after` of a task that comes after these. Several make one group, which is put into `groups`."""
    uids = tuple(each.uid for each in tasks)
    if len(uids) > 1:
        groups[group_name(uids)] = uids
    return (Dependency(group_name(uids), tasks[0].name if len(uids) == 1 else "*"),)


def stage(name, *tasks, callback=False):
    return StageSpec(f"stage.{next(_uids):06}", tasks, name, callback)


def pipeline(name, *stages):
    return PipelineSpec(f"pipeline.{next(_uids):06}", stages, name)


def bag(*tasks):
    return [pipeline("p", stage("s", *tasks))]
