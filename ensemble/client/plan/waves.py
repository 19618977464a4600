"""The waves in which a workflow's tasks start, if all take equally long and none fails."""

from collections.abc import Mapping

from ensemble.journal.records import CallbackDue, PipelineAdded
from ensemble.journal.state import SessionState
from ensemble.pilot.core import events
from ensemble.pilot.core.decisions import PilotCore
from ensemble.pilot.core.policy import Policy
from ensemble.scheduler.rules import Rules
from ensemble.session.messages import Update
from ensemble.views.planned import Placed
from resource_configs.topology import Topology


def play(state: SessionState, nodes: Mapping[str, Topology], rules: Rules) -> list[list[Placed]]:
    """By the pilot's own core. Files are staged in no time, and callbacks change nothing. `state` is left as it is."""
    core = PilotCore(
        SessionState(PipelineAdded(0, pipeline.spec) for pipeline in state.pipelines.values()), Policy()
    )
    waves: list[list[Placed]] = []
    news: list[events.Event] = [events.NodesJoined(nodes, rules)]
    updates = 0
    while news:
        wave = []
        while news:
            # A wave takes a second: tasks that end at once would be prefetched by workers, and not be placed.
            actions, news = core.step(len(waves), news), []
            for action in actions:
                if isinstance(action, events.StartTask):
                    wave.append(Placed(state.tasks[action.task.spec.uid], action.layout, len(waves) + 1))
                elif isinstance(action, events.StageFiles):
                    news.append(events.Staged(action.task.spec.uid, None))
                elif isinstance(action, CallbackDue):
                    news.append(Update(updates := updates + 1, answered=action.pipeline))
        waves += [wave] if wave else []
        news = [
            events.TaskExited(task.spec.uid, 0, None)
            for task, _, _ in wave
            if not task.stage.pipeline.spec.services
        ]
    return waves
