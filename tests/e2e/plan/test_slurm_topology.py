"""A plan reads a node's topology from a real Slurm."""

from pathlib import Path

from ensemble.client.plan.planner import make
from ensemble.client.yaml_request import request_from_yaml
from tests.support.product import write


def test_a_plan_does_not_take_slurms_cache_regions_for_numa_domains(own_slurm):
    own_slurm(1, edit="sed -i 's/^SlurmdParameters=/&l3cache_as_socket,/' slurm.conf")
    task = {"command": "x", "cores_per_rank": 8}
    file = write({"resource": {"resource": "generic.slurm", "walltime": 5}, "tasks": [task]})
    planned = make(request_from_yaml(Path(file)))
    assert [core.cache for core in planned.node.cores] == 4 * [0] + 4 * [1]
    assert not any("NUMA" in warning for warning in planned.warnings)
