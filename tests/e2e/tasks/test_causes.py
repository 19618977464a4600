"""Nothing fails without a cause."""

import os
import signal
from pathlib import Path

import pytest

from tests.support import product
from tests.support.needs import need
from tests.support.resources import for_launcher
from tests.support.waiting import wait_for

SLURM = {"resource": "generic.slurm", "nodes": 2, "walltime": 5}


@pytest.fixture(params=["fork", "mpirun.openmpi", "mpiexec.hydra", "srun"])
def resource(request):
    return for_launcher(request)


def test_each_failure_has_its_kind_and_its_rank(resource):
    second = 'if [ "$ENSEMBLE_RANK" = 1 ]; then {}; else sleep 300; fi'.format
    cases = {
        "exit": {"command": second("sh -c 'exit 3'")},
        "signal": {"command": second("sh -c 'kill -SEGV $$'")},
        "not_found": {"command": second("no-such-solver")},
        "pre_exec": {"command": "sleep 300", "pre_exec": ['test "$ENSEMBLE_RANK" != 1']},
    }
    done = product.run(
        {"resource": resource, "tasks": [{"name": k, "ranks": 2, **v} for k, v in cases.items()]}, status=1
    )
    for (kind, task), code in zip(product.tasks().items(), (3, 139, 127, 1), strict=True):
        assert (task["state"], task["exit_code"], task["cause"]["kind"]) == ("FAILED", code, kind)
        assert (task["cause"]["rank"], task["cause"]["node"]) == (1, task["ranks"][1]["node"])
        assert f"FAILED {task['path']}" in done.stdout
    assert not product.processes()


def test_a_rank_that_fails_before_hydra_has_reached_every_node_ends_its_task(slurm, monkeypatch):
    need("mpiexec.hydra")
    # Hydra tells only the proxies that it knows of to stop. This holds node1's back until it has done so.
    held = 'until grep -qs "BAD TERMINATION" "$PWD"/*.out; do sleep 0.05; done'
    Path("late").write_text(f'#!/bin/bash\n[[ $SLURMD_NODENAME != node1 ]] || {held}\nexec "$@"\n')
    Path("srun").write_text(
        "#!/bin/bash\nwords=()\n"
        f'for w; do [[ $w != *hydra_pmi_proxy ]] || words+=(bash "{Path.cwd()}/late"); words+=("$w"); done\n'
        'exec srun "${words[@]}"\n'
    )
    Path("srun").chmod(0o755)
    monkeypatch.setenv("HYDRA_LAUNCHER_EXEC", str(Path("srun").resolve()))
    resource = SLURM | {"launch_method": "mpirun", "launcher_command": "mpiexec.hydra"}
    task = {"command": "sleep 300", "ranks": 2, "ranks_per_node": 1, "pre_exec": ["((ENSEMBLE_RANK != 1))"]}
    product.run({"resource": resource, "tasks": [task]}, status=1)
    cause = product.inspect()["tasks"][0]["cause"]
    assert (cause["kind"], cause["rank"], cause["node"]) == ("pre_exec", 1, "node2")
    assert not product.processes()


@pytest.mark.parametrize("scope", ["rank", "task"])
def test_an_emptied_path_breaks_at_most_its_own_task(resource, scope):
    common = {"ranks": 2, "exec_scope": scope, "pre_exec": ["export PATH= LD_LIBRARY_PATH="]}
    tasks = [
        {"name": "relative", "command": "uname", **common},
        {"name": "absolute", "command": "/bin/uname", **common},
        {"name": "bystander", "command": "uname", "ranks": 2},
    ]
    product.run({"resource": resource, "tasks": tasks}, status=1)
    assert {name: task["state"] for name, task in product.tasks().items()} == {
        "relative": "FAILED",
        "absolute": "DONE",
        "bystander": "DONE",
    }
    said = product.ensemble("inspect", "last", "relative").stdout
    assert "not_found" in said
    assert "changed PATH to ''" in said


def test_the_summary_ends_with_a_command_that_shows_the_failure():
    done = product.run({"tasks": [{"name": "it's bad", "command": "echo out of range >&2; false"}]}, status=1)
    assert "| out of range" in done.stdout
    command = done.stdout.splitlines()[-1].removeprefix("Next: ensemble")
    shown = product.finish(product.start("sh", "-c", " ".join(product.COMMAND) + command)).stdout
    assert "the command exited with status 1" in shown
    assert "| out of range" in shown


