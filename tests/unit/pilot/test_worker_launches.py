"""The pilot goes on only with workers whose launch will last."""

import asyncio
from types import SimpleNamespace

import pytest

from ensemble.pilot import worker_launches
from ensemble.pilot.startup import Startup
from ensemble.pilot.worker_launches import WorkerLaunches
from launch_methods.base import LauncherCall

NODES = ["node1", "node2", "node3", "node4"]
OTHERS = ["node1", "node2", "node4"]
LAUNCH_FAILED = """\
srun: error: Task launch for StepId=1.0 failed on node node3: Communication connection failure
srun: error: Application launch failed: Communication connection failure
"""


class Connections:
    def __init__(self):
        self.connected, self.probes = set(), {}

    def has(self, node):
        return node in self.connected

    def expect_again(self, node):
        self.connected.discard(node)
        self.probes.pop(node, None)


class Job:
    """Plays the launcher's processes, the workers and the clock around the real `WorkerLaunches`."""

    def __init__(self, directory):
        self.now, self.calls, self.ends = 0.0, {}, {}
        self.log = directory / "pilot.log"
        self.log.touch()
        self.connections = Connections()

    def start(self, title, call, directory, may_end):
        self.calls[title] = list(call.argv)

    def end_of(self, title):
        return self.ends.get(title)

    def end_last_launch(self):
        self.ends[list(self.calls)[-1]] = "it ended with status 1"

    def join(self, nodes):
        self.connections.connected.update(nodes)
        self.connections.probes |= {node: {} for node in nodes}

    def leave(self, nodes):
        self.connections.connected.difference_update(nodes)


@pytest.fixture
def job(tmp_path, monkeypatch):
    job = Job(tmp_path)
    monkeypatch.setattr(worker_launches, "time", SimpleNamespace(monotonic=lambda: job.now))
    session = SimpleNamespace(log=job.log, shared=tmp_path)
    job.launches = WorkerLaunches(session, job.connections, job, LauncherCall, adapt=lambda _: False)
    job.launches.start(NODES)
    return job


@pytest.mark.parametrize(("joined", "seconds"), [(OTHERS, 1), (NODES, 0)])
def test_a_launch_that_failed_on_a_node_is_awaited_and_repeated(job, joined, seconds):
    job.join(joined)
    job.log.write_text(LAUNCH_FAILED)
    job.now += seconds
    assert not job.launches.are_settled()
    job.end_last_launch()
    assert not job.launches.are_settled()
    assert list(job.calls.values()) == [NODES, OTHERS]
    job.join(OTHERS)
    assert job.launches.are_settled()


def test_a_launch_goes_on_without_a_worker_that_has_exited(job):
    job.join(OTHERS)
    job.log.write_text("srun: error: node3: task 2: Exited with exit code 1\n")
    job.now += 1
    assert job.launches.are_settled()
    assert list(job.calls.values()) == [NODES]


def test_a_launch_whose_workers_have_all_left_is_awaited_and_repeated(job):
    job.join(NODES)
    job.leave(NODES)
    assert not job.launches.are_settled()
    job.now += 30
    assert not job.launches.are_settled()
    job.end_last_launch()
    assert not job.launches.are_settled()
    assert list(job.calls.values()) == [NODES, NODES[:2], NODES[2:]]


def test_a_late_greeting_from_a_dead_launch_does_not_count_for_the_next(job):
    job.log.write_text(LAUNCH_FAILED)
    job.end_last_launch()
    assert not job.launches.are_settled()
    job.join(OTHERS)
    job.leave(["node4"])
    assert not job.launches.are_settled()
    job.join(["node4"])
    assert job.launches.are_settled()


def test_nodes_whose_workers_have_left_are_given_up_together(job):
    job.join(NODES)
    job.leave(NODES[2:])
    assert not job.launches.are_settled()
    job.now += 11
    assert job.launches.are_settled()


def test_no_launch_is_started_once_the_wait_for_the_workers_is_over(job):
    def are_settled_just_before_the_end():
        answer = job.launches.are_settled()
        job.end_last_launch()
        return answer

    job.join(NODES)
    startup = SimpleNamespace(_connections=SimpleNamespace(size=len(NODES), nodes=NODES))
    assert asyncio.run(Startup._until(startup, are_settled_just_before_the_end))
    assert list(job.calls.values()) == [NODES]
