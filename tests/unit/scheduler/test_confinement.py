"""Tasks that are confined to some nodes or avoid some, and places that are taken for good."""

from random import Random
from unittest.mock import patch

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ensemble.client.job.fit import explain
from ensemble.scheduler import pool, zone
from ensemble.scheduler.needs import Needs
from ensemble.scheduler.queue import Scheduler
from ensemble.scheduler.rules import Rules
from ensemble.scheduler.waiting import Waiting
from tests.support.scheduler_audit import Audit, cluster, node, ranks_by_node, shape
from tests.support.scheduler_strategies import (
    STEPS,
    clusters,
    has_room,
    in_cores,
    plain_shapes,
    randoms,
    rule_sets,
    shapes,
)

# So that zones of both kinds, listed and masked, occur on a few nodes.
thresholds = st.sampled_from([1, 64])
kind_lists = st.lists(shapes, min_size=1, max_size=4)
services = st.lists(plain_shapes, max_size=2)


def on(*names):
    return frozenset(names)


def some(nodes, random):
    return frozenset(random.sample([*nodes, "elsewhere"], random.randint(1, len(nodes))))


def play(audit, kinds, random):
    for _ in range(70):
        step, kind = random.choice(STEPS), random.choice(kinds)
        only = random.choice([None, some(audit.nodes, random), some(audit.nodes, random)])
        avoid = random.choice([(), (), some(audit.nodes, random)])
        if step == "submit" and audit.scheduler.idle.fits(kind, only):
            audit.submit(kind, only=only, avoid=avoid)
        elif step == "schedule":
            yield audit.schedule()
        elif step == "release" and audit.running:
            audit.release(random.choice(list(audit.running)))
        elif step in ("withdraw", "again") and audit.waiting:
            audit.withdraw(task := random.choice(audit.waiting))
            if step == "again" and audit.scheduler.idle.fits(kind, only):
                audit.submit(kind, task, only, avoid)
        elif step == "lose" and random.random() < 0.3:
            audit.remove_node(random.choice(list(audit.nodes)))


@settings(max_examples=150)
@given(clusters(), rule_sets, services, kind_lists, thresholds, randoms)
def test_every_task_runs_where_it_may_and_beside_the_services(nodes, rules, lasting, kinds, few, random):
    with patch.object(zone, "_FEW", few):
        audit = Audit(nodes, rules)
        for kind in lasting:
            assert audit.scheduler.idle.layout(kind) == audit.occupy(kind)
        list(play(audit, kinds, random))
        audit.finish()
    assert audit.waiting == []


@settings(max_examples=150)
@given(clusters(), rule_sets, st.lists(plain_shapes, min_size=1, max_size=4), thresholds, st.integers())
def test_sleeping_lines_and_quick_tests_miss_no_start(nodes, rules, kinds, few, seed):
    # Where order matters the search is greedy, and may succeed on less than it has failed on.
    rules = rules._replace(ordered_nodes=False)

    def starts():
        return list(play(Audit(nodes, rules), kinds, Random(seed)))

    def wake_all(waiting, _):
        for head in waiting.heads[1:]:
            waiting.set_awake(head.line, True)

    with patch.object(zone, "_FEW", few):
        with patch.object(pool, "_FEW_BUCKETS", 0):
            thrifty = starts()
        with patch.object(Waiting, "wake_at", wake_all), patch.object(Needs, "may_fit", lambda *_: True):
            assert starts() == thrifty


@given(clusters(), services, st.lists(plain_shapes.map(in_cores), max_size=10), thresholds, randoms)
def test_a_task_starts_exactly_when_its_nodes_have_room(nodes, lasting, kinds, few, random):
    with patch.object(zone, "_FEW", few):
        audit = Audit(nodes)
        for kind in lasting:
            audit.occupy(in_cores(kind))
        for task, kind in enumerate(kinds):
            only = some(nodes, random)
            audit.shapes[task], audit.preferred[task] = kind, only & set(nodes)
            assert audit.scheduler.idle.fits(kind, only) == has_room(audit, task)
            if audit.scheduler.idle.fits(kind, only):
                audit.submit(kind, task, only & set(nodes))
        audit.schedule()
        while audit.running:
            assert not (audit.waiting and has_room(audit, audit.waiting[0]))
            audit.release(random.choice(list(audit.running)))
            audit.schedule()
    assert audit.waiting == []


