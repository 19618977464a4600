"""What a job with `exclusive: false` asks for, and what is refused. tests/e2e/slurm runs such jobs."""

import json
from pathlib import Path

import pytest

from ensemble.batch.registry import SYSTEMS
from ensemble.client.job.target import resolve
from ensemble.client.yaml_request import request_from_yaml
from ensemble.exceptions import Refused
from ensemble.launching.nodes import ProbedNode
from ensemble.model.job import NodePart
from ensemble.pilot.shared_node import own_part
from launch_methods.base import Settings
from resource_configs.topology import Topology, regular_cores, spread_gpus
from tests.support import product

DELTA = "ncsa.delta"  # 64 cores without SMT, 4 GPUs, 256,000 MB


def planned(machine, *tasks, **keys):
    resource = {"resource": machine, "project": "ABC123", "walltime": 60, "exclusive": False, **keys}
    document = {"resource": resource, "tasks": [{"command": "true", **task} for task in tasks or [{}]]}
    return resolve(request_from_yaml(Path(product.write(document))), here=False)


@pytest.mark.parametrize(
    ("keys", "tasks", "nodes", "part"),
    [
        ({}, [{}], 1, NodePart(1, 1, 0, 4000, 1 / 64)),
        ({"cpus": 16}, [{}], 1, NodePart(16, 16, 0, 64000, 1 / 4)),
        ({"cpus": 8, "gpus": 2, "memory": 1000}, [{}], 1, NodePart(8, 8, 2, 1000, 1 / 2)),
        ({"cpus": 2, "memory": 192000}, [{}], 1, NodePart(2, 2, 0, 192000, 3 / 4)),
        ({"cpus": 96}, [{}], 2, NodePart(48, 48, 0, 192000, 3 / 4)),
        ({"cpus": 9, "gpus": 3, "nodes": 3}, [{}], 3, NodePart(3, 3, 1, 12000, 1 / 4)),
        # What the description leaves open follows from the tasks.
        ({}, [{"ranks": 6}, {"gpus_per_rank": 1}], 1, NodePart(6, 6, 1, 24000, 1 / 4)),
        ({"gpus": 2}, [{"gpus_per_rank": 0.5, "cores_per_rank": 3}], 1, NodePart(12, 12, 2, 48000, 1 / 2)),
        ({}, [{"ranks": 2, "mem_per_process": 32000}], 1, NodePart(2, 2, 0, 64000, 1 / 4)),
        ({}, [{"ranks": 4, "ranks_per_node": 2, "gpus_per_rank": 1}], 2, NodePart(2, 2, 2, 8000, 1 / 2)),
        ({"batch_options": ["--gres=gpu:a100:3"]}, [{"gpus_per_rank": 1}], 1, NodePart(3, 3, 3, 12000, 3 / 4)),
    ],
)  # fmt: skip
def test_the_job_asks_for_its_part_and_tasks_are_checked_against_that(keys, tasks, nodes, part):
    plan = planned(DELTA, *tasks, **keys)
    assert (plan.config.job.nodes, plan.config.job.part) == (nodes, part)
    sizes = [(len(node.usable_cpus), len(node.gpus), node.memory_mb) for node in plan.nodes.values()]
    assert sizes == nodes * [(part.cpus, part.gpus, part.memory_mb)]
    header = " ".join(SYSTEMS["slurm"].all_options(plan.config.job, Path("log")))
    assert "--exclusive" not in header
    assert header.count("gpu:") + header.count("--gpus") == bool(part.gpus)


def test_a_plan_counts_the_jobs_share_of_the_node():
    planned(DELTA, cpus=16)
    assert json.loads(product.ensemble("plan", "run.yaml", "--json").stdout)["node_hours"] == 1 / 4


def test_a_pool_pays_for_its_share_and_has_its_share_of_the_disk():
    Path("site.yaml").write_text(f"extends: {DELTA}\nlocal_scratch: /tmp\nnode: {{scratch_mb: 1000}}\n")
    config = planned("site.yaml", cpus=16, max_jobs=3).config
    [pool] = config.pools.pools
    assert (pool.node_share, len(pool.node.cores)) == (1 / 4, 16)
    assert pool.node.scratch_mb == pool.settings.topology.scratch_mb == 250


@pytest.mark.parametrize(
    ("machine", "keys", "task", "words"),
    [
        ("ornl.frontier", {}, {}, "jobs on ornl.frontier do not share nodes. Remove `exclusive: false`"),
        ("ornl.summit", {}, {}, "jobs on ornl.summit do not share nodes"),
        ("csc.lumi", {}, {}, "only in the queue small-g or dev-g"),
        ("ncar.derecho", {"queue": "develop", "cpus": 200}, {}, "part of only one node, and this one needs 2"),
        (DELTA, {"batch_options": ["--exclusive"]}, {}, "'--exclusive' does not go with `exclusive: false`"),
        (DELTA, {"batch_options": ["-c 4"]}, {}, "Remove it, and set `cpus`"),
        (DELTA, {"batch_options": ["--mem=4G"]}, {}, "Remove it, and set `memory`"),
        (DELTA, {"cpus": 4}, {"ranks": 5}, "it needs 5 CPUs, but with `exclusive: false` the job has 4.*`cpus: 5`"),
        (DELTA, {"gpus": 1}, {"gpus_per_rank": 2}, "`gpus: 2`"),
        (DELTA, {"memory": 100}, {"mem_per_process": 200}, "`memory: 200`"),
        (DELTA, {"cpus": 4, "nodes": 2}, {"cores_per_rank": 3}, "which is 2 cores and 0 GPUs on each"),
        (DELTA, {}, {"gpus_per_rank": 5}, "each rank needs 5 GPUs, but a node of ncsa.delta has 4"),
    ],
)  # fmt: skip
def test_what_cannot_be_had_is_refused_with_the_remedy(machine, keys, task, words):
    with pytest.raises(Refused, match=words):
        planned(machine, task, **keys)


@pytest.mark.parametrize(
    ("open_cpus", "listed", "cores", "is_pinned", "gpus", "notices"),
    [
        ((4, 5, 6, 7), "GPU-a,GPU-b", (2, 3), True, (0, 1), []),
        (tuple(range(2, 16)), "3", (0, 1), False, (0,), ["unpinned", "fewer gpus"]),
        (tuple(range(16)), "", (0, 1), False, (), ["unpinned", "fewer gpus"]),
    ],
)
def test_where_no_grant_is_listed_the_job_has_what_it_is_confined_to(
    open_cpus, listed, cores, is_pinned, gpus, notices
):
    hardware = regular_cores(1, 8, 2)
    node = Topology(hardware, spread_gpus(4, hardware))
    seen, variables = ProbedNode(node, open_cpus, "nvidia"), {"CUDA_VISIBLE_DEVICES": listed}
    found = own_part(NodePart(4, 2, 2), node, Settings("mpirun"), seen, variables)
    assert (found.grant.cores, found.settings.pin, found.grant.gpus) == (cores, is_pinned, gpus)
    assert found.settings.gpu_numbering == "launcher"
    assert [notice.topic for notice in found.notices] == notices
