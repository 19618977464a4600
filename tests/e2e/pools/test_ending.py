"""How a session with pools ends early, and that it leaves no job behind."""

import os
import signal
from pathlib import Path

from tests.support import product, slurm_runs
from tests.support.waiting import until, wait_for


def document(**pools):
    task = {"command": f"echo up >{Path.cwd()}/up; {until('gate')}", "cores_per_rank": 8}
    return {
        "resource": {"resource": "generic.slurm", "nodes": 1, "walltime": 5},
        "pools": pools,
        "tasks": [task | {"pool": name} for name in pools],
    }


def test_ctrl_c_ends_a_running_and_a_queued_job(slurm):
    file = product.write(document(now={}, later={"batch_options": ["--begin=now+1hour"]}))
    client = product.start(*product.COMMAND, "run", file)
    product.wait_for_file("up")
    assert len(slurm.jobs("PENDING")) == 1
    os.killpg(client.pid, signal.SIGINT)
    product.finish(client, 130)
    assert slurm.jobs("PENDING") == []
    found = product.inspect()
    assert [each["state"] for each in (found, *found["jobs"], *found["tasks"])] == ["CANCELED"] * 5
    # The client waits for the pilot, and not until Slurm has noticed that the batch script is over.
    wait_for(lambda: not slurm.jobs("RUNNING"), "the end of the job")


def test_a_job_whose_submitter_has_died_is_found_by_its_mark_and_canceled(slurm, monkeypatch):
    slurm_runs.wrap(
        monkeypatch, "sbatch", '[[ $* == *--test-only* ]] || trap "kill -9 $PPID" EXIT; real "$@"'
    )
    product.run(document(later={"batch_options": ["--begin=now+1hour"]}), "--detach", status=-9)
    [job] = slurm.jobs()
    product.ensemble("cancel", "last")
    assert slurm.jobs() == []
    found = product.inspect()
    assert (found["state"], [each["id"] for each in found["jobs"]]) == ("CANCELED", [job])


def test_with_no_job_left_status_says_so_and_resume_goes_on(slurm):
    product.run(document(only={}) | {"max_node_hours": 10}, "--detach")
    product.wait_for_file("up")
    slurm.cancel_all()
    said = wait_for(
        lambda: "FAILED" in (text := product.ensemble("status", "last", status=None).stdout) and text, "it"
    )
    assert "no job is running or queued" in said
    assert "ensemble resume" in said
    assert slurm.jobs() == []
    Path("gate").touch()
    assert "DONE: 1 of 1" in product.ensemble("resume", "last").stdout


def test_a_pool_that_the_site_refuses_leaves_neither_a_job_nor_a_session(slurm):
    said = product.run(document(good={}, bad={"batch_options": ["--licenses=none"]}), status=2).stderr
    assert "pools.bad" in said
    assert "license" in said
    assert slurm.jobs("PENDING,RUNNING") == []
    assert not list(Path().glob("sessions/*"))
