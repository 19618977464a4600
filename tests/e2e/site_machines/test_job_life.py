"""A run inside the user's own job, and the ways in which a job ends early, under LSF, PBS and Flux."""

import os
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import product
from tests.support.site_runs import program, resource
from tests.support.waiting import wait_for

OWN_JOBS = {
    "ornl.summit": (["bsub"], "#BSUB -P ABC123 -nnodes 2 -W 20"),
    "anl.polaris": (
        ["qsub"],
        "#PBS -A ABC123 -q debug -l select=2,place=scatter,walltime=20:00,filesystems=home",
    ),
    "llnl.tuolumne": (["flux", "batch"], "#flux: -N2 -t 20m --setattr=bank=ABC123"),
}
REASONS = {
    "ornl.summit": "(Not enough job slot(s)); estimated start Mar 18 09:00",
    "anl.polaris": "Insufficient amount of resource: ncpus); estimated start 2030-03-18T09:00:00",
    "llnl.tuolumne": "(insufficient resources); estimated start 2030-03-18T09:00:00",
}


@pytest.fixture(params=OWN_JOBS)
def machine(request):
    return request.param


def start(machine, tasks, **options):
    document = {"resource": resource(machine, nodes=2), "tasks": tasks}
    return product.start(*product.COMMAND, "run", product.write(document), **options)


def start_busy(machine):
    tasks = [{"command": f"echo >{Path.cwd()}/began{n}; sleep 300", "ranks": n} for n in (1, 2)]
    client = start(machine, tasks)
    product.wait_for_file("began1")
    product.wait_for_file("began2")
    return client


def assert_ended(spool, state, kind):
    assert spool.wait_until_empty() == []
    session = product.inspect()
    assert (session["state"], session["cause"]["kind"]) == (state, kind)
    assert {task["cause"]["kind"] for task in session["tasks"]} == {kind}


def test_a_run_inside_the_users_job_uses_that_job(site, machine):
    spool = site(machine)
    task = {"command": "hostname", "ranks": 2, "ranks_per_node": 1}
    run = shlex.join([*product.COMMAND, "run", product.write({"resource": machine, "tasks": [task]})])
    submit, header = OWN_JOBS[machine]
    script = program("mine.sh", f"{header}\ncd {Path.cwd()}\n{run} 2>errors; echo $? >status")
    subprocess.run([*submit, script], check=True)
    assert product.wait_for_file("status") == "0\n", Path("errors").read_text()
    hosts = set(product.output(product.inspect()["tasks"][0]).split())
    assert len(hosts) == len(hosts & {"cn1", "cn2", "cn3", "cn4"}) == 2
    assert len(spool.jobs()) == 1
    assert spool.wait_until_empty() == []


def test_ctrl_c_in_the_queue_after_an_outage(site, machine):
    spool = site(machine)
    spool.switch("hold")
    spool.switch("banner", text="*** Maintenance on Tuesday ***")
    with open("progress", "w") as log:
        client = start(machine, [{"command": "true"}], stderr=log)
    of_a_stopped_queue = {"anl.polaris": "Queue not started", "llnl.tuolumne": "Submitted"}
    reason = (of_a_stopped_queue if spool.is_real else REASONS)[machine]
    wait_for(lambda: reason in Path("progress").read_text(), "the queue's reason and estimate")
    spool.switch("outage")
    assert product.inspect()["state"] == "QUEUED"
    spool.switch("outage", on=False)
    os.killpg(client.pid, signal.SIGINT)
    product.finish(client, 130)
    assert not spool.live()
    assert_ended(spool, "CANCELED", "canceled")


def test_ctrl_c_while_running(site, machine):
    spool, client = site(machine), start_busy(machine)
    os.killpg(client.pid, signal.SIGINT)
    product.finish(client, 130)
    assert_ended(spool, "CANCELED", "canceled")


def test_the_systems_own_cancel_command(site, machine):
    spool, client = site(machine), start_busy(machine)
    spool.jobs()[0].ask("cancel")
    product.finish(client, 1)
    assert_ended(spool, "CANCELED", "canceled")


def test_the_systems_own_cancel_command_in_the_queue(site, machine):
    spool = site(machine)
    spool.switch("hold")
    client = start(machine, [{"command": "true"}])
    wait_for(spool.live, "the job to be queued")[0].ask("cancel")
    assert "write" not in product.finish(client, 1).stdout
    assert_ended(spool, "CANCELED", "canceled")


def test_the_walltime(site, machine):
    # PBS sends the same signal as for qdel, so there only the clock tells the two apart.
    spool = site(machine, **({"seconds_used": 30 * 60 - 20} if machine == "anl.polaris" else {}))
    client = start_busy(machine)
    spool.jobs()[0].ask("expire")
    assert "walltime" in product.finish(client, 1).stdout
    assert_ended(spool, "FAILED", "walltime")


def test_a_failing_setup_line_is_shown(site):
    site("anl.polaris")
    wanted = resource("anl.polaris", setup=["echo no module named gcc/99 >&2; false"])
    done = product.run({"resource": wanted, "tasks": [{"command": "true"}]}, status=1)
    assert "could not start" in done.stdout
    assert "    no module named gcc/99\n" in done.stdout


def test_a_session_may_have_spaces_and_symbols_in_its_path(site, machine, monkeypatch):
    site(machine)
    monkeypatch.setenv("ENSEMBLE_SESSIONS", str(Path.cwd() / 'it\'s "a" %J {{id}} $HOME, a:b é'))
    tasks = [{"command": "echo fine", "ranks": ranks} for ranks in (1, 2)]
    product.run({"resource": resource(machine), "tasks": tasks})
    assert [product.output(task) for task in product.inspect()["tasks"]] == ["fine\n", "fine\nfine\n"]
