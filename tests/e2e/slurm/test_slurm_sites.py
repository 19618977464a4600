"""Slurm as users meet it: inside their own jobs, with old variables, behind sites' wrappers."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support import product
from tests.support.resources import SLURM
from tests.support.slurm_runs import in_a_job, wrap
from tests.support.waiting import wait_for

WHERE = {"command": "echo $SLURM_JOB_ID $(uname -n)", "ranks": 2, "ranks_per_node": 1}


def test_a_run_inside_a_job_uses_that_job(slurm):
    job, status = in_a_job(
        slurm, ["-w", "node[3-4]", "-N2", "--exclusive"], {"resource": "generic.slurm", "tasks": [WHERE]}
    )
    assert status == 0, Path("job.out").read_text()
    assert sorted(product.output(product.inspect()["tasks"][0]).splitlines()) == [
        f"{job} node3",
        f"{job} node4",
    ]


def test_a_run_in_part_of_a_node_keeps_to_that_part(slurm):
    part = ["-w", "node1", "-n1", "-c4", "--mem=1000", "--gres=gpu:2"]
    slurm.output("sbatch", *part, "-o", "/dev/null", "--wrap", "sleep 300")
    wait_for(lambda: slurm.jobs("RUNNING"), "the neighbour")
    tasks = [{"command": "echo $CUDA_VISIBLE_DEVICES", "gpus_per_rank": 1}] * 6
    assert in_a_job(slurm, part, {"resource": "generic.slurm", "tasks": tasks})[1] == 0, Path(
        "job.out"
    ).read_text()
    ran = product.inspect()["tasks"]
    assert {product.output(task) for task in ran} == {"2\n", "3\n"}
    assert {gpu for task in ran for gpu in task["ranks"][0]["gpus"]} == {2, 3}
    assert len({cpu for task in ran for cpu in task["ranks"][0]["cpus"]}) == 4


def test_a_task_that_is_too_large_for_the_users_job_is_refused(slurm):
    document = {"resource": "generic.slurm", "tasks": [{"command": "true", "cores_per_rank": 3}]}
    assert in_a_job(slurm, ["-n1", "-c4", "--mem=1000"], document)[1] == 2
    assert "needs 3 cores, but this job has 2" in Path("job.out").read_text()


@pytest.mark.parametrize("job", ["ended", "live elsewhere"])
@pytest.mark.parametrize(
    "resource", [SLURM, {"resource": "local.localhost", "cpus": 2}], ids=["slurm", "local"]
)
def test_stale_variables_change_nothing(slurm, monkeypatch, job, resource):
    old = "999999"
    if job != "ended":
        old = slurm.output(
            "sbatch", "--parsable", "-w", "node4", "-o", "/dev/null", "--wrap", "sleep 300"
        ).strip()
        wait_for(lambda: slurm.jobs("RUNNING"), "the other job")
    stale = {
        "SLURM_JOB_ID": old, "SLURM_JOBID": old, "SLURM_JOB_NODELIST": "node4", "SLURM_NODELIST": "node4",
        "SLURM_NTASKS": "64", "SLURM_NNODES": "7", "SLURM_TASKS_PER_NODE": "64", "SLURM_PROCID": "5",
        "SLURM_CPUS_PER_TASK": "99", "SLURM_MEM_PER_CPU": "99999", "SLURM_HOSTFILE": "/nowhere",
        "SLURMD_NODENAME": "node4", "SBATCH_TIMELIMIT": "bad", "SQUEUE_STATES": "CD", "SRUN_CPUS_PER_TASK": "99",
    }  # fmt: skip
    for name, value in stale.items():
        monkeypatch.setenv(name, value)
    product.run({"resource": resource, "tasks": [{"command": "echo $ENSEMBLE_RANK $(uname -n)", "ranks": 2}]})
    (task,) = product.inspect()["tasks"]
    assert sorted(product.output(task).splitlines()) == [f"{r['rank']} {r['node']}" for r in task["ranks"]]
    assert "node4" not in product.output(task)


def test_wrappers_that_print_banners_change_nothing(slurm, monkeypatch, tmp_path):
    for name in ("sbatch", "squeue", "sinfo", "scontrol", "scancel"):
        wrapper = tmp_path / "site" / name
        wrapper.parent.mkdir(exist_ok=True)
        banner = "echo '** Maintenance on 2031-01-05 | 12345 jobs wait **'; echo 424242; echo 'note: 7' >&2"
        wrapper.write_text(
            f'#!/bin/sh\n{banner}\n{shutil.which(name)} "$@"; status=$?\necho 31337\nexit $status\n'
        )
        wrapper.chmod(0o755)
    with monkeypatch.context() as site:
        site.setenv("PATH", f"{tmp_path}/site:{os.environ['PATH']}")
        done = product.run({"resource": SLURM, "tasks": [WHERE]})
    job = product.output(product.inspect()["tasks"][0]).split()[0]
    assert f"Slurm job {job} " in done.stderr


def test_setup_lines_reach_every_task_and_paths_may_be_odd(slurm, monkeypatch, tmp_path):
    monkeypatch.setenv("ENSEMBLE_SESSIONS", str(tmp_path / "my 100% $(odd) 'sessions'"))
    resource = SLURM | {"setup": ["export FROM_SETUP='a b'", "export PYTHONHOME=/another/python"]}
    product.run(
        {"resource": resource, "tasks": [{"command": "echo $FROM_SETUP", "ranks": n} for n in (1, 2)]}
    )
    assert [product.output(task) for task in product.inspect()["tasks"]] == ["a b\n", "a b\na b\n"]


def test_a_job_that_squeue_does_not_list_is_still_seen_to_be_canceled(slurm, monkeypatch):
    wrap(monkeypatch, "squeue", "exit 0")
    document = {"resource": SLURM | {"batch_options": ["--hold"]}, "tasks": [WHERE]}
    client = product.start(*product.COMMAND, "run", product.write(document))
    monkeypatch.setenv("PATH", os.environ["PATH"].partition(":")[2])
    slurm.output("scancel", *wait_for(slurm.jobs, "the job"))
    assert "the batch job was canceled" in product.finish(client, None).stdout
    assert product.inspect()["state"] == "CANCELED"
