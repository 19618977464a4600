"""A job gives back the nodes that its tail cannot use, and launches on the others as before."""

from pathlib import Path

from tests.support import product
from tests.support.injected_failures import begin
from tests.support.resources import SLURM
from tests.support.waiting import until, wait_for


def test_a_job_shrinks_to_its_tail(slurm):
    where = "echo $SLURM_JOB_NODELIST $SLURMD_NODENAME"
    tasks = [
        {"name": "wide", "command": "true", "ranks": 4, "ranks_per_node": 1},
        {"name": "tail", "command": until("gate"), "after": "wide"},
        {"name": "last", "command": where, "ranks": 2, "ranks_per_node": 1, "after": "tail"},
    ]
    client = begin(SLURM | {"nodes": 4, "shrink": True}, tasks)
    wait_for(lambda: slurm.output("squeue", "-h", "-o", "%D").split() == ["2"], "the job to shrink")
    Path("gate").touch()
    said = product.finish(client).stderr
    assert "has given back 2 nodes" in said and "lost" not in said
    (job,) = product.inspect()["jobs"]
    first, second = (node for node in job["nodes"] if node not in job["released"])
    lines = sorted(product.output(product.tasks()["last"]).splitlines())
    assert first == "node1" and lines == [f"{first},{second} {node}" for node in (first, second)]
