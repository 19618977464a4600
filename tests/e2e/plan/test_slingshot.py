"""A Slingshot card serves three launches across nodes at once. Workers are not among them."""

import os
import subprocess
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from msgspec import structs

from ensemble.client.plan.planner import make
from ensemble.client.yaml_request import request_from_yaml
from ensemble.scheduler.rules import Rules
from launch_methods import wrapper
from launch_methods.base import LaunchRequest
from launch_methods.registry import METHODS
from resource_configs.catalog import load_machine, machine_names
from tests.support import launch_harness as harness
from tests.support.product import write
from tests.support.scheduler_audit import Audit, cluster, node, ranks_by_node, shape

SLINGSHOT = {
    "anl.aurora", "anl.polaris", "csc.lumi", "cscs.alps", "llnl.tuolumne", "nersc.perlmutter",
    "nersc.perlmutter_gpu", "ornl.frontier", "brics.isambard_ai", "cines.adastra", "cines.adastra_genoa",
    "cines.adastra_mi300", "ncar.derecho", "ncar.derecho_gpu", "ncsa.delta", "ncsa.deltaai",
    "pawsey.setonix_gpu",
}  # fmt: skip
ONE_LAUNCH_A_TASK = sorted(SLINGSHOT - {"llnl.tuolumne"})


def plan(machine, nodes, tasks, **task):
    resource = {"resource": machine, "project": "ABC", "walltime": 30, "nodes": nodes}
    document = {"resource": resource, "tasks": [{"command": "x", **task} for _ in range(tasks)]}
    return make(request_from_yaml(Path(write(document))))


def most_on_a_node(planned):
    """The most tasks across nodes that meet on one node in any wave."""
    spans = [[each.layout.node_names for each in wave] for wave in planned.waves]
    return max(
        max(Counter(name for names in wave if len(names) > 1 for name in names).values()) for wave in spans
    )


def test_which_machines_have_slingshot():
    assert {name for name in machine_names() if load_machine(name).network == "slingshot"} == SLINGSHOT


@pytest.mark.parametrize("machine", ONE_LAUNCH_A_TASK)
def test_three_launches_across_nodes_meet_on_a_node_and_the_workers_are_none_of_them(machine):
    planned = plan(machine, 2, 7, ranks=2, ranks_per_node=1)
    assert [len(wave) for wave in planned.waves] == [3, 3, 1]
    call = METHODS[planned.method.name].workers(planned.site, ["worker"], list(planned.site.nodes))
    assert sum(word in ("--network=no_vni", "--no-vni") for word in call.argv) == 1


def test_twelve_tasks_of_ten_gpus_fill_fifteen_nodes_of_frontier():
    planned = plan("ornl.frontier", 15, 12, ranks=10, gpus_per_rank=1)
    assert [len(wave) for wave in planned.waves] == [12]
    assert most_on_a_node(planned) <= 3


@pytest.mark.parametrize("ranks", [9, 10, 11, 13, 17, 25])
def test_the_cap_leaves_no_gpu_idle_where_the_launcher_takes_uneven_nodes(ranks):
    audit = Audit(cluster(ranks, load_machine("csc.lumi").topology()), Rules(max_multi_node=3))
    for _ in range(8):
        audit.submit(shape(ranks, gpus=1))
    assert len(audit.schedule()) == 8


def test_the_last_ranks_of_many_tasks_do_not_meet_under_pals():
    assert most_on_a_node(plan("anl.aurora", 8, 7, ranks=13, gpus_per_rank=1)) == 3


def test_steps_on_one_node_are_not_counted():
    planned = plan("nersc.perlmutter", 2, 32, ranks=8)
    assert ([len(wave) for wave in planned.waves], planned.warnings) == ([32], [])


def test_a_node_at_the_cap_still_takes_tasks_of_one_node():
    audit = Audit(cluster(2, node(8)), Rules(max_multi_node=1))
    first, second, local = (audit.submit(shape(2, ranks_per_node=each)) for each in (1, 1, 2))
    assert audit.schedule() == [first, local]
    assert len(ranks_by_node(audit.running[local])) == 1
    audit.release(first)
    assert audit.schedule() == [second]


@pytest.mark.parametrize(
    ("own", "waves"),
    [
        ({"launch": {"max_multi_node": 0}}, [7]),
        ({"launch": {"max_multi_node": 4}}, [4, 3]),
        ({"network": "other"}, [7]),
        # As files for Perlmutter were written before there was a `network`.
        ({"launch": {"max_per_node": 2, "worker_options": ["--network=no_vni"]}}, [2, 2, 2, 1]),
    ],
)
def test_a_machine_file_changes_the_cap(own, waves):
    machine = write({"extends": "nersc.perlmutter", **own}, "machine.yaml")
    assert [len(wave) for wave in plan(machine, 2, 7, ranks=2, ranks_per_node=1).waves] == waves


def nic_policy(planned, setting):
    """What the first task's first rank finds, when `pre_exec` runs this line as a site's module would."""
    layout = planned.waves[0][0].layout
    site = replace(planned.site, settings=structs.replace(planned.site.settings, pin=False), shared=".")
    what = harness.recipe("echo ${MPICH_OFI_NIC_POLICY-none}", pre_exec=(setting,))
    script = wrapper.render(planned.method, LaunchRequest("task.0", os.getcwd(), what, layout), site)
    env = os.environ | {planned.method.rank_variable: "0"}
    return subprocess.check_output(["bash", "-c", script], env=env, text=True).strip()


@pytest.mark.parametrize(
    ("machine", "ranks", "cores", "setting", "policy"),
    [
        ("ornl.frontier", 28, 4, "export MPICH_OFI_NIC_POLICY=NUMA", "BLOCK"),
        ("ornl.frontier", 28, 4, "export MPICH_OFI_NIC_POLICY=GPU", "GPU"),
        ("ornl.frontier", 16, 7, "export MPICH_OFI_NIC_POLICY=NUMA", "NUMA"),
        ("csc.lumi", 2, 56, "true", "BLOCK"),
        ("nersc.perlmutter", 8, 32, "export MPICH_OFI_NIC_POLICY=NUMA", "BLOCK"),
        ("anl.polaris", 4, 16, "export MPICH_OFI_NIC_POLICY=NUMA", "BLOCK"),
        ("anl.polaris", 8, 8, "true", "none"),
    ],
)
def test_ranks_across_numa_domains_get_a_policy_that_cray_mpich_accepts(
    machine, ranks, cores, setting, policy
):
    planned = plan(machine, 2, 1, ranks=ranks, cores_per_rank=cores)
    assert nic_policy(planned, setting) == policy
    assert any("MPICH_OFI_NIC_POLICY=BLOCK" in text for text in planned.warnings) == (
        policy in ("BLOCK", "GPU")
    )
