"""What scaling promises, for random pools, limits, graphs and sites."""

import random

import pytest

from ensemble.coordinator.core.policy import Policy
from ensemble.journal import node_hours
from ensemble.model.states import DONE, RUNNING, WAITING
from ensemble.model.task import RunningLimit
from ensemble.scheduler.idle_job import IdleJob
from ensemble.session.config import usable_seconds
from tests.support.scaling_bench import Bench, pool
from tests.support.simulator.specs import after, node, pipeline, stage, task

TICK = 20


def random_pool(name, rng):
    nodes = rng.choice([1, 2, 5])
    return pool(
        name,
        nodes,
        rng.choice([10, 30]),
        node(gpus=rng.choice([0, 2])),
        max_jobs=rng.randint(1, 3),
        shrink=rng.random() < 0.3,
        min_nodes=rng.choice([0, 0, 1, min(2, nodes)]),
        min_minutes=rng.choice([0, 0, 6]),
        queue=rng.choice("qr"),
        max_submitted=rng.choice([0, 0, 0, 1, 2]),
        submit_from_jobs=rng.random() < 0.8,
    )


def fits(spec, kind, nodes, minutes):
    idle = IdleJob({f"n{i}": kind.node for i in range(nodes)}, kind.rules)
    has_time = spec.duration <= usable_seconds(minutes, local=False)
    return spec.pool in ("", kind.name) and has_time and idle.fits(spec.shape)


def fits_a_pool(spec, pools):
    return any(fits(spec, each, each.settings.job.nodes, each.settings.job.minutes) for each in pools)


def random_stages(prefix, rng, pools, may_not_fit):
    for name in (prefix + letter for letter in "abc"[: rng.randint(1, 3)]):
        tasks = []
        for entry in range(rng.randint(1, 3)):
            fields = {
                "ranks": rng.choice([1, 1, 4, 7]),
                "gpus": rng.choice([0, 0, 1]),
                "duration": rng.choice([0, 0, 60, 250, 900]),
                "pool": rng.choice(["", *(each.name for each in pools)]),
                "limit": rng.choice([None, None, RunningLimit(f"{name}{entry}", 2)]),
                "after": after(rng.choice(tasks)) if tasks and rng.random() < 0.4 else (),
            }
            if may_not_fit or fits_a_pool(task("", **fields), pools):
                tasks += [task(f"{name}{entry}.{i}", **fields) for i in range(rng.choice([1, 3, 9]))]
        yield stage(name, *tasks or [task(name)])


class Watched(Bench):
    """Checks each request against the state as it is when the step has ended."""

    checked = 0

    def _play(self):
        pools = self.state.pools
        for job in self.jobs[self.checked :]:
            kind, size = pools.named(job.pool), job.size
            tasks = [each for each in self.state.tasks.values() if each.ended is None]
            assert kind.least_nodes <= size.nodes <= kind.settings.job.nodes
            least = size.min_nodes or size.nodes, size.min_minutes or size.minutes
            suited = [each for each in tasks if fits(each.spec, kind, *least)]
            assert suited, "it could run no task"
            is_foreseen = any(each.state == RUNNING and each.spec.duration for each in tasks)
            assert size.after or is_foreseen or any(each.state in (WAITING, RUNNING) for each in suited)
            request, live = kind.settings.job, self.state.live_jobs
            assert sum(each.pool == job.pool for each in live) <= kind.max_jobs
            in_queue = [
                each
                for each in live
                if each.number <= job.number and each.settings.job.queue == request.queue
            ]
            assert len(in_queue) <= (request.max_submitted or len(live))
            assert node_hours.committed(self.jobs, self.now) <= (pools.max_node_hours or 1e9) + 1e-6
        self.checked = len(self.jobs)
        super()._play()


def play(seed):
    """Even seeds have neither faults nor limits, so that all their tasks have to get done."""
    rng, is_hard = random.Random(seed), seed % 2
    pools = [random_pool(name, rng) for name in "xyz"[: rng.randint(1, 3)]]
    pipelines = [
        pipeline(name, *random_stages(name, rng, pools, seed % 8 == 7)) for name in "pq"[: rng.randint(1, 2)]
    ]
    limits = rng.choice([{"max_node_hours": rng.uniform(0.1, 2)}, {"max_allocations": rng.randint(1, 5)}])
    waits = {each.name: rng.choice([0, 40, 300]) for each in pools}
    bench = Watched(
        pipelines,
        *pools,
        policy=Policy("stop_pipeline"),
        idle_seconds=rng.choice([0, 120]),
        **(limits if is_hard else {}),
    )
    specs = [each.spec for each in bench.state.tasks.values()]
    bench.seconds = {spec.name: rng.uniform(0.3, 1) * (spec.duration or 200) for spec in specs}
    if is_hard:
        bench.failing = {spec.name for spec in specs if rng.random() < 0.02}
        bench.refusal = lambda job: rng.choice(["limit", "other", *[""] * 8])
    while bench.step(TICK).state.ended is None:
        assert bench.now < 200_000, "it hangs"
        for job in bench.state.live_jobs:
            size = job.size
            is_due = job.handle and not job.started and bench.now - job.submitted >= waits[job.pool]
            if is_hard and job.handle and rng.random() < 0.01:
                bench.end(job.number, rng.choice(["pilot", "preempted", "canceled", "node_lost"]))
            elif is_due and not (size.after and bench.jobs[size.after - 1].ended is None):
                nodes = rng.randint(size.min_nodes or size.nodes, size.nodes)
                minutes = rng.randint(size.min_minutes or size.minutes, size.minutes)
                bench.start(job.number, nodes, minutes, setup=rng.uniform(0, 10))
        if rng.random() < 0.05:
            bench.hand_over()
    state = bench.state
    assert not state.live_jobs
    assert bench.node_hours <= (state.pools.max_node_hours or 1e9) + 1e-6
    assert state.state == DONE or (is_hard and (state.cause or bench.failing)), state.cause
    return bench


@pytest.mark.parametrize("seed", range(16))
def test_a_campaign_ends_within_its_limits_and_asks_only_for_jobs_that_have_work(seed):
    play(seed)
