"""Sites ration launcher calls. A run keeps to the cap, and uses all of it."""

import os
from itertools import accumulate
from pathlib import Path

import pytest

from ensemble.client.job.target import resolve
from ensemble.client.yaml_request import request_from_yaml
from ensemble.exceptions import Refused
from tests.support import product
from tests.support.site_runs import meeting, program, resource

# Perlmutter's own rules, on nodes that the test bed can give.
SMALL_PERLMUTTER = {
    "extends": "nersc.perlmutter",
    "node": {"cores_per_socket": 4, "numa_per_socket": 1, "cores_per_cache": 4, "memory_mb": 16000},
    "batch": {"options": [], "queue": "batch", "queue_option": "--partition={queue}"},
}


def most_at_once(machine, cap, nodes=1):
    """Of `cap` + 2 tasks, none of which ends before `cap` of them have started."""
    os.mkdir("arrived")
    count = f"((ENSEMBLE_RANK)) || echo {{}} >>{Path.cwd()}/changes"
    task = {
        "command": program("task", "\n".join([count.format(1), meeting(2 * cap), count.format(-1)])),
        "ranks": 2,
        "ranks_per_node": 2 // nodes,
    }
    wanted = resource(product.write(machine, "machine.yaml"), nodes=nodes)
    product.run({"resource": wanted, "tasks": (cap + 2) * [task]})
    spans = [(task["started"], task["ended"]) for task in product.inspect()["tasks"]]
    assert max(sum(start <= moment < end for start, end in spans) for moment, _ in spans) == cap
    return max(accumulate(map(int, Path("changes").read_text().split())))


@pytest.mark.parametrize("machine", ["ornl.summit", "anl.polaris"])
def test_a_cap_on_concurrent_launches(site, machine):
    site(machine)
    assert most_at_once({"extends": machine, "launch": {"max_concurrent": 2}}, 2) == 2


def test_perlmutters_three_steps_across_nodes(slurm, monkeypatch):
    monkeypatch.setenv("ENSEMBLE_SESSIONS", "sessions")
    assert most_at_once(SMALL_PERLMUTTER, 3, nodes=2) == 3


def target(machine, tasks):
    document = {"resource": resource(machine, nodes=4), "tasks": tasks}
    return resolve(request_from_yaml(Path(product.write(document))), here=False)


@pytest.mark.parametrize(
    ("machine", "concurrent", "multi_node"),
    [("ornl.summit", 1000, 0), ("ornl.frontier", 100, 3), ("nersc.perlmutter_gpu", 100, 3)],
)
def test_each_sites_cap_reaches_the_pilot(machine, concurrent, multi_node):
    limits = target(machine, [{"command": "true", "ranks": 2}]).config.limits
    assert (limits.concurrent, limits.multi_node) == (concurrent, multi_node)


def test_only_launched_tasks_count_as_steps():
    machine = product.write({"extends": "ornl.frontier", "launch": {"max_steps": 5}}, "machine.yaml")
    assert target(machine, 9 * [{"command": "true"}]).setting == "submitted"
    with pytest.raises(Refused, match=r"5 tasks go through srun.*Set node_local_mpi or launch_method: flux"):
        target(machine, 5 * [{"command": "true", "ranks": 2}])
