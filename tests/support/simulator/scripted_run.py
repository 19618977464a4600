"""Lets a test tell the core what happens, event by event. No task ends until the test says so."""

from ensemble.coordinator.core.policy import Policy
from ensemble.journal.records import JobRequested, PilotStarted, PipelineAdded
from ensemble.journal.state import SessionState
from ensemble.model.shape import RankShape, Shape
from ensemble.model.task import PipelineSpec, StageSpec, TaskSpec
from ensemble.pilot.core import events
from ensemble.scheduler.rules import Rules
from ensemble.session.messages import Request
from launch_methods.recipe import Program, Recipe
from resource_configs.topology import Topology, regular_cores
from tests.support.simulator.driver import CoreDriver
from tests.support.simulator.timeline import Timeline
from tests.support.simulator.workers import ENDLESS, Fate, Workers


class Run:
    """A workflow is a list of pipelines, each a list of stages, each a list of rank counts. Uids are `p.s.t`."""

    def __init__(self, workflow, on_failure="continue", nodes=2, cores=2):
        self.journal = [PipelineAdded(0, self._pipeline(p, stages)) for p, stages in enumerate(workflow)]
        self.journal += [JobRequested(0, 1, "jobs/1"), PilotStarted(0, "head")]
        self.state, self._timeline = SessionState(self.journal), Timeline()
        self._workers = Workers(self._timeline, lambda task: ENDLESS)
        self._driver = CoreDriver(self.state, Policy(on_failure), self.journal.extend, self._workers.perform)
        self.core, self.stopped = self._driver.core, self._workers.stopped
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

    @property
    def running(self):
        return list(self._workers.running)

    def tell(self, *news, at=None):
        """Has the core take a step. Unless `at` gives the time, each record so far counts as a second."""
        self._timeline.now = at or max(self._timeline.now, len(self.journal))
        return self._driver.step(self._timeline.now, [*self._workers.take_news(), *news])

    def ask(self, message):
        self.tell(Request("user", self.state.answered.get("user", 0) + 1, message))

    def end(self, uid, cause=None, successor=None, at=None):
        self._workers.end(self._workers.running[uid], Fate(cause=cause), successor)
        return self.tell(at=at)

    def states(self):
        return [(task.state, task.cause and task.cause.kind) for task in self.state.tasks.values()]
