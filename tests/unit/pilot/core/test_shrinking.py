"""Which nodes the core of a job among others gives back, and what it does in the meantime."""

import random

import pytest

from ensemble.coordinator.core.policy import Policy
from ensemble.journal import records
from ensemble.journal.state import SessionState
from ensemble.model.cause import Cause
from ensemble.model.shape import RankShape, Shape
from ensemble.model.task import PipelineSpec, StageSpec, TaskSpec
from ensemble.pilot.core import events
from ensemble.pilot.core.pooled import PooledCore
from ensemble.pilot.link import copies_for_a_job
from ensemble.pilot.signals import PREEMPTED
from ensemble.readiness.colocation import nodes_of
from ensemble.scheduler.rules import Rules
from launch_methods.recipe import Program, Recipe
from resource_configs.topology import Topology, regular_cores
from tests.support.simulator.timeline import Timeline
from tests.support.simulator.workers import ENDLESS, Fate, Workers

NODES = ("own", "b", "c", "d")


class Job:
    """A job whose nodes have one core each. Each step takes a second, and the test answers for the site."""

    def __init__(self):
        state = SessionState([records.JobRequested(0, 1, "jobs/1"), records.PilotStarted(0, "own")])
        self._core, self._timeline = PooledCore(state, Policy()), Timeline()
        self.workers, self.job = Workers(self._timeline, lambda task: ENDLESS), state.jobs[0]
        self.records, self.calls = [], []
        self.tell(events.NodesJoined(dict.fromkeys(NODES, Topology(regular_cores(1, 1, 1))), Rules(), "own"))

    def tell(self, *news):
        self._timeline.now += 1
        for action in self._core.step(self._timeline.now, [*self.workers.take_news(), *news]):
            if isinstance(action, records.AnyRecord):
                self.records.append(action)
            elif isinstance(action, events.ReleaseNodes):
                self.calls.append(action)
            else:
                self.workers.perform([action])

    def give(self, uid, ranks=1, **fields):
        spec = TaskSpec(uid, Shape((RankShape(ranks),)), Recipe((Program("x"),)), **fields)
        added = records.PipelineAdded(0, PipelineSpec("p", (StageSpec("s", (spec,)),)))
        opening = [added, records.JobRequested(0, 1, "jobs/1"), records.PilotStarted(0, "own")]
        session = SessionState([*opening, records.StageOpened(0, "p")])
        session.tasks[uid].holder = 1
        self.tell(events.TasksGiven(copies_for_a_job(session, (uid,))))

    def order(self, nodes):
        self.tell(records.JobShrinking(0, nodes, job=1))

    def end(self, uid, cause=None):
        self.workers.end(self.workers.running[uid], Fate(cause=cause))
        self.tell()

    def fill(self):
        """Starts a task on each node, and returns their uids by node."""
        for number in range(len(NODES)):
            self.give(f"t{number}")
        return {node: uid for uid in self.workers.running for node in self.nodes_of(uid)}

    def nodes_of(self, uid):
        return nodes_of(self.workers.running[uid].layout)

    def of_kind(self, kind):
        return [record for record in self.records if isinstance(record, kind)]


def test_nodes_go_as_they_become_idle_and_the_scripts_own_stays():
    job = Job()
    on = job.fill()
    job.order(2)
    job.give("next")
    job.end(on["c"])
    assert "next" not in job.workers.running
    job.end(on["own"])
    assert job.nodes_of("next") == {"own"}
    assert job.calls == [({"c"}, {"own", "b", "d"})]
    job.end(on["b"])
    job.end(on["d"])
    assert len(job.calls) == 1
    job.tell(events.NodeLost("c"), events.NodesGivenBack())
    job.tell()
    assert job.calls[1] == ({"b"}, {"own", "d"})
    job.tell(events.NodesGivenBack())
    job.tell(events.NodeLost("b"))
    assert list(job.job.released) == ["c", "b"] and not job.job.lost


def test_a_task_that_no_longer_fits_is_returned_as_unfit():
    job = Job()
    job.order(2)
    job.give("wide", ranks=3)
    job.tell(events.NodesGivenBack())
    assert [(each.uids, each.unfit) for each in job.of_kind(records.TasksReturned)] == [(("wide",), True)]


@pytest.mark.parametrize("later", [0, 3])
def test_a_later_order_frees_the_nodes_that_have_not_gone(later):
    job = Job()
    job.order(3)
    job.tell()
    job.order(1)
    job.order(later)
    job.give("wide", ranks=3)
    assert job.nodes_of("wide") == {"own", "b", "c"}
    job.tell(events.NodesGivenBack())
    job.tell()
    assert len(job.calls) == 1


def test_after_a_refusal_the_job_says_so_once_and_uses_its_nodes_until_it_asks_again():
    job = Job()
    job.order(1)
    job.tell()
    job.tell(events.NodeLost("d"), events.NodesKept("Access denied"))
    job.order(2)
    job.give("wide", ranks=3)
    assert job.nodes_of("wide") == {"own", "b", "c"} and list(job.job.lost) == ["d"]
    job.end("wide")
    job.tell()
    (notice,) = job.of_kind(records.Notice)
    assert "Access denied" in notice.message and len(job.calls) == 1 and not job.job.released
    for _ in range(62):
        job.tell()
    assert len(job.calls) == 2


def test_the_nodes_of_a_label_stay():
    job = Job()
    on = job.fill()
    job.end(on["d"])
    job.give("labelled", colocate="scratch")
    for uid in list(job.workers.running):
        job.end(uid)
    job.order(1)
    job.tell()
    assert job.calls == [({"b", "c"}, {"own", "d"})]


def test_a_preempted_job_returns_what_waits_and_what_has_saved():
    job = Job()
    on = job.fill()
    job.give("waits")
    job.tell(events.Preempted(PREEMPTED))
    assert job.job.closing.cause == PREEMPTED
    job.tell(job.job.closing)
    job.end(on["b"], Cause("exit", "it exited with status 3"))
    assert [each.uids for each in job.of_kind(records.TasksReturned)] == [("waits",), (on["b"],)]
    assert len(job.workers.running) == 3 and not job.workers.stopped


@pytest.mark.parametrize("seed", range(30))
def test_no_task_is_on_a_node_that_goes_and_none_is_left_waiting(seed):
    job, chance, answered = Job(), random.Random(seed), 0
    for number in range(40):
        match chance.randrange(4):
            case 0:
                job.order(chance.choice([0, 0, 1, 2, 3]))
            case 1:
                job.give(f"t{number}", chance.choice([1, 1, 2, 3]))
            case 2 if job.workers.running:
                job.end(chance.choice(list(job.workers.running)))
            case 3 if answered < len(job.calls):
                job.tell(events.NodesGivenBack() if chance.random() < 0.8 else events.NodesKept("no"))
                answered += 1
        gone = {*job.job.released, *(node for call in job.calls[answered:] for node in call.nodes)}
        assert "own" not in gone and all(gone.isdisjoint(job.nodes_of(uid)) for uid in job.workers.running)
    for _ in range(50):
        for uid in list(job.workers.running):
            job.end(uid)
        job.tell(*[events.NodesGivenBack()] * (len(job.calls) - answered))
        answered = len(job.of_kind(records.NodesReleased)) + len(job.of_kind(records.Notice))
    assert not job._core.state.unfinished
