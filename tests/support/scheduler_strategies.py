"""Generates nodes, shapes and rules for the scheduler's property tests, and works out what has room."""

from hypothesis import strategies as st
from msgspec.structs import replace

from ensemble.model.shape import WHOLE_GPU, RankShape, Shape
from ensemble.scheduler.rules import Rules
from resource_configs.topology import Topology, regular_cores, spread_gpus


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
randoms = st.randoms(use_true_random=True)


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
