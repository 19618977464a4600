"""The order in which tasks start."""

import pytest

from ensemble.scheduler.queue import Scheduler
from ensemble.scheduler.rules import Rules
from tests.support.scheduler_audit import Audit, cluster, node, ranks_by_node, shape


def busy(nodes=1, cores=4, **rules):
    """Every core runs a task; they are numbered from 0."""
    audit = Audit(cluster(nodes, node(cores)), Rules(**rules))
    for _ in range(nodes * cores):
        audit.submit(shape())
    assert len(audit.schedule()) == nodes * cores
    return audit


def end(audit, *tasks):
    """Ends tasks one at a time, and returns what starts."""
    started = []
    for task in tasks:
        audit.release(task)
        started += audit.schedule()
    return started


def overtaken(audit, wide):
    """Submits `wide` and many small tasks, and lets all that ran before them end."""
    before = list(audit.running)
    task = audit.submit(wide)
    for _ in range(50):
        audit.submit(shape())
    return task, end(audit, *before)


def test_tasks_start_by_priority_then_by_age():
    audit = busy(cores=1)
    low, first, high, second = (audit.submit(shape(priority=p)) for p in (-1, 0, 5, 0))
    other_shape = audit.submit(shape(cores=1, priority=3))
    order = []
    while audit.waiting:
        order += end(audit, *audit.running)
    assert order == [high, other_shape, first, second, low]


def test_small_tasks_fill_gaps_until_only_they_are_in_the_way():
    audit = busy()
    wide, fillers = overtaken(audit, shape(4))
    assert len(fillers) == 3
    assert end(audit, *fillers) == [wide]


def test_nothing_is_drained_while_an_earlier_task_is_in_the_way():
    audit = busy()
    audit.submit(shape(4))
    for _ in range(50):
        audit.submit(shape())
    fillers = end(audit, 1, 2, 3)
    for _ in range(10):
        fillers = end(audit, *fillers)
        assert len(fillers) == 3


def test_the_drained_node_is_not_the_one_with_a_task_that_never_ends():
    audit = busy(nodes=2)
    wide = audit.submit(shape(cores=4))
    for _ in range(50):
        audit.submit(shape())
    fillers = end(audit, *range(1, 8))
    started = end(audit, *fillers)
    assert wide in started
    assert len(audit.running) == 5, "the other node stays full"


def test_an_urgent_task_passes_a_drain_without_undoing_it():
    audit = busy()
    wide, fillers = overtaken(audit, shape(4))
    urgent = audit.submit(shape(priority=1))
    assert audit.schedule() == [urgent]
    assert end(audit, urgent, *fillers) == [wide]


def test_withdrawing_the_wide_task_opens_the_drained_nodes():
    audit = busy()
    wide, _ = overtaken(audit, shape(4))
    audit.withdraw(wide)
    assert len(audit.schedule()) == 1


def test_a_withdrawn_task_can_come_again_at_the_back():
    audit = busy(cores=1)
    first, second, third = (audit.submit(shape()) for _ in range(3))
    audit.withdraw(second)
    audit.submit(shape(), second)
    assert end(audit, 0, first, third) == [first, third, second]


def test_withdrawing_a_task_that_does_not_wait_leaves_no_trace():
    audit = busy(cores=1)
    audit.scheduler.withdraw(0)
    audit.release(0)
    audit.submit(shape(), 0)
    assert audit.schedule() == [0]


def test_a_lost_node_strands_only_the_tasks_that_needed_it():
    audit = busy(nodes=2)
    wide, withdrawn, small = audit.submit(shape(8)), audit.submit(shape(8)), audit.submit(shape(4))
    audit.withdraw(withdrawn)
    assert audit.remove_node("n0") == [wide]
    assert audit.remove_node("n0") == []
    assert end(audit, *range(8)) == [small]
    assert ranks_by_node(audit.running[small]) == {"n1": 4}


def test_a_drain_moves_when_its_node_is_lost():
    audit = busy(nodes=2)
    wide, _ = overtaken(audit, shape(cores=4))
    audit.remove_node("n0")
    audit.schedule()
    assert wide in end(audit, *audit.running)


