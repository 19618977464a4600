"""Each warning appears where it should, and following its advice makes it go away."""

from pathlib import Path

import pytest

from ensemble.client.plan.planner import make
from ensemble.client.yaml_request import request_from_yaml
from tests.support.product import write

GPU_RANKS = {"ranks": 8, "cores_per_rank": 7, "gpus_per_rank": 1}


def warnings(machine, tasks, task, resource):
    resource = {"resource": machine, "project": "ABC", "walltime": 30, **resource}
    document = {"resource": resource, "tasks": [{"command": "x", **task} for _ in range(tasks)]}
    return "\n".join(make(request_from_yaml(Path(write(document)))).warnings)


CASES = {
    "idle nodes": (
        ("ornl.frontier", 2, GPU_RANKS, {"nodes": 5}),
        ("3 of the 5 nodes empty (up to 1.5 node-hours)", "Set `nodes` to 2"),
        ({}, {"nodes": 2}),
    ),
    "no task uses a GPU": (
        ("ornl.summit", 1, {"ranks": 6}, {}),
        ("no task asks for one, and the job has 6", "Set gpus_per_rank"),
        ({"gpus_per_rank": 1}, {}),
    ),
    "cores run out before GPUs": (
        ("ornl.frontier", 1, GPU_RANKS | {"cores_per_rank": 14}, {}),
        ("8 of the 16 GPUs", "lower cores_per_rank to 7"),
        ({"cores_per_rank": 7}, {}),
    ),
    "idle cores": (
        ("nersc.perlmutter", 1, {"ranks": 8}, {}),
        ("only 8 of the 128 cores", "Raise ranks or cores_per_rank"),
        ({"cores_per_rank": 16}, {}),
    ),
    "a rank larger than a NUMA domain": (
        ("nersc.perlmutter", 1, {"ranks": 4, "cores_per_rank": 32}, {}),
        ("across 2 NUMA domains", "Lower cores_per_rank to 16"),
        ({"ranks": 8, "cores_per_rank": 16}, {}),
    ),
    "ranks that do not divide the domains": (
        ("nersc.perlmutter", 1, {"ranks": 10, "cores_per_rank": 12}, {}),
        ("NUMA domains", "set ranks_per_node to 8 or less, or lower cores_per_rank to 8"),
        ({"cores_per_rank": 8}, {}),
    ),
    "ranks share a core": (
        ("nersc.perlmutter", 1, {"ranks": 256}, {"nodes": 1}),
        ("shares a core", "Set `nodes` to 2"),
        ({}, {"nodes": 2}),
    ),
    "a cap on launches": (
        ("ornl.frontier", 150, GPU_RANKS, {"nodes": 150}),
        (
            "100 calls of srun at once",
            "50 of the 150 nodes empty",
            "2 waves in place of 1",
            "launch_method to flux",
        ),
        ({}, {"launch_method": "flux"}),
    ),
    "a cap on tasks that fit one node": (
        ("ornl.frontier", 150, GPU_RANKS, {"nodes": 150}),
        ("Set node_local_mpi",),
        ({}, {"node_local_mpi": True}),
    ),
    "tasks that share a GPU under jsrun": (
        ("ornl.summit", 12, {"gpus_per_rank": 0.5}, {}),
        ("run in turn", "ranks of one task"),
        ({"ranks": 2}, {}),
    ),
    "durations that do not fit": (
        ("ornl.frontier", 40, GPU_RANKS | {"duration": "10m"}, {}),
        ("do not fit 1 job of 30 min on 1 node", "`nodes` to about 20,", "max_allocations to about 20."),
        ({}, {"nodes": 20}),
    ),
    "copies that have to run in turn": (
        (
            "ornl.frontier",
            1,
            GPU_RANKS | {"duration": "10m", "max_running": 1, "sweep": {"n": [1, 2, 3, 4]}},
            {},
        ),
        ("`max_running`, the tasks take 40", "max_allocations to 2 or more"),
        ({}, {"walltime": 60}),
    ),
    "durations that do not fit under a cap": (
        ("ornl.frontier", 120, GPU_RANKS | {"duration": "15m"}, {}),
        ("About 120 nodes would do, but only if node_local_mpi",),
        ({}, {"nodes": 120, "node_local_mpi": True}),
    ),
    "a cap on launches across nodes": (
        ("nersc.perlmutter", 8, {"ranks": 32, "ranks_per_node": 16}, {"nodes": 2}),
        ("3 tasks on a node to span several", "160 of the 256 cores idle", "Keep each task to one node"),
        ({"ranks_per_node": 32}, {}),
    ),
}


@pytest.mark.parametrize(("run", "words", "advice"), CASES.values(), ids=CASES)
def test_a_warning_has_the_way_round_it(run, words, advice):
    machine, tasks, task, resource = run
    text = warnings(*run)
    assert [phrase for phrase in words if phrase not in text] == [], text
    assert warnings(machine, tasks, task | advice[0], resource | advice[1]) == ""


def test_cores_are_not_blamed_where_a_wide_rank_has_as_many_gpus():
    groups = [{"cores_per_rank": 14, "gpus_per_rank": 2}, GPU_RANKS | {"ranks": 5}]
    text = warnings("ornl.frontier", 1, {"rank_groups": groups}, {})
    assert "1 of the 8 GPUs" in text and "cores_per_rank" not in text


def test_a_cap_on_the_launches_of_a_node_is_named():
    machine = write({"extends": "nersc.perlmutter", "launch": {"max_per_node": 3}}, "machine.yaml")
    text = warnings(machine, 8, {"ranks": 16}, {"nodes": 1})
    assert "3 calls of srun on a node, which leaves 80 of the 128 cores idle" in text
    assert warnings(machine, 8, {"ranks": 16}, {"nodes": 1, "launch_method": "flux"}) == ""


def test_a_cap_that_costs_nothing_is_not_mentioned():
    assert warnings("ornl.frontier", 300, GPU_RANKS, {"nodes": 100}) == ""


def test_flux_is_not_advised_where_the_launch_node_is_the_limit():
    text = warnings("ornl.summit", 1200, {"gpus_per_rank": 1}, {"nodes": 200})
    assert "1,000 calls of jsrun" in text and "`nodes` to 167" in text and "flux" not in text
