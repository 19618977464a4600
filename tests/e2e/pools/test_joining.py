"""`ensemble join`, inside batch jobs of the user's own."""

import shlex
from pathlib import Path

from tests.support import product
from tests.support.waiting import until, wait_for

RESOURCE = {"resource": "generic.slurm", "nodes": 1, "walltime": 5}


def join(slurm, session):
    command = shlex.join([*product.COMMAND, "join", session])
    Path("status").unlink(missing_ok=True)
    options = "--parsable", "--exclusive", "-o", "join.out"
    return slurm.output("sbatch", *options, "--wrap", f"{command}; echo $? >status").strip()


def test_a_job_joins_a_running_session_without_pools_whose_task_goes_on(slurm):
    task = {"cores_per_rank": 8, "sandbox": False}
    held = task | {"name": "held", "command": f"echo up >{Path.cwd()}/up; {until('gate')}; echo held"}
    opener = task | {"name": "opener", "command": f"echo opener; touch {Path.cwd()}/gate"}
    session = product.run({"resource": RESOURCE, "tasks": [held, opener]}, "--detach").stdout.strip()
    product.wait_for_file("up")
    joined = join(slurm, session)
    assert product.wait_for_file("status") == "0\n"
    assert "This job has done 1 task" in Path("join.out").read_text()
    wait_for(lambda: not slurm.jobs(), "both jobs to leave")
    found, tasks = product.inspect(), product.tasks()
    assert (found["state"], found["jobs"][1]["id"]) == ("DONE", joined)
    assert [tasks[name]["job"] for name in ("held", "opener")] == [job["id"] for job in found["jobs"]]
    assert all(name in product.output(tasks[name]) for name in tasks)


def test_a_job_takes_up_a_session_that_has_run_out_of_jobs_but_not_one_that_was_canceled(slurm):
    task = {"command": f"echo up >{Path.cwd()}/up; {until('gate')}"}
    canceled = product.run({"resource": RESOURCE, "tasks": [task]}, "--detach").stdout.strip()
    product.ensemble("cancel", canceled)
    join(slurm, canceled)
    assert product.wait_for_file("status") == "0\n"
    assert "is CANCELED, and has no work" in Path("join.out").read_text()

    Path("up").unlink(missing_ok=True)
    session = product.run({"resource": RESOURCE, "tasks": [task]}, "--detach").stdout.strip()
    product.wait_for_file("up")
    product.pilot().kill()
    wait_for(lambda: not slurm.jobs(), "the job to die")
    Path("gate").touch()
    joined = join(slurm, session)
    assert product.wait_for_file("status") == "0\n"
    found = product.inspect(session)
    assert (found["state"], found["tasks"][0]["job"]) == ("DONE", joined)

    assert "not inside a Slurm job" in product.ensemble("join", session, status=2).stderr


def test_a_job_whose_pilot_starts_only_after_the_work_is_done_has_not_failed(slurm, monkeypatch):
    setup = f'[ -z "$IS_JOINING" ] || {{ touch {Path.cwd()}/gate; {until("late")}; }}'
    task = {"command": f"echo up >{Path.cwd()}/up; {until('gate')}"}
    session = product.run(
        {"resource": RESOURCE | {"setup": [setup]}, "tasks": [task]}, "--detach"
    ).stdout.strip()
    product.wait_for_file("up")
    monkeypatch.setenv("IS_JOINING", "yes")
    join(slurm, session)
    wait_for(lambda: product.inspect()["state"] == "DONE", "the session's end")
    Path("late").touch()
    assert product.wait_for_file("status") == "0\n", Path("join.out").read_text()
    assert "This job has done 0 tasks" in Path("join.out").read_text()
