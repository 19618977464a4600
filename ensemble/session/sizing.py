"""Fits a session's next job to the work that is left."""

from bisect import bisect_left

from ensemble.journal.outlook import Outlook
from ensemble.journal.state import SessionState
from ensemble.model.shape import Shape
from ensemble.scheduler.queue import Scheduler
from ensemble.session.config import Config, Sizing

_MOST_TASKS_SIZED = 20_000


def nodes_for(state: SessionState, config: Config) -> int:
    """Returns the fewest nodes on which every pipeline can run the largest stage that it has left, all at once."""
    if config.sizing is None or state.unfinished > _MOST_TASKS_SIZED:
        return config.job.nodes
    sizing = config.sizing
    shapes: set[Shape] = set()
    peak: list[Shape] = []
    outlook = Outlook(state, config.on_failure)
    for pipeline in state.pipelines.values():
        stages = pipeline.stages if pipeline.spec.services else list(outlook.stages(pipeline))
        if any(stage.spec.callback for stage in stages) or config.idle_seconds:
            return config.job.nodes  # What the script will add is not known.
        left = [[task.spec.shape for task in outlook.tasks(stage)] for stage in stages]
        shapes.update(shape for stage in left for shape in stage)
        peak += max(left, key=lambda stage: sum(_weight(shape, sizing) for shape in stage), default=[])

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


def _weight(shape: Shape, sizing: Sizing) -> float:
    """Returns roughly how many nodes a task of this shape takes."""
    worth = shape.nodes_worth(sizing.node, share_cores=True)
    return max(worth.cores, worth.gpus)
