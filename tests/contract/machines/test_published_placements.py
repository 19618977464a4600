"""Placements that the sites have published, met from the machine files' topologies alone.

Each is one right answer. So layouts must be equal where the ranks fill the node, and else sound.
"""

import json
from pathlib import Path

import pytest

from ensemble.model.shape import WHOLE_GPU, RankShape, Shape
from resource_configs.catalog import load_machine, machine_names
from resource_configs.idlist import format_ids
from tests.support.placements import cores_of, near, run
from tests.support.scheduler_audit import shape

CASES = json.loads((Path(__file__).parents[2] / "support/data/affinity-oracles.json").read_text())
DESCRIBED = [name for name in machine_names() if load_machine(name).node]


def assert_local(topology, slot):
    cores = cores_of(topology, slot.cpus)
    assert len({core.numa for core in cores}) == 1
    assert not slot.gpus or {core.index for core in cores} <= near(topology, slot.gpus)


def topology_of(case):
    request, name = case["request"], case["machine"]
    if "reserved_cores" in request:
        Path("own.yaml").write_text(f"extends: {name}\nnode:\n  reserved_cores: {request['reserved_cores']}")
        name = "own.yaml"
    return load_machine(name).topology(request["smt"], request.get("gpu_unit"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_the_machine_file_agrees_with_the_site(case):
    topology = topology_of(case)
    for rank in case["ranks"]:
        assert set(rank["cpus"]) <= set(topology.usable_cpus)
        if rank["gpus"]:
            assert {core.index for core in cores_of(topology, rank["cpus"])} <= near(topology, rank["gpus"])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_the_scheduler_places_ranks_as_the_site_does(case):
    request, topology = case["request"], topology_of(case)
    tasks, on_a_node = request.get("steps", 1), request["ranks"] // request["nodes"]
    gpus = request["gpus_per_rank"] * WHOLE_GPU // request.get("ranks_per_gpu", 1)
    group = RankShape(request["ranks"] // tasks, request["cores_per_rank"], gpus=gpus)
    kind = Shape((group,), ranks_per_node=on_a_node if request["nodes"] > 1 else 0)
    ranks = run(topology, kind, request["nodes"], tasks)

    for rank in ranks:
        assert_local(topology, rank.slot)
    used = {(rank.node, gpu) for rank in ranks for gpu in rank.slot.gpus}
    assert len(used) * WHOLE_GPU == pytest.approx(request["ranks"] * gpus, rel=1e-3)
    if on_a_node * request["cores_per_rank"] == len(topology.usable_cores):
        unmatched = list(ranks)
        for published in case["ranks"]:
            (match,) = (rank for rank in unmatched if is_match(case, published, rank))
            unmatched.remove(match)


def is_match(case, published, rank):
    cpus, theirs = set(rank.slot.cpus), set(published["cpus"])
    return (
        rank.node == f"n{published['node']}"
        and (theirs == cpus if case["cpus_are"] == "mask" else theirs <= cpus)
        and (list(rank.slot.gpus) == published["gpus"] or not case.get("gpus_shown", True))
    )


def one_of_each_node(smt=None):
    """Many machines have the same node."""
    return list({load_machine(name).topology(smt): name for name in DESCRIBED}.values())


@pytest.mark.parametrize("name", [name for name in one_of_each_node() if load_machine(name).node.gpu_cores])
@pytest.mark.parametrize("ranks_per_gpu", [1, 2, 3, 4])
@pytest.mark.parametrize("as_tasks", [False, True])
def test_ranks_that_divide_the_gpus_evenly_are_all_local(name, ranks_per_gpu, as_tasks):
    topology = load_machine(name).topology()
    count = len(topology.gpus) * ranks_per_gpu
    usable = {core.index for core in topology.usable_cores}
    most = len(usable & near(topology, range(len(topology.gpus)))) // count
    for cores in {1, max(1, most - 1), most}:
        kind = shape(1 if as_tasks else count, cores=cores, gpus=1 / ranks_per_gpu)
        for rank in run(topology, kind, tasks=count if as_tasks else 1):
            assert_local(topology, rank.slot)


@pytest.mark.parametrize("name", one_of_each_node(smt=1))
def test_ranks_that_fill_a_node_get_its_cores_in_blocks(name):
    topology = load_machine(name).topology(smt=1)
    cpus = topology.usable_cpus
    for size in (size for size in range(1, len(cpus) + 1) if len(cpus) % size == 0):
        ranks = run(topology, shape(len(cpus) // size, cores=size))
        blocks = [tuple(sorted(cpus[first : first + size])) for first in range(0, len(cpus), size)]

        def split(masks):
            return sum(len({core.numa for core in cores_of(topology, mask)}) > 1 for mask in masks)

        masks = [rank.slot.cpus for rank in ranks]
        assert masks == blocks or split(masks) < split(blocks)


@pytest.mark.parametrize(
    ("name", "smt", "kind", "expected"),
    [
        ("ornl.summit", 4, shape(6, threads=4, gpus=1), "0-3:0 4-7:1 8-11:2 88-91:3 92-95:4 96-99:5"),
        ("ornl.summit", 4, shape(2, cores=21, gpus=3), "0-83:0-2 88-171:3-5"),
        ("ornl.summit", 1, shape(1, threads=4), "0,4,8,12:"),
        ("ornl.frontier", 1, shape(2, cores=14, gpus=2), "1-7,9-15:4-5 17-23,25-31:2-3"),
        ("ornl.frontier", 1, shape(2, cores=14, gpus=1), "1-7,9-15:4 17-23,25-31:2"),
        ("csc.lumi", 2, shape(2, cores=6, gpus=1), "1-6,65-70:4 9-14,73-78:5"),
        ("nersc.perlmutter_gpu", 1, shape(2, cores=32, gpus=2), "0-31:2-3 32-63:0-1"),
        ("nersc.perlmutter", 2, shape(2, cores=64), "0-63,128-191: 64-127,192-255:"),
        ("anl.aurora", 1, shape(2, cores=51, gpus=6), "1-51:0-5 53-103:6-11"),
        ("llnl.tuolumne", 1, shape(3, cores=6, gpus=1 / 3), "1-6:0 9-14:0 17-22:0"),
    ],
)
def test_other_common_layouts(name, smt, kind, expected):
    slots = [rank.slot for rank in run(load_machine(name).topology(smt), kind)]
    assert " ".join(f"{format_ids(slot.cpus)}:{format_ids(slot.gpus)}" for slot in slots) == expected
