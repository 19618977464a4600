"""The work of a placement, counted in lines of Python run, since a clock would make these tests flaky."""

from functools import cache

import pytest

from ensemble.model.shape import WHOLE_GPU, RankShape, Shape
from ensemble.scheduler.queue import Scheduler
from ensemble.scheduler.rules import Rules
from tests.support.cost import lines_run
from tests.support.scheduler_audit import cluster, node, shape

NODE = node(4, gpus=2)


def turnover(nodes, waiting, kind_of, blocked=None):
    """The work of replacing ten tasks on a full job."""
    scheduler = Scheduler(cluster(nodes, NODE), Rules())
    for task in range(nodes * 4):
        scheduler.submit(task, shape())
    scheduler.schedule()
    if blocked:
        scheduler.submit(-1, blocked)
    for task in range(nodes * 4, nodes * 4 + waiting):
        scheduler.submit(task, kind_of(task))

    def replace_tasks(tasks):
        for task in tasks:
            scheduler.release(task)
            assert len(scheduler.schedule()) == 1

    replace_tasks(range(10))  # Fills the caches.
    return lines_run(lambda: replace_tasks(range(12, 22)))


def test_more_nodes_cost_nothing():
    assert turnover(1000, 50, lambda _: shape()) <= 1.1 * turnover(10, 50, lambda _: shape())


@pytest.mark.parametrize("kind_of", [lambda _: shape(), lambda task: shape(priority=-task)])
def test_more_waiting_tasks_cost_nothing(kind_of):
    assert turnover(10, 5000, kind_of) <= 1.1 * turnover(10, 50, kind_of)


@pytest.mark.parametrize("leader", [(), (RankShape(1, cores=2),)])
def test_a_wide_task_that_waits_costs_no_walk_over_the_nodes(leader):
    def cost(nodes):
        wide = Shape((*leader, RankShape(nodes - 1, cores=4, gpus=WHOLE_GPU)))
        return turnover(nodes, 50, lambda _: shape(), blocked=wide)

    assert cost(1000) <= 1.1 * cost(10)


def confined_turnover(nodes, zone_of, rules):
    """The same, with two tasks for each node that are confined, and of which one runs at most."""
    scheduler = Scheduler(cluster(nodes, NODE), rules)
    for task in range(2 * nodes):
        scheduler.submit(task, shape(gpus=2), zone_of(task % nodes, nodes))
    scheduler.schedule()

    def replace_tasks(tasks):
        for task in tasks:
            scheduler.release(task)
            assert len(scheduler.schedule()) == 1

    replace_tasks(range(10))
    return lines_run(lambda: replace_tasks(range(12, 22)))


def own_node(index, _):
    return frozenset({f"n{index}"})


@cache
def half(parity, nodes):
    return frozenset(f"n{index}" for index in range(parity, nodes, 2))


@pytest.mark.parametrize("zone_of", [own_node, lambda index, nodes: half(index % 2, nodes)])
@pytest.mark.parametrize("rules", [Rules(), Rules(max_launches=30, launch_all=True)])
def test_more_confined_tasks_on_more_nodes_cost_nothing(zone_of, rules):
    assert confined_turnover(1500, zone_of, rules) <= 1.1 * confined_turnover(150, zone_of, rules)


@pytest.mark.parametrize(
    "too_large",
    [lambda i: shape(1, cores=2, memory_mb=i), lambda i: shape(1, memory_mb=500 + i), lambda i: shape(5 + i)],
)
def test_a_shape_that_has_no_chance_costs_nothing(too_large):
    def cost(shapes):
        scheduler = Scheduler(cluster(100, node(4, memory_mb=1000)), Rules())
        for task in range(400):
            scheduler.submit(task, shape(memory_mb=250))
        for index in range(shapes):
            scheduler.submit(400 + index, too_large(index))
        for task in range(3):
            scheduler.schedule()
            scheduler.release(4 * task)
        return lines_run(scheduler.schedule)

    assert cost(210) <= 1.1 * cost(10)


def test_nodes_whose_room_is_all_different_and_too_small_cost_nothing():
    def cost(nodes):
        scheduler = Scheduler(cluster(nodes, node(2, memory_mb=10_000)), Rules())
        for task in range(nodes):
            scheduler.submit(task, shape(memory_mb=9000 + task))
        for task in range(nodes, nodes + 9):
            scheduler.submit(task, shape(memory_mb=8000 + task))
        for task in range(3):
            scheduler.schedule()
            scheduler.release(task)
        return lines_run(scheduler.schedule)

    assert cost(200) <= 1.5 * cost(20)


def test_a_wide_task_is_one_pattern_and_costs_little_for_each_node():
    scheduler = Scheduler(cluster(2000, node(64, gpus=8)), Rules())
    scheduler.submit(0, shape(16000, cores=8, gpus=1))
    started = []
    assert lines_run(lambda: started.extend(scheduler.schedule())) < 2000 * 250
    assert [(len(run.nodes), len(run.slots)) for run in started[0][1].runs] == [(2000, 8)]
