"""Drives the pilot's core by events alone, and notes what it decides."""

from ensemble.journal.records import JobRequested, PilotStarted, PipelineAdded, Record
from ensemble.journal.state import SessionState
from ensemble.model.attempt import AttemptEnd
from ensemble.model.cause import Cause
from ensemble.model.shape import RankShape, Shape
from ensemble.model.task import PipelineSpec, StageSpec, TaskSpec
from ensemble.pilot.core import events
from ensemble.pilot.core.decisions import PilotCore
from ensemble.pilot.core.policy import Policy
from ensemble.scheduler.rules import Rules
from ensemble.session.messages import Request
from launch_methods.recipe import Program, Recipe
from resource_configs.topology import Topology, regular_cores

FAILURE = Cause("exit", "it failed")


class Run:
    """A workflow is a list of pipelines, each a list of stages, each a list of rank counts. Uids are `p.s.t`."""

    def __init__(self, workflow, on_failure="continue", nodes=2, cores=2):
        self.journal = [PipelineAdded(0, self._pipeline(p, stages)) for p, stages in enumerate(workflow)]
        self.journal += [JobRequested(0, 1, "jobs/1"), PilotStarted(0, "head")]
        self.core = PilotCore(SessionState(self.journal), Policy(on_failure))
        self.state, self.running, self.stopped = self.core.state, [], []
        node = Topology(regular_cores(1, cores, 1))
        self.tell(events.NodesJoined({f"n{i}": node for i in range(nodes)}, Rules()))

    @staticmethod
    def _pipeline(p, stages):
        def task(uid, ranks):
            return TaskSpec(uid, Shape((RankShape(ranks),)), Recipe((Program("x"),)))

        specs = (
            StageSpec(f"{p}.{s}", tuple(task(f"{p}.{s}.{t}", ranks) for t, ranks in enumerate(tasks)))
            for s, tasks in enumerate(stages)
        )
        return PipelineSpec(str(p), tuple(specs))

    def tell(self, *news):
        for action in self.core.step(len(self.journal), news):
            if isinstance(action, Record):
                self.journal.append(action)
            elif isinstance(action, events.StartTask):
                self.running.append(action.task.spec.uid)
            elif isinstance(action, events.StopTask):
                self.stopped.append(action.uid)

    def ask(self, message):
        self.tell(Request("user", self.state.answered.get("user", 0) + 1, message))

    def end(self, uid, cause=None):
        self.running.remove(uid)
        self.tell(events.TaskExited(uid, AttemptEnd(1 if cause else 0, cause)))

    def states(self):
        return [(task.state, task.cause and task.cause.kind) for task in self.state.tasks.values()]