def test_the_launch_cap_holds_only_launched_tasks():
    audit = Audit(cluster(4, node()), Rules(max_launches=2))
    first, second, third = (audit.submit(shape(2)) for _ in range(3))
    single = audit.submit(shape())
    assert audit.schedule() == [first, second, single]
    assert end(audit, single) == []
    assert end(audit, first) == [third]


def test_with_launch_all_the_cap_holds_every_task():
    audit = Audit(cluster(1, node()), Rules(max_launches=2, launch_all=True))
    tasks = [audit.submit(shape()) for _ in range(3)]
    assert audit.schedule() == tasks[:2]


def test_a_task_held_by_the_launch_cap_drains_nothing():
    audit = Audit(cluster(2, node()), Rules(max_launches=1))
    running, held = audit.submit(shape(2)), audit.submit(shape(4))
    for _ in range(50):
        audit.submit(shape())
    fillers = audit.schedule()[1:]
    for _ in range(3):
        fillers = end(audit, *fillers)
        assert len(fillers) == 6
    assert held in end(audit, running, *fillers)


def test_a_node_takes_no_more_launched_tasks_than_the_site_allows():
    audit = Audit(cluster(2, node(16)), Rules(max_launches_per_node=3))
    launched = [audit.submit(shape(2)) for _ in range(7)]
    single = audit.submit(shape())
    assert audit.schedule() == [*launched[:6], single]
    assert end(audit, launched[0]) == [launched[6]]


@pytest.mark.parametrize("resource", ["memory_mb", "scratch_mb"])
def test_like_single_ranks_start_only_as_far_as_memory_and_scratch_go(resource):
    audit = Audit(cluster(2, node(8, **{resource: 1000})))
    for _ in range(16):
        audit.submit(shape(**{resource: 300}))
    assert len(audit.schedule()) == 6
    assert len(end(audit, 0, 1)) == 2


def test_a_task_that_needs_more_memory_does_not_inherit_a_place():
    audit = Audit(cluster(1, node(2, memory_mb=1000)))
    for memory_mb in (300, 300, 800):
        audit.submit(shape(memory_mb=memory_mb))
    assert len(audit.schedule()) == 2
    assert audit.scheduler.first_if_like(shape(memory_mb=300)) is None
    assert (end(audit, 0), end(audit, 1)) == ([], [2])


def test_a_task_can_come_again_with_the_turn_that_it_has_had():
    scheduler = Scheduler(cluster(1, node(2)), Rules())
    for _ in range(2):
        scheduler.submit(1, shape(), turn=7)
        assert [task for task, _ in scheduler.schedule()] == [1]
        scheduler.release(1)


def test_turns_that_were_issued_beforehand_come_before_later_tasks():
    scheduler = Scheduler(cluster(1, node(4)), Rules())
    scheduler.submit(0, shape())
    first = scheduler.issue_turns(2)
    scheduler.submit(3, shape())
    scheduler.submit(2, shape(), turn=first + 1)
    scheduler.submit(1, shape(), turn=first)
    assert [task for task, _ in scheduler.schedule()] == [0, 1, 2, 3]


def test_the_next_task_of_a_shape_gets_the_very_layout_that_was_freed():
    audit = Audit(cluster(4, node(4)))
    tasks = [audit.submit(shape(8)) for _ in range(3)]
    audit.schedule()
    freed = audit.running[1]
    assert end(audit, 1) == tasks[2:]
    assert audit.running[2] is freed


def test_a_scattered_place_is_not_passed_on_if_a_better_one_has_come_free():
    audit = busy(nodes=2)
    first, second = audit.submit(shape(4)), audit.submit(shape(4))
    audit.release(0, 1, 4, 5)
    assert audit.schedule() == [first]
    audit.release(2, 3, first)
    assert audit.schedule() == [second]
    assert ranks_by_node(audit.running[second]) == {"n0": 4}


def test_equal_places_are_one_object_also_if_nothing_waited_in_between():
    audit, layouts = Audit(cluster(1, node(2))), []
    for _ in range(5):
        tasks = [audit.submit(shape()) for _ in range(2)]
        audit.schedule()
        layouts += audit.running.values()
        end(audit, *tasks)
    assert len(set(map(id, layouts))) == 2
