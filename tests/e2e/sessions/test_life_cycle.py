"""A session's jobs and clients, where one of them dies or sees old files."""

import json
import os
import shlex
import shutil
import time
from pathlib import Path

import pytest

from ensemble.journal.records import RequestAnswered
from tests.support import journals, product
from tests.support.chains import jobs, kill_pilot_and_script
from tests.support.injected_failures import here, pid_in
from tests.support.needs import need, unavailable
from tests.support.resources import LOCAL, SLURM
from tests.support.waiting import until, wait_for

FIRST = '[ "$ENSEMBLE_ATTEMPT" != 1 ] ||'


def hangs_at_first(name="t"):
    return {"name": name, "command": f"{FIRST} {{ echo $$ >{here('held')}; sleep 200; }}"}


def start(resource, tasks, *options, **top):
    file = product.write({"resource": resource, "tasks": tasks, **top})
    return product.start(*product.COMMAND, "run", file, *options)


@pytest.mark.parametrize("where", ["local", "slurm"])
def test_the_client_submits_the_next_job_when_pilot_and_script_are_killed(where, request):
    if where == "slurm":
        request.getfixturevalue("slurm")
    client = start(SLURM | {"nodes": 1} if where == "slurm" else LOCAL, [hangs_at_first()], max_allocations=3)
    pid_in("held")
    kill_pilot_and_script()
    assert "job 2 of 3" in product.finish(client).stderr
    assert jobs() == [("FAILED", "pilot"), ("DONE", None)]
    assert product.tasks()["t"]["job"] == product.inspect()["jobs"][1]["id"]


def test_the_client_submits_the_next_job_when_the_pilots_node_dies(own_slurm, monkeypatch):
    monkeypatch.setenv("ENSEMBLE_NODE_TIMEOUT", "6")
    bed = own_slurm(3)
    client = start(SLURM | {"nodes": 2}, [hangs_at_first()], max_allocations=3)
    pid_in("held")
    bed.control("crash", "node1")
    bed.output("scontrol", "update", "nodename=node1", "state=down", "reason=test")
    product.finish(client)
    assert jobs() == [("FAILED", "node_lost"), ("DONE", None)]


@pytest.mark.parametrize("allowed", [1, 2])
def test_a_job_whose_first_node_dies_before_it_has_workers_is_given_back(own_slurm, allowed):
    """Slurm would keep it running, without its script, until its walltime."""
    bed = own_slurm(4)
    setup = [f"[ -e {here('held')} ] || {{ echo $$ >{here('held')}; sleep 200; }}"]
    client = start(SLURM | {"nodes": 2, "setup": setup}, [{"command": "true"}], max_allocations=allowed)
    pid_in("held")
    bed.control("crash", "node1")
    bed.output("scontrol", "update", "nodename=node1", "state=down", "reason=test")
    product.finish(client, status=2 - allowed)
    assert jobs() == [("FAILED", "node_lost"), ("DONE", None)][:allowed]
    wait_for(lambda: not bed.jobs(), "the job to be given back")


def test_without_a_client_a_dead_job_ends_the_run_with_its_cause_and_resume_goes_on():
    product.finish(start(LOCAL, [hangs_at_first()], "--detach", max_allocations=3))
    pid_in("held")
    kill_pilot_and_script()
    status = product.ensemble("status", "--watch", status=1).stdout
    assert "the pilot died" in status and "is to follow" not in status
    product.ensemble("resume", "last")


def test_a_run_inside_a_batch_job_is_dead_when_that_job_is(own_slurm):
    bed = own_slurm(2, features="pids")
    file = product.write({"resource": {"resource": "generic.slurm"}, "tasks": [hangs_at_first()]})
    bed.output(
        "sbatch",
        "-w",
        "node1",
        "--exclusive",
        "--no-requeue",
        "--wrap",
        shlex.join([*product.COMMAND, "run", file]),
    )
    pid_in("held")
    assert product.inspect()["state"] == "RUNNING"
    bed.control("crash", "node1")
    bed.output("scontrol", "update", "nodename=node1", "state=down", "reason=test")
    wait_for(lambda: product.inspect()["state"] == "FAILED", "the session to show as dead")
    assert product.inspect()["cause"]["kind"] == "node_lost"
    file = product.write({"resource": SLURM | {"nodes": 1}, "tasks": [hangs_at_first()]})
    product.ensemble("resume", "last", "--update", file)


