"""What is particular to Flux's launches: brokers in another order than the nodes, and each node's own GPUs."""

import json
from dataclasses import replace

import pytest

from launch_methods.layout import Layout, Slot
from tests.support.launch_harness import layout, node, recipe
from tests.support.launch_jobs import make_job


def test_ranks_keep_their_order_and_may_share_a_core(request):
    planned = Layout.from_nodes([("node3", (Slot((0,)), Slot((1,)), Slot((1,)))), ("node1", (Slot((0,)),))])
    outcome = make_job(request, "flux").run(recipe("echo $ENSEMBLE_RANK $(hostname)"), planned)
    assert (outcome.lines, outcome.stderr) == (["0 node3", "1 node3", "2 node3", "3 node1"], "")


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"])
@pytest.mark.parametrize("numbering", ["node", "launcher"])
def test_ranks_and_workers_get_the_gpus_granted_on_their_own_node(request, variable, numbering):
    job = make_job(request, "flux", gpu_variable=variable, gpu_numbering=numbering)
    granted = {"node1": [0, 1], "node2": [2, 3], "node3": [2, 3]}
    job.site = replace(job.site, nodes={name: node().with_gpus(ids) for name, ids in granted.items()})
    planned = Layout.from_nodes((name, (Slot((0,), (ids[1],)),)) for name, ids in granted.items())
    show = "echo $(hostname) $(env | grep ^...._VISIBLE_)"
    task = job.task(recipe(show), planned)
    workers = job.method.workers(
        job.site, ["bash", "-c", f"{show} >>{job.directory.parent}/workers"], [*granted]
    )
    job.shell(job.background(workers), "wait $!", task.line)
    assert task.outcome().lines == [f"{name} {variable}={ids[1]}" for name, ids in granted.items()]
    seen = sorted((job.directory.parent / "workers").read_text().splitlines())
    assert seen == [f"{name} {variable}={a},{b}" for name, (a, b) in granted.items()]


@pytest.mark.parametrize(
    ("hosts", "brokers"),
    [
        ([("node2.site", 0), ("node1.site", 2), ("node3.site", 3)], "0,2"),
        ([("nid7", 0), ("nid8", 1), ("nid9", 2)], "0-1"),
    ],
)
def test_brokers_are_found_by_name_or_else_by_position(request, hosts, brokers):
    job = make_job(request, "flux")
    job.site = job.method.connected(job.site, json.dumps(hosts))
    command = job.task(recipe("true"), layout(node1=1, node2=1)).launch.command
    (resources,) = (json.loads(word.partition(".R=")[2]) for word in command if ".R=" in word)
    assert [entry["rank"] for entry in resources["execution"]["R_lite"]] == [brokers]
