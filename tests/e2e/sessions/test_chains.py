"""Sessions without pools whose next job is queued ahead."""

import json

from tests.support import chains, product
from tests.support.resources import SLURM
from tests.support.waiting import wait_for


def test_a_detached_run_goes_on_in_its_successor_when_pilot_and_script_are_killed(slurm):
    product.run(
        {"resource": SLURM | {"nodes": 1}, "max_allocations": 3, "tasks": [chains.waits_in(1)]}, "--detach"
    )
    product.wait_for_file("attempt-1")
    (successor,) = slurm.jobs("PENDING")
    status = json.loads(product.ensemble("status", "last", "--json").stdout)
    assert (status["successor"], len(status["jobs"])) == (successor, 1)

    slurm.output("scontrol", "hold", successor)
    chains.kill_pilot_and_script()
    wait_for(lambda: not slurm.jobs("RUNNING,COMPLETING"), "the dead job to leave")
    text = product.ensemble("status", "last").stdout
    assert "It has died" in text and f"Slurm job {successor}. Waiting in the queue" in text

    slurm.output("scontrol", "release", successor)
    wait_for(lambda: not slurm.jobs(), "the run to end")
    assert chains.jobs() == [("FAILED", "pilot"), ("DONE", None)]
    assert product.tasks()["t"]["job"] == successor
    assert (
        slurm.output("squeue", "-h", "-j", str(int(successor) + 1), "-t", "all", "-o", "%T") == "CANCELLED\n"
    )
    assert not chains.successors()