def test_an_attempt_whose_pilot_dies_lasts_until_the_last_sign_of_life():
    client = start(LOCAL, [hangs_at_first()])
    pid_in("held")
    client.kill()
    product.finish(client, status=None)
    started = wait_for(lambda: product.tasks()["t"]["started"], "the start to be committed")
    alive = next(Path("sessions").iterdir()) / "jobs/1/alive"
    seen = wait_for(
        lambda: alive.exists() and (at := float(alive.read_text())) > started + 1 and at, "a sign of life"
    )
    kill_pilot_and_script()
    wait_for(lambda: product.inspect()["state"] == "FAILED", "the pilot to show as dead")
    assert seen <= product.tasks()["t"]["ended"] == product.inspect()["jobs"][0]["ended"] < time.time()


def test_a_client_whose_files_lag_neither_cuts_the_journal_nor_waits_for_its_cache(
    own_slurm, monkeypatch, tmp_path
):
    """The caches last for longer than the test may."""
    need("bindfs")
    if not os.path.exists("/dev/fuse"):
        unavailable("needs /dev/fuse")
    monkeypatch.setenv("TESTBED_CACHE_SECONDS", "600")
    monkeypatch.setenv("TESTBED_CACHE_DATA", "yes")
    bed = own_slurm(cached=tmp_path)
    stages = [{"tasks": [{"command": f"echo {n} >>{here('log')}; sleep 0.3"}]} for n in range(4)]
    file = product.write({"resource": SLURM | {"nodes": 1}, "stages": stages, "max_allocations": 2})
    assert "4 of 4 tasks done" in bed.control("login", *product.COMMAND, "run", file)
    assert "4 of 4 tasks done" in bed.control("login", *product.COMMAND, "resume", "last", "--retry-failed")
    assert json.loads(bed.control("login", *product.COMMAND, "inspect", "last", "--json"))["state"] == "DONE"
    assert (Path("log").read_text().split(), jobs()) == (list("0123"), [("DONE", None)])


def test_a_copy_of_a_live_session_cannot_cancel_the_originals_job():
    client = start(LOCAL, [{"name": "t", "command": f"echo $$ >{here('held')}; {until('go')}"}])
    pid_in("held")
    wait_for(lambda: product.tasks()["t"]["state"] == "RUNNING", "the start to be committed")
    copy = shutil.copytree(product.inspect()["directory"], "copy", ignore=shutil.ignore_patterns(".*"))
    for command in (["cancel", copy], ["cancel", copy, "t"], ["resume", copy]):
        assert "is a copy of" in product.ensemble(*command, status=2).stderr
    Path("go").touch()
    product.finish(client)
    assert "was copied from" in product.inspect(copy)["cause"]["message"]
    product.ensemble("resume", copy)
    assert (jobs(), jobs(copy)) == ([("DONE", None)], [("FAILED", "pilot"), ("DONE", None)])


@pytest.mark.parametrize("phase", ["queued", "running"])
def test_canceling_many_tasks_is_one_request_that_does_not_wait_for_the_queue(phase, slurm):
    many = {"name": "many-{{i}}", "sweep": {"i": {"from": 1, "to": 300}}, "command": "true"}
    stages = [
        {"tasks": [{"name": "gate", "command": f"echo $$ >{here('held')}; {until('go')}"}]},
        {"tasks": [many]},
    ]
    resource = SLURM | {"nodes": 1, "batch_options": ["--hold"] if phase == "queued" else []}
    client = product.start(*product.COMMAND, "run", product.write({"resource": resource, "stages": stages}))
    (job,) = wait_for(slurm.jobs, "the job")
    if phase == "running":
        pid_in("held")
    assert "Canceled 300 unfinished tasks" in product.ensemble("cancel", "last", "many-*").stdout
    assert sum(task["state"] == "CANCELED" for task in product.tasks().values()) == 300
    if phase == "queued":
        slurm.output("scontrol", "release", job)
    Path("go").touch()
    assert "1 of 301 tasks done" in product.finish(client, 1).stdout
    assert len(journals.records(kind=RequestAnswered)) == 1
    assert not list(Path("sessions").glob("*/inbox/*"))
