"""Finds the waves in which a workflow's tasks start, if all take equally long and none fails."""

from collections.abc import Mapping

from ensemble.coordinator.core.policy import Policy
from ensemble.journal.records import (
    CallbackDue,
    GroupsDefined,
    JobRequested,
    PilotStarted,
    PipelineAdded,
    Record,
)
from ensemble.journal.state import SessionState
from ensemble.model.attempt import AttemptEnd
from ensemble.model.results import Results
from ensemble.pilot.core import events
from ensemble.pilot.core.decisions import PilotCore
from ensemble.scheduler.rules import Rules
from ensemble.session.messages import Request, Update
from ensemble.views.planned import Placed
from resource_configs.topology import Topology

_SUCCESS = AttemptEnd(exit_code=0)
_WITH_RESULTS = AttemptEnd(exit_code=0, results=Results(rules="planned"))
"""The core keeps the whole object of a copy whose results are yet to be taken."""


def simulate(state: SessionState, nodes: Mapping[str, Topology], rules: Rules) -> list[list[Placed]]:
    """Runs the workflow through the pilot's own core, and returns the tasks that start in each wave.

    Files are staged in no time, and callbacks change nothing. `state` is left as it is.
    """
    added: list[Record] = [
        GroupsDefined(0, state.groups),
        *(PipelineAdded(0, each.spec) for each in state.pipelines.values()),
    ]
    core = PilotCore(SessionState([*added, JobRequested(0, 1, ""), PilotStarted(0, "")]), Policy())
    waves: list[list[Placed]] = []
    pending_events: list[events.Event] = [events.NodesJoined(nodes, rules)]
    updates = 0
    while pending_events:
        wave, ends = [], list[events.Event]()
        number = len(waves) + 1
        while pending_events:
            # A wave takes a second: tasks that end at once would be prefetched by workers, and not be placed.
            actions, pending_events = core.step(len(waves), pending_events), []
            for action in actions:
                if isinstance(action, events.StartTask):
                    task, spec = action.task, action.task.spec
                    wave.append(Placed(state, spec.uid, task.index, spec.shape, action.layout, number))
                    if not task.stage.pipeline.spec.services:
                        ends.append(events.TaskExited(spec.uid, _WITH_RESULTS if spec.results else _SUCCESS))
                elif isinstance(action, events.StageFiles):
                    pending_events.append(events.Staged(action.task.spec.uid, None))
                elif isinstance(action, CallbackDue):
                    updates += 1
                    pending_events.append(Request("plan", updates, Update(answered=action.pipeline)))
        if wave:
            waves.append(wave)
        pending_events = ends
    return waves
