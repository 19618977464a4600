"""The scheduler's promises, on random nodes and random work. `Audit` checks every layout on the way."""

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ensemble.scheduler.rules import Rules
from resource_configs.topology import Topology, regular_cores
from tests.support.scheduler_audit import Audit, shape
from tests.support.scheduler_strategies import (
    STEPS,
    clusters,
    has_room,
    in_cores,
    plain_shapes,
    randoms,
    rule_sets,
    shapes,
    topologies,
)


def play(audit, kinds, random, steps=60):
    """Random events, of which only those that make sense at the time happen."""
    for _ in range(steps):
        step, kind = random.choice(STEPS), random.choice(kinds)
        if step == "submit" and audit.scheduler.idle.fits(kind):
            audit.submit(kind)
        elif step == "schedule":
            audit.schedule()
        elif step == "release" and audit.running:
            audit.release(random.choice(list(audit.running)))
        elif step in ("withdraw", "again") and audit.waiting:
            audit.withdraw(task := random.choice(audit.waiting))
            if step == "again" and audit.scheduler.idle.fits(kind):
                audit.submit(kind, task)
        elif step == "lose" and random.random() < 0.3:
            audit.remove_node(random.choice(list(audit.nodes)))


@settings(max_examples=150)
@given(clusters(), rule_sets, st.lists(shapes, min_size=1, max_size=6), randoms)
def test_every_task_runs_and_nothing_is_given_twice(nodes, rules, kinds, random):
    audit = Audit(nodes, rules)
    play(audit, kinds, random)
    audit.finish()
    assert audit.waiting == []


@settings(max_examples=50)
@given(clusters(), rule_sets, st.lists(shapes, min_size=1, max_size=6), randoms)
def test_everything_is_returned(nodes, rules, kinds, random):
    audit = Audit(nodes, rules._replace(single_node=False, uniform_nodes=False, consecutive_nodes=False))
    play(audit, kinds, random, steps=30)
    audit.finish()
    left = [topology for name, topology in nodes.items() if name not in audit.removed]
    everything = [
        shape(sum(len(topology.usable_cores) for topology in left), cores=1),
        shape(sum(min(len(topology.gpus), len(topology.usable_cores)) for topology in left), gpus=1),
        shape(len(left), memory_mb=1000, scratch_mb=1000),
    ]
    for wide in everything:
        if wide.ranks:
            task = audit.submit(wide)
            assert audit.schedule() == [task]
            audit.release(task)


@given(clusters(), st.booleans(), st.booleans(), st.lists(plain_shapes.map(in_cores), max_size=12), randoms)
def test_the_first_in_line_starts_exactly_when_it_fits(nodes, share_cores, uniform, kinds, random):
    audit = Audit(nodes, Rules(share_cores=share_cores, uniform_nodes=uniform))
    for task, kind in enumerate(kinds):
        audit.shapes[task] = kind
        assert audit.scheduler.idle.fits(kind) == has_room(audit, task)
        if audit.scheduler.idle.fits(kind):
            audit.submit(kind, task)
    audit.schedule()
    while audit.running:
        assert not (audit.waiting and has_room(audit, audit.waiting[0]))
        # Only a task that has been overtaken can make others wait for room that is there.
        if audit.waiting and max(audit.running) < audit.waiting[0]:
            assert not any(has_room(audit, task) for task in audit.waiting)
        audit.release(random.choice(list(audit.running)))
        audit.schedule()
    assert audit.waiting == []


@given(clusters(), rule_sets, shapes, st.lists(plain_shapes, min_size=1, max_size=3))
def test_no_stream_of_later_tasks_starves_one(nodes, rules, wide, kinds):
    audit = Audit(nodes, rules)
    kinds = [kind for kind in [shape(), *kinds] if audit.scheduler.idle.fits(kind)]
    assume(audit.scheduler.idle.fits(wide))
    for kind in kinds * 2:
        audit.submit(kind)
    audit.schedule()
    for task in list(audit.waiting):
        audit.withdraw(task)
    task = audit.submit(wide)
    # One round for the tasks that were there first, and one for those that overtook meanwhile.
    # Under a launch cap, an overtaker may first have to give its launch back.
    for _ in range(3 if rules.max_launches else 2):
        for other in list(audit.running):
            for kind in kinds:
                audit.submit(kind)
            if task in audit.schedule():
                return
            audit.release(other)
    assert task in audit.schedule()


@given(topologies(), st.integers(1, 8), st.integers(1, 5))
def test_ranks_share_a_core_only_if_they_must(topology, ranks, threads):
    topology = Topology(regular_cores(1, len(topology.cores), topology.threads_per_core))
    audit, width = Audit({"n0": topology}), topology.threads_per_core
    kind = shape(ranks, threads=threads)
    assert audit.scheduler.idle.fits(kind) == (ranks * threads <= len(topology.usable_cpus))
    if ranks * (cores := -(-threads // width)) <= len(topology.cores):
        layout = audit.scheduler.idle.layout(kind)
        assert [len(rank.slot.cpus) for rank in layout.ranks()] == [cores * width] * ranks
