"""Fits a session's next job to the work that is left."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator

from ensemble.journal.outlook import Outlook, graph_of
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState
from ensemble.model.shape import Shape
from ensemble.model.task import RunningLimit
from ensemble.scheduler.queue import Scheduler
from ensemble.session.config import Config, Sizing

_MOST_TASKS_SIZED = 20_000


def nodes_for(state: SessionState, config: Config) -> int:
    """Returns the fewest nodes that hold as many of the tasks that are left as can run at once."""
    if config.sizing is None or state.unfinished > _MOST_TASKS_SIZED:
        return config.job.nodes
    sizing = config.sizing
    services: list[TaskState] = []
    pipelines: list[list[list[TaskState]]] = []
    outlook = Outlook(state, config.on_failure)
    for pipeline in state.pipelines.values():
        stages = pipeline.stages if pipeline.spec.services else list(outlook.stages(pipeline))
        if any(stage.spec.callback for stage in stages) or config.idle_seconds:
            return config.job.nodes  # What the script will add is not known.
        if pipeline.spec.services:
            services += outlook.tasks(stages[0])
        else:
            pipelines.append([outlook.tasks(stage) for stage in stages])
    shapes = {task.spec.shape for left in pipelines for stage in left for task in stage}
    peak = [task.spec.shape for task in (*services, *_widest(pipelines, state, sizing))]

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


def _widest(
    pipelines: list[list[list[TaskState]]], state: SessionState, sizing: Sizing
) -> Iterator[TaskState]:
    """Yields the largest stage of each pipeline; or where tasks have `after`, the largest step of the whole graph."""

    def weight(tasks: list[TaskState]) -> float:
        return sum(_weight(task.spec.shape, sizing) for task in _within_limits(tasks, sizing))

    tasks = [task for stages in pipelines for stage in stages for task in stage]
    if not any(task.spec.after for task in tasks):
        widest = [task for stages in pipelines for task in max(stages, key=weight, default=[])]
        return _within_limits(widest, sizing)
    # Tasks that are equally many steps from the end do not come after each other.
    steps_left = graph_of(tasks, state.groups).longest_ways({task.spec.uid: 1 for task in tasks})
    steps: dict[float, list[TaskState]] = {}
    for task in tasks:
        steps.setdefault(steps_left[task.spec.uid], []).append(task)
    return _within_limits(max(steps.values(), key=weight), sizing)


def _within_limits(tasks: list[TaskState], sizing: Sizing) -> Iterator[TaskState]:
    """Yields the tasks, but of an entry with `max_running` only so many of the largest."""
    yield from (task for task in tasks if not task.spec.limit)
    copies: Counter[RunningLimit] = Counter()
    limited = [(task, task.spec.limit) for task in tasks if task.spec.limit]
    for task, limit in sorted(limited, key=lambda pair: -_weight(pair[0].spec.shape, sizing)):
        copies[limit] += 1
        if copies[limit] <= limit.most:
            yield task


def _weight(shape: Shape, sizing: Sizing) -> float:
    """Returns roughly how many nodes a task of this shape takes."""
    worth = shape.nodes_worth(sizing.node, share_cores=True)
    return max(worth.cores, worth.gpus)
