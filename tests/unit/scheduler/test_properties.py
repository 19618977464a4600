"""The scheduler's promises, on random nodes and random work. `Audit` checks every layout on the way."""

from hypothesis import assume, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from ensemble.model.shape import WHOLE_GPU, RankShape, Shape
from ensemble.scheduler.rules import Rules
from resource_configs.topology import Topology, regular_cores, spread_gpus
from tests.support.scheduler_audit import Audit, shape


@st.composite
def topologies(draw):
    numa = draw(st.integers(1, 2))
    cores = regular_cores(
        draw(st.integers(1, 2)),
        numa * draw(st.integers(1, 3)),
        draw(st.sampled_from([1, 2, 4])),
        numbering=draw(st.sampled_from(["adjacent", "strided"])),
        numa_per_socket=numa,
    )
    reserved = draw(st.sets(st.integers(1, 11), max_size=2))
    gpus = spread_gpus(draw(st.integers(0, 4)), cores)
    amounts = st.sampled_from([0, 1000])
    whole = Topology(cores, gpus, tuple(reserved), draw(amounts), draw(amounts))
    # Part of a shared node: some cores have lost a thread.
    return whole.with_cpus(set(range(48)) - draw(st.sets(st.integers(1, 15), max_size=2)))


@st.composite
def clusters(draw):
    kinds = draw(st.lists(topologies(), min_size=1, max_size=2))
    chosen = draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=5))
    return {f"n{index}": topology for index, topology in enumerate(chosen)}


groups = st.builds(
    RankShape,
    count=st.integers(1, 5),
    cores=st.sampled_from([0, 0, 1, 2]),
    threads=st.integers(1, 3),
    gpus=st.sampled_from([0, 0, 0, WHOLE_GPU // 3, WHOLE_GPU * 3 // 5, WHOLE_GPU, 2 * WHOLE_GPU]),
    memory_mb=st.sampled_from([0, 0, 300]),
    scratch_mb=st.sampled_from([0, 0, 400]),
)
plain_shapes = st.builds(Shape, st.tuples(groups))
shapes = st.builds(
    Shape,
    st.lists(groups, min_size=1, max_size=3).map(tuple) | st.tuples(groups),
    ranks_per_node=st.sampled_from([0, 0, 1, 2, 3]),
    mpi=st.booleans(),
    priority=st.sampled_from([0, 0, 1]),
)
rule_sets = st.builds(
    Rules,
    share_cores=st.booleans(),
    single_node=st.sampled_from([False, False, False, True]),
    ordered_nodes=st.booleans(),
    uniform_nodes=st.booleans(),
    max_launches=st.sampled_from([0, 0, 1, 3]),
    max_launches_per_node=st.sampled_from([0, 0, 1, 2]),
    max_multi_node=st.sampled_from([0, 0, 1, 2]),
    consecutive_nodes=st.sampled_from([False, False, True]),
    launch_all=st.booleans(),
    node_local_mpi=st.booleans(),
)
STEPS = ["submit"] * 5 + ["schedule"] * 3 + ["release"] * 3 + ["withdraw", "again", "lose"]


def play(audit, kinds, random, steps=60):
    """Random events, of which only those that make sense at the time happen."""
    for _ in range(steps):
        step, kind = random.choice(STEPS), random.choice(kinds)
        if step == "submit" and audit.scheduler.fits(kind):
            audit.submit(kind)
        elif step == "schedule":
            audit.schedule()
        elif step == "release" and audit.running:
            audit.release(random.choice(list(audit.running)))
        elif step in ("withdraw", "again") and audit.waiting:
            audit.withdraw(task := random.choice(audit.waiting))
            if step == "again" and audit.scheduler.fits(kind):
                audit.submit(kind, task)
        elif step == "lose" and random.random() < 0.3:
            audit.remove_node(random.choice(list(audit.nodes)))


randoms = st.randoms(use_true_random=True)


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


def capacity(audit, name, rank):
    """How many such ranks the node has room for, counted from the running layouts alone."""
    topology = audit.nodes[name]
    cpus, shares, memory_mb = set(), {gpu.id: WHOLE_GPU for gpu in topology.gpus}, topology.memory_mb
    scratch_mb = topology.scratch_mb
    for task, layout in audit.placed.items():
        for slot in (rank.slot for rank in layout.ranks() if rank.node == name):
            asked = audit.shapes[task].groups[slot.group]
            cpus |= set(slot.cpus)
            memory_mb -= asked.memory_mb
            scratch_mb -= asked.scratch_mb
            for gpu in slot.gpus:
                shares[gpu] -= min(asked.gpus, WHOLE_GPU)
    limits = [sum(not cpus & set(core.cpus) for core in topology.usable_cores) // rank.cores]
    if rank.gpus >= WHOLE_GPU:
        limits.append(list(shares.values()).count(WHOLE_GPU) * WHOLE_GPU // rank.gpus)
    elif rank.gpus:
        limits.append(sum(share // rank.gpus for share in shares.values()))
    if rank.memory_mb and topology.memory_mb:
        limits.append(memory_mb // rank.memory_mb)
    if rank.scratch_mb and topology.scratch_mb:
        limits.append(scratch_mb // rank.scratch_mb)
    return min(limits)


def has_room(audit, task):
    (rank,) = audit.shapes[task].groups
    holds = sorted(
        (capacity(audit, name, rank) for name in audit.preferred.get(task, audit.nodes)), reverse=True
    )
    if not audit.rules.uniform_nodes:
        return sum(holds) >= rank.count
    for each in range(1, rank.count + 1):
        full, rest = divmod(rank.count, each)
        wanted = [each] * full + [rest]
        if all(need <= have for need, have in zip(wanted, holds + [0] * len(wanted), strict=False)):
            return True
    return False


def in_cores(kind):
    return Shape(tuple(replace(group, cores=group.cores or 1) for group in kind.groups))


@given(clusters(), st.booleans(), st.booleans(), st.lists(plain_shapes.map(in_cores), max_size=12), randoms)
def test_the_first_in_line_starts_exactly_when_it_fits(nodes, share_cores, uniform, kinds, random):
    audit = Audit(nodes, Rules(share_cores=share_cores, uniform_nodes=uniform))
    for task, kind in enumerate(kinds):
        audit.shapes[task] = kind
        assert audit.scheduler.fits(kind) == has_room(audit, task)
        if audit.scheduler.fits(kind):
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
    kinds = [kind for kind in [shape(), *kinds] if audit.scheduler.fits(kind)]
    assume(audit.scheduler.fits(wide))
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
    assert audit.scheduler.fits(kind) == (ranks * threads <= len(topology.usable_cpus))
    if ranks * (cores := -(-threads // width)) <= len(topology.cores):
        layout = audit.scheduler.idle_layout(kind)
        assert [len(rank.slot.cpus) for rank in layout.ranks()] == [cores * width] * ranks
