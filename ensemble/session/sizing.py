"""Fits a session's next job to the work that is left."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator

from ensemble.journal.order import graph_of
from ensemble.journal.outlook import Outlook
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState
from ensemble.model.shape import Shape
from ensemble.model.task import RunningLimit
from ensemble.scheduler.queue import Scheduler
from ensemble.session.config import Config
from resource_configs.topology import Topology

_MOST_TASKS_SIZED = 20_000


def nodes_for(state: SessionState, config: Config) -> int:
    """Returns the fewest nodes that hold as many of the tasks that are left as can run at once."""
    sizing = config.sizing
    if sizing is None or config.idle_seconds:
        return config.job.nodes
    if (left := _stages_left(state, config.on_failure)) is None:
        return config.job.nodes
    stages = (pipeline.stages[0] for pipeline in state.pipelines.values() if pipeline.spec.services)
    services = [task for stage in stages for task in stage.tasks if task.ended is None]
    shapes = {task.spec.shape for pipeline in left for stage in pipeline for task in stage}
    peak = [task.spec.shape for task in (*services, *_widest(left, state, sizing.node))]

    def is_enough(number: int) -> bool:
        # The cap on launches is no reason for more nodes, nor for fewer.
        rules = sizing.rules._replace(max_launches=0)
        scheduler = Scheduler({f"node{i}": sizing.node for i in range(number)}, rules)
        if not all(map(scheduler.idle.fits, shapes)):
            return False
        for index, shape in enumerate(peak):
            scheduler.submit(index, shape)
        return len(scheduler.schedule()) == len(peak)

    return sizing.least_nodes + bisect_left(range(sizing.least_nodes, config.job.nodes), True, key=is_enough)


def peak_of(
    state: SessionState, on_failure: str, node: Topology, counts: Callable[[TaskState], bool]
) -> list[TaskState] | None:
    """Returns the most of the tasks that `counts` accepts which can run at once. None if that is not known."""
    if (left := _stages_left(state, on_failure)) is None:
        return None
    return list(_widest([[list(filter(counts, stage)) for stage in each] for each in left], state, node))


def _stages_left(state: SessionState, on_failure: str) -> list[list[list[TaskState]]] | None:
    """Returns the tasks that can still run, by pipeline and stage. None if they are too many, or not all known."""
    if state.unfinished > _MOST_TASKS_SIZED:
        return None
    outlook = Outlook(state, on_failure)
    pipelines = [list(outlook.stages(pipeline)) for pipeline in state.pipelines.values()]
    if any(stage.spec.callback for stages in pipelines for stage in stages):
        return None  # What the script will add is not known.
    return [[outlook.tasks(stage) for stage in stages] for stages in pipelines]


def _widest(
    pipelines: list[list[list[TaskState]]], state: SessionState, node: Topology
) -> Iterator[TaskState]:
    """Yields the largest stage of each pipeline; or where tasks have `after`, the largest step of the whole graph."""

    def weight(tasks: list[TaskState]) -> float:
        return sum(_weight(task.spec.shape, node) for task in _within_limits(tasks, node))

    tasks = [task for stages in pipelines for stage in stages for task in stage]
    if not any(task.spec.after for task in tasks):
        widest = [task for stages in pipelines for task in max(stages, key=weight, default=[])]
        return _within_limits(widest, node)
    # Tasks that are equally many steps from the end do not come after each other.
    steps_left = graph_of(tasks, state.groups).longest_ways({task.spec.uid: 1 for task in tasks})
    steps: dict[float, list[TaskState]] = {}
    for task in tasks:
        steps.setdefault(steps_left[task.spec.uid], []).append(task)
    return _within_limits(max(steps.values(), key=weight), node)


def _within_limits(tasks: list[TaskState], node: Topology) -> Iterator[TaskState]:
    """Yields the tasks, but of an entry with `max_running` only so many of the largest."""
    yield from (task for task in tasks if not task.spec.limit)
    copies: Counter[RunningLimit] = Counter()
    limited = [(task, task.spec.limit) for task in tasks if task.spec.limit]
    for task, limit in sorted(limited, key=lambda pair: -_weight(pair[0].spec.shape, node)):
        copies[limit] += 1
        if copies[limit] <= limit.most:
            yield task


def _weight(shape: Shape, node: Topology) -> float:
    """Returns roughly how many nodes a task of this shape takes."""
    worth = shape.nodes_worth(node, share_cores=True)
    return max(worth.cores, worth.gpus)