def test_a_launcher_that_fails_is_blamed_in_its_own_words(slurm):
    resource = SLURM | {"mpi": "pmix", "launcher_options": ["--no-such-option"]}
    product.run({"resource": resource, "tasks": [{"command": "true", "ranks": 2}]}, status=1)
    cause = product.inspect()["tasks"][0]["cause"]
    assert cause["kind"] == "launcher"
    assert "--no-such-option" in cause["message"]


@pytest.mark.parametrize("where", ["local", "slurm"])
@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        ("module load no-such-thing", "module load no-such-thing"),
        ("echo quota exceeded; exit 7", "quota exceeded"),
        ("ulimit -v 9000", "pilot.log"),
        ("export PATH=/nowhere", "not on PATH"),
    ],
)
def test_a_pilot_that_cannot_start_gives_its_reason(request, where, setup, reason):
    resource = {"resource": "local.localhost", "cpus": 2}
    if where == "slurm":
        request.getfixturevalue("slurm")
        resource = SLURM
    done = product.run(
        {"resource": resource | {"setup": [setup]}, "tasks": [{"command": "true", "mpi": True}]}, status=1
    )
    assert "the pilot could not start" in done.stdout
    assert reason in done.stdout
    session = product.inspect()
    assert (session["state"], session["cause"]["kind"], session["tasks"][0]["state"]) == (
        "FAILED",
        "pilot",
        "CANCELED",
    )


def running(resource):
    """A run with one task done and two that go on."""
    stages = [
        {"tasks": [{"name": "quick", "command": "true"}]},
        {
            "tasks": [
                {
                    "name": f"slow{ranks}",
                    "ranks": ranks,
                    "command": f"echo >{Path.cwd()}/up{ranks}; sleep 300",
                }
                for ranks in (1, 2)
            ]
        },
    ]
    client = product.start(*product.COMMAND, "run", product.write({"resource": resource, "stages": stages}))
    product.wait_for_file("up1")
    product.wait_for_file("up2")
    return client


def test_workers_end_themselves_and_their_tasks_when_the_pilot_is_killed(resource):
    client = running(resource)
    product.pilot().kill()
    assert "the pilot died" in product.finish(client, 1).stdout
    wait_for(lambda: not product.processes(), "all processes to end")
    tasks = product.tasks()
    assert tasks["quick"]["state"] == "DONE"
    assert (tasks["slow2"]["state"], tasks["slow2"]["cause"]["kind"]) == ("FAILED", "pilot")


def test_a_dead_pilot_never_shows_as_running():
    client = running({"resource": "local.localhost", "cpus": 3, "launch_method": "fork"})
    assert product.inspect()["state"] == "RUNNING"
    client.kill()
    client.communicate()
    os.killpg(os.getpgid(product.pilot().pid), signal.SIGKILL)
    wait_for(lambda: not product.processes(), "all processes to end")
    session = product.inspect()
    assert (session["state"], session["cause"]["kind"]) == ("FAILED", "pilot")


def test_scancel_is_a_cancellation_and_not_a_failure(slurm):
    client = running(SLURM)
    slurm.output("scancel", *slurm.jobs())
    product.finish(client, 1)
    assert [(t["state"], t["cause"] and t["cause"]["kind"]) for t in product.tasks().values()] == [
        ("DONE", None),
        *[("CANCELED", "canceled")] * 2,
    ]


def test_the_summary_shows_a_programs_own_complaint_and_not_the_launchers():
    need("lmp", "mpirun")
    tasks = [{"command": "lmp -in in.missing -log none", "ranks": 2}]
    done = product.run({"resource": {"resource": "local.localhost", "cpus": 2}, "tasks": tasks}, status=1)
    assert "Cannot open input script in.missing" in done.stdout and "-----" not in done.stdout


def test_open_mpis_trouble_with_its_own_help_text_does_not_hide_the_programs_complaint():
    noise = "[n1:16942] [[11984,0],0] ORTE_ERROR_LOG: Out of resource in file util/show_help.c at line 507"
    done = product.run({"tasks": [{"command": f"echo no input; echo '{noise}' >&2; false"}]}, status=1)
    assert "| no input" in done.stdout
