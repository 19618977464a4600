"""Passwords stay with the client, and a server that does not answer costs a run nothing but a line."""

import contextlib
import json
import os
import shlex
import socket
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import manual, product
from tests.support.product import COMMAND, ensemble
from tests.support.servers import HOST, MARK, PASSWORD, library
from tests.support.waiting import until, wait_for

RABBITMQ, MONGODB = "ENSEMBLE_RABBITMQ_URL", "ENSEMBLE_MONGODB_URL"


@pytest.fixture
def port():
    """It refuses connections until it is told to listen, and then never answers."""
    library("pika")
    library("pymongo")
    with socket.socket() as held:
        held.bind((HOST, 0))
        yield held


def point_at(port, monkeypatch, *variables):
    for variable in variables:
        scheme = "amqp" if variable == RABBITMQ else "mongodb"
        monkeypatch.setenv(variable, f"{scheme}://me:{PASSWORD}@{HOST}:{port.getsockname()[1]}")


def waiting_task():
    here = Path.cwd()
    return {"command": f"env; echo up >{here}/up; {until('go')}"}


def feeders_of(client):
    return [each for each in psutil.Process(client.pid).children() if "mirrors.feeder" in str(each.cmdline())]


def leaks(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if MARK in str([process.cmdline(), process.environ()]):
                found.append(process.cmdline())
    return found


def files_with_the_password():
    files = [file for file in Path("sessions").rglob("*") if file.is_file()]
    assert any(b"ENSEMBLE_RANK=0" in file.read_bytes() for file in files), "no task has shown its environment"
    return [file for file in files if MARK.encode() in file.read_bytes()]


def watch_the_job():
    try:
        product.wait_for_file("up")
        job = product.processes()
        assert product.pilot() in job
        assert leaks(job) == []
    finally:
        Path("go").touch()


def test_servers_that_hang_neither_fail_nor_hold_a_run_and_no_password_shows(port, monkeypatch):
    port.listen()
    point_at(port, monkeypatch, RABBITMQ, MONGODB)
    client = product.start(*COMMAND, "run", product.write({"tasks": [waiting_task()]}))
    try:
        product.wait_for_file("up")
        family = psutil.Process(client.pid).children(recursive=True)
        feeders = feeders_of(client)
        assert len(feeders) == 2
        assert leaks(family) == []
    finally:
        watch_the_job()
        done = product.finish(client)

    (line,) = (line for line in done.stderr.splitlines() if "behind" in line)
    assert "RabbitMQ at" in line and "MongoDB at" in line and "To catch up: ensemble mirror run-" in line
    assert MARK not in done.stdout + done.stderr
    assert files_with_the_password() == []
    assert not any(feeder.is_running() for feeder in feeders)


def test_a_feeder_ends_when_its_client_is_killed(port, monkeypatch):
    point_at(port, monkeypatch, RABBITMQ)
    client = product.start(*COMMAND, "run", product.write({"tasks": [waiting_task()]}))
    try:
        product.wait_for_file("up")
        (feeder,) = feeders_of(client)
        client.kill()
        product.finish(client, status=-9)

        def has_ended():
            with contextlib.suppress(psutil.NoSuchProcess):
                return feeder.status() == psutil.STATUS_ZOMBIE
            return True

        wait_for(has_ended, "the feeder to end")
    finally:
        Path("go").touch()
    wait_for(lambda: product.inspect()["state"] == "DONE", "the run to end without its client")


@pytest.mark.parametrize("inside", [False, True], ids=["submitted", "inside_the_users_job"])
def test_a_slurm_job_does_not_get_the_passwords(slurm, port, monkeypatch, inside):
    point_at(port, monkeypatch, RABBITMQ, MONGODB)
    resource = {"resource": "generic.slurm", "nodes": 1, "walltime": 5}
    argv = [*COMMAND, "run", product.write({"resource": resource, "tasks": [waiting_task() | {"ranks": 2}]})]
    if inside:
        monkeypatch.delenv(MONGODB)
        slurm.output(
            "sbatch",
            "--nodes=1",
            "--exclusive",
            "--time=6",
            "--output=client.out",
            "--wrap",
            shlex.join(argv),
        )
    else:
        product.finish(product.start(*argv, "--detach"))
    watch_the_job()
    wait_for(lambda: not slurm.jobs(), "the job to end")

    assert product.inspect()["state"] == "DONE"
    assert files_with_the_password() == []
    if inside:
        assert "To catch up" in (said := Path("client.out").read_text()) and MARK not in said


def test_neither_a_profile_nor_a_copy_of_the_environment_brings_them_to_a_task(port, monkeypatch):
    point_at(port, monkeypatch, RABBITMQ)
    Path("profile").write_text(f"export {MONGODB}=mongodb://me:{MARK}@{HOST}\n")
    done = product.script(
        """
        import os
        from ensemble import AppManager, Pipeline, Stage, Task

        pipeline, stage, manager = Pipeline(), Stage(), AppManager()
        copied = {name: value for name, value in os.environ.items() if name.endswith("_URL")}
        stage.add_tasks(Task(executable="env", environment=copied))
        pipeline.add_stages(stage)
        manager.resource_desc = {"resource": "local.localhost", "setup": [". ./profile"]}
        manager.workflow = [pipeline]
        manager.run()
        """
    )
    assert "(Connection refused). To catch up: ensemble mirror script-" in done.stderr
    manual.assert_sample("mirrors.md", "warning: MongoDB", done.stderr, ["MongoDB", "db.example.org", "melt"])
    assert files_with_the_password() == []


def test_a_bad_url_is_refused_before_there_is_a_session(monkeypatch):
    monkeypatch.setenv(MONGODB, f"mongodb://me:{MARK}/x@{HOST}")
    command = product.run({"tasks": [{"command": "true"}]}, status=2)
    script = product.script(
        """
        from ensemble import AppManager, Pipeline, Stage, Task

        pipeline, stage, manager = Pipeline(), Stage(), AppManager()
        stage.add_tasks(Task(executable="true"))
        pipeline.add_stages(stage)
        manager.workflow = [pipeline]
        manager.run()
        """,
        status=2,
    )
    for done in (command, script):
        assert MONGODB in done.stderr and "%2F" in done.stderr and MARK not in done.stderr
    assert not Path("sessions").exists()


def test_mirror_says_how_to_switch_one_on_and_a_plain_run_loads_no_library():
    program = (
        "import atexit, json, sys; atexit.register(lambda: json.dump(list(sys.modules), open('seen', 'w')))"
    )
    program += "; from ensemble.cli import main; main()"
    file = product.write({"tasks": [{"command": "true"}]})
    product.finish(product.start(sys.executable, "-c", program, "run", file))
    assert {"pika", "pymongo", "radical"}.isdisjoint(json.loads(Path("seen").read_text()))

    refusal = ensemble("mirror", "last", status=2, env=os.environ | {RABBITMQ: " "}).stderr
    assert RABBITMQ in refusal and MONGODB in refusal
