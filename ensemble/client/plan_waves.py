"""The waves in which a workflow's tasks start, if all take equally long and none fails."""

from collections import Counter
from collections.abc import Mapping

from ensemble.journal.state import SessionState, StageState
from ensemble.scheduler.queue import Scheduler
from ensemble.scheduler.shape import Rules
from ensemble.views.planned import Placed
from resource_configs.topology import Topology


def play(state: SessionState, nodes: Mapping[str, Topology], rules: Rules) -> list[list[Placed]]:
    """Stages open in the order in which the pilot's core opens them. `state` is left as it is."""
    scheduler, tasks = Scheduler(nodes, rules), list(state.tasks.values())
    ahead = {pipeline: iter(pipeline.stages) for pipeline in state.pipelines.values()}
    ended: Counter[StageState] = Counter()
    movable = list(ahead)
    waves: list[list[Placed]] = []
    while True:
        for pipeline in movable:
            stage = next(ahead[pipeline], None)
            for task in stage.tasks if stage else ():
                scheduler.submit(task.index, task.spec.shape)
        wave = [Placed(tasks[index], layout, len(waves) + 1) for index, layout in scheduler.schedule()]
        if not wave:
            assert ended.total() == len(tasks), "a task that fits the job starts when the job is idle"
            return waves
        waves.append(wave)
        movable = []
        for task, _, _ in wave:
            scheduler.release(task.index)
            ended[task.stage] += 1
            if ended[task.stage] == len(task.stage.tasks):
                movable.append(task.stage.pipeline)
