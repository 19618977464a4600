"""Where the ranks of a task go."""

import pytest

from ensemble.model.shape import WHOLE_GPU, RankShape, Shape
from ensemble.scheduler.rules import Rules
from tests.support.scheduler_audit import Audit, cluster, node, ranks_by_node, shape


def place(nodes, kind, **rules):
    audit = Audit(nodes, Rules(**rules))
    if not audit.scheduler.idle.fits(kind):
        return None
    task = audit.submit(kind)
    assert audit.schedule() == [task]
    assert audit.running[task] == audit.scheduler.idle.layout(kind)
    return audit.running[task]


def slots(layout):
    return [(rank.slot.cpus, rank.slot.gpus) for rank in layout.ranks()]


UNEVEN = {"small": node(2), "large": node(6), "medium": node(4)}


@pytest.mark.parametrize(
    ("ranks", "rules", "expected"),
    [
        (4, {}, [("medium", 4)]),
        (8, {}, [("large", 6), ("small", 2)]),
        (8, {"ordered_nodes": True}, [("small", 2), ("large", 6)]),
        (10, {"uniform_nodes": True}, [("large", 6), ("medium", 4)]),
        (8, {"uniform_nodes": True, "ordered_nodes": True}, [("large", 6), ("medium", 2)]),
        (11, {"uniform_nodes": True}, None),
        (7, {"single_node": True}, None),
        (13, {}, None),
    ],
)
def test_a_task_takes_as_few_nodes_as_its_launcher_allows(ranks, rules, expected):
    layout = place(UNEVEN, shape(ranks), **rules)
    assert (layout and list(ranks_by_node(layout).items())) == expected


def test_ranks_per_node_is_kept_even_if_the_task_must_wait():
    audit = Audit(cluster(3, node(4)))
    blockers = [audit.submit(shape(cores=3)) for _ in range(2)]
    task = audit.submit(shape(4, ranks_per_node=2))
    assert audit.schedule() == blockers
    audit.release(blockers[0])
    assert audit.schedule() == [task]
    assert list(ranks_by_node(audit.running[task]).values()) == [2, 2]


def test_ranks_per_node_is_an_upper_limit_where_no_node_holds_that_many():
    assert list(ranks_by_node(place(cluster(2, node(4)), shape(8, ranks_per_node=6))).values()) == [4, 4]


def test_rank_groups_keep_their_order_and_gpu_ranks_get_the_near_cores():
    groups = (RankShape(1, cores=2), RankShape(2, cores=3, gpus=WHOLE_GPU))
    layout = place(cluster(1, node(8, gpus=2, sockets=2)), Shape(groups))
    assert slots(layout) == [((3, 7), ()), ((0, 1, 2), (0,)), ((4, 5, 6), (1,))]


def test_ranks_without_gpus_leave_the_only_gpu_node_to_a_later_group():
    groups = (RankShape(4, cores=1), RankShape(2, cores=4, gpus=WHOLE_GPU))
    layout = place({"gpu": node(8, gpus=2), "cpu": node(4)}, Shape(groups))
    assert ranks_by_node(layout) == {"cpu": 4, "gpu": 2}


def test_loose_threads_and_whole_cores_fill_one_node_together():
    groups = (RankShape(3, threads=1), RankShape(1, cores=1), RankShape(1, threads=1))
    assert slots(place(cluster(1, node(2, threads=4)), Shape(groups)))[3] == ((0, 1, 2, 3), ())
    assert place(cluster(1, node(2, threads=4)), Shape((*groups, RankShape(1)))) is None


def test_unequal_gpu_shares_are_packed_the_largest_first():
    groups = (RankShape(2, gpus=400_000), RankShape(2, gpus=600_000))
    layout = place(cluster(1, node(4, gpus=2)), Shape(groups))
    assert [gpus for _, gpus in slots(layout)] == [(0,), (1,), (0,), (1,)]


def test_three_thirds_fill_one_gpu_and_leave_the_other_whole():
    audit = Audit(cluster(1, node(8, gpus=2)))
    tasks = [audit.submit(shape(gpus=share)) for share in (1 / 3, 1 / 3, 1 / 3, 1, 1 / 3)]
    assert audit.schedule() == tasks[:4]


def test_a_share_opens_another_gpu_rather_than_run_on_far_cores():
    layout = place(cluster(1, node(10, gpus=2, sockets=2)), shape(2, cores=4, gpus=0.5))
    assert slots(layout) == [((0, 1, 2, 3), (0,)), ((5, 6, 7, 8), (1,))]


def test_work_without_gpus_leaves_each_gpu_a_near_core():
    audit = Audit(cluster(1, node(8, gpus=2, sockets=2)))
    for _ in range(6):
        audit.submit(shape())
    task = audit.submit(shape(2, gpus=1))
    audit.schedule()
    assert slots(audit.running[task]) == [((3,), (0,)), ((7,), (1,))]


@pytest.mark.parametrize(("share_cores", "at_once"), [(False, 2), (True, 4)])
def test_tasks_share_a_core_only_if_the_run_says_so(share_cores, at_once):
    audit = Audit(cluster(1, node(2, threads=2)), Rules(share_cores=share_cores))
    for _ in range(5):
        audit.submit(shape())
    assert len(audit.schedule()) == at_once


def test_memory_limits_the_ranks_on_a_node_only_where_it_is_known():
    kind = shape(4, memory_mb=400)
    assert list(ranks_by_node(place(cluster(2, node(memory_mb=1000)), kind)).values()) == [2, 2]
    assert list(ranks_by_node(place(cluster(2, node()), kind)).values()) == [4]


def test_a_pretended_node_with_twelve_gpus_runs_two_six_rank_tasks_at_once():
    audit = Audit(cluster(1, node(48, gpus=12)), Rules(share_cores=True))
    tasks = [audit.submit(shape(6, threads=4, gpus=1)) for _ in range(3)]
    assert audit.schedule() == tasks[:2]
    assert sorted(gpu for task in tasks[:2] for _, (gpu,) in slots(audit.running[task])) == list(range(12))


def test_a_gpu_whose_near_cores_belong_to_another_job_is_still_used():
    part = node(8, gpus=2, sockets=2).with_cpus({0, 1}).with_gpus({1})
    assert slots(place({"shared": part}, shape(gpus=1))) == [((0,), (1,))]