@settings(max_examples=50)
@given(clusters(), rule_sets, shapes, st.lists(plain_shapes, min_size=1, max_size=3), thresholds, randoms)
def test_no_stream_of_later_tasks_starves_a_confined_one(nodes, rules, wide, kinds, few, random):
    with patch.object(zone, "_FEW", few):
        audit, only = Audit(nodes, rules), some(nodes, random)
        assume(audit.scheduler.idle.fits(wide, only))
        stream = [(kind, where) for kind in [shape(), *kinds] for where in (None, some(nodes, random))]
        stream = [pair for pair in stream if audit.scheduler.idle.fits(*pair)]
        for kind, where in stream:
            audit.submit(kind, only=where)
        audit.schedule()
        for task in list(audit.waiting):
            audit.withdraw(task)
        task = audit.submit(wide, only=only)
        for _ in range(3 if rules.max_launches else 2):
            for other in list(audit.running):
                for kind, where in stream:
                    audit.submit(kind, only=where)
                if task in audit.schedule():
                    return
                audit.release(other)
        assert task in audit.schedule()


def test_a_confined_task_waits_for_its_node_while_others_are_free():
    audit = Audit(cluster(3, node(1)))
    first, second = (audit.submit(shape(), only=on("n1")) for _ in range(2))
    assert audit.schedule() == [first]
    audit.release(first)
    assert audit.schedule() == [second]


def test_nodes_are_avoided_as_they_were_at_submission_and_only_if_the_task_can_do_without():
    audit, used = Audit(cluster(3, node(1))), {"n0", "n1"}
    first, second = audit.submit(shape(), avoid=used), audit.submit(shape(), avoid=used)
    wide = audit.submit(shape(2), avoid=used)
    used.clear()
    assert audit.schedule() == [first, wide]
    audit.release(wide)
    assert audit.schedule() == []
    audit.release(first)
    assert audit.schedule() == [second]


def test_a_lost_node_strands_who_needed_it_but_not_who_preferred_it():
    audit = Audit(cluster(2, node(1)))
    busy = audit.submit(shape(2))
    audit.schedule()
    needs, prefers = audit.submit(shape(), only=on("n1")), audit.submit(shape(), avoid=["n0"])
    audit.submit(shape())
    assert audit.remove_node("n1") == [needs]
    audit.release(busy)
    assert audit.schedule() == [prefers]


def test_the_end_of_a_drain_wakes_the_tasks_that_it_kept_off_their_node():
    audit = Audit(cluster(2, node(2)))
    _, early = audit.submit(shape(2), only=on("n1")), audit.submit(shape(), only=on("n0"))
    wide, blocked = audit.submit(shape(2), only=on("n0")), audit.submit(shape(), only=on("n1"))
    _, kept_off = (audit.submit(shape(), only=on("n0")) for _ in range(2))
    audit.schedule()
    audit.release(early)
    assert audit.schedule() == []
    audit.withdraw(wide)
    assert audit.schedule() == [kept_off]
    assert audit.waiting == [blocked]


@pytest.mark.parametrize("few", [0, 64])
def test_a_launch_that_ends_elsewhere_starts_a_task_whose_node_was_already_free(few):
    with patch.object(zone, "_FEW", few):
        audit = Audit(cluster(4, node(1)), Rules(max_launches=1))
        _, single = (audit.submit(shape(), only=on(name)) for name in ("n0", "n1"))
        audit.submit(shape(), only=on("n0"))
        held = audit.submit(shape(mpi=True), only=on("n1"))
        launched = audit.submit(shape(mpi=True), only=on("n2"))
        assert launched in audit.schedule()
        audit.release(single)
        assert audit.schedule() == []
        audit.release(launched)
        assert audit.schedule() == [held]


def test_no_nodes_or_another_jobs_nodes_hold_nothing():
    scheduler = Scheduler(cluster(2, node()), Rules())
    assert [scheduler.idle.fits(shape(), only) for only in (on(), on("x"), on("x", "n1"))] == [
        False,
        False,
        True,
    ]


def test_an_occupied_place_is_gone_for_good():
    scheduler = Scheduler(cluster(2, node()), Rules())
    assert scheduler.idle.fits(shape(8))
    assert ranks_by_node(scheduler.occupy(shape(3))) == {"n0": 3}
    assert scheduler.occupy(shape(6)) is None
    assert not scheduler.idle.fits(shape(8))
    assert ranks_by_node(scheduler.idle.layout(shape(5))) == {"n1": 4, "n0": 1}


def test_a_service_keeps_its_launch():
    scheduler = Scheduler(cluster(2, node()), Rules(max_launches=1))
    assert scheduler.occupy(shape(2))
    assert (scheduler.idle.fits(shape(2)), scheduler.idle.fits(shape())) == (False, True)


def test_too_much_scratch_is_explained_like_memory():
    nodes = cluster(2, node(scratch_mb=1000))
    said = [
        explain(shape(n, scratch_mb=mb), nodes, Rules(), "m", "submitted") for n, mb in ((1, 1200), (3, 600))
    ]
    assert said[0].startswith(
        "each rank needs 1,200 MB of local scratch, but a node of m has 1,000 MB. Lower lfs"
    )
    assert said[1].startswith("its 3 ranks need 3 nodes, but the job has 2.")
    assert "1,200 MB of local scratch" in explain(shape(2, scratch_mb=600), nodes, Rules(), "m", "local")
