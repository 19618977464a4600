"""Ctrl-C and `ensemble cancel` end the job, leave no process, and leave a session that can be read."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import product
from tests.support.needs import need
from tests.support.resources import SLURM
from tests.support.waiting import until, wait_for


def stubborn(name):
    return f"trap '' TERM; setsid sleep 300 & echo >{Path.cwd()}/{name}; sleep 300"


def press_ctrl_c(client):
    os.killpg(client.pid, signal.SIGINT)
    done = product.finish(client, 130)
    assert "Traceback" not in done.stderr
    assert not product.processes()
    session = product.inspect()
    assert (session["state"], session["cause"]["kind"]) == ("CANCELED", "canceled")
    return session


@pytest.mark.parametrize("where", ["local", "slurm"])
def test_ctrl_c_while_running(request, where):
    need("mpirun")
    bed = request.getfixturevalue("slurm") if where == "slurm" else None
    stages = [
        {"tasks": [{"command": "true"}]},
        {"tasks": [{"command": stubborn("one")}, {"command": stubborn("two"), "ranks": 2}]},
        {"tasks": [{"command": "true"}]},
    ]
    resource = SLURM if bed else {"resource": "local.localhost", "cpus": 3}
    client = product.start(*product.COMMAND, "run", product.write({"resource": resource, "stages": stages}))
    product.wait_for_file("one")
    product.wait_for_file("two")
    assert [task["state"] for task in press_ctrl_c(client)["tasks"]] == ["DONE", *["CANCELED"] * 3]
    assert not (bed and bed.jobs())


def test_ctrl_c_in_the_queue_which_shows_slurms_reason(slurm):
    slurm.output("sbatch", "-N4", "--exclusive", "-o", "/dev/null", "--wrap", "sleep 300")
    (blocker,) = wait_for(lambda: slurm.jobs("RUNNING"), "the cluster to be full")
    with open("progress", "w") as log:
        client = product.start(
            *product.COMMAND,
            "run",
            product.write({"resource": SLURM, "tasks": [{"command": "true"}]}),
            stderr=log,
        )
    wait_for(lambda: "Waiting in the queue (Resources)" in Path("progress").read_text(), "Slurm's reason")
    assert product.inspect()["state"] == "QUEUED"
    assert "(Resources)" in product.ensemble("inspect", "last").stdout
    os.killpg(client.pid, signal.SIGINT)
    product.finish(client, 130)
    assert slurm.jobs() == [blocker]
    session = product.inspect()
    assert (session["state"], session["tasks"][0]["cause"]["kind"]) == ("CANCELED", "canceled")


def test_ctrl_c_during_setup():
    resource = {"resource": "local.localhost", "setup": ["echo >in-setup; sleep 300"]}
    client = product.start(
        *product.COMMAND, "run", product.write({"resource": resource, "tasks": [{"command": "true"}]})
    )
    product.wait_for_file("in-setup")
    assert press_ctrl_c(client)["tasks"][0]["attempts"] == 0


def test_ctrl_c_in_a_script():
    text = f"""
        from ensemble import AppManager, Pipeline, Stage, Task
        task = Task(executable="echo >{Path.cwd()}/up; sleep 300")
        manager = AppManager()
        manager.workflow = [Pipeline(stages=Stage(tasks=task))]
        try:
            manager.run()
        finally:
            open("state", "w").write(task.state)
    """
    client = product.start(sys.executable, product.write(text, "script.py"))
    product.wait_for_file("up")
    press_ctrl_c(client)
    assert Path("state").read_text() == "CANCELED"


def test_cancel_ends_one_task_and_then_the_session():
    tasks = [{"name": name, "command": f"echo >{Path.cwd()}/{name}; sleep 300"} for name in ("a", "b")]
    resource = {"resource": "local.localhost", "cpus": 1}
    client = product.start(*product.COMMAND, "run", product.write({"resource": resource, "tasks": tasks}))
    product.wait_for_file("a")
    assert [task["state"] for task in product.tasks().values()] == ["RUNNING", "WAITING"]
    assert "RUNNING" in product.ensemble("list").stdout
    product.ensemble("cancel", "last", "a")
    product.wait_for_file("b")
    assert wait_for(lambda: product.tasks()["a"]["cause"], "the end to be committed")["kind"] == "canceled"
    heartbeats = psutil.Process(client.pid).children()
    heartbeats = [each for each in heartbeats if "presence" in each.cmdline()]
    product.ensemble("cancel", "last")
    assert set(product.processes()) <= set(heartbeats), "only the client may still be ending"
    assert product.finish(client, 1).stdout.startswith("CANCELED")


def test_the_run_outlives_its_client():
    here = Path.cwd()
    stages = [
        {"tasks": [{"command": f"echo >{here}/up; {until('go')}"}]},
        {"tasks": [{"command": "true"}]},
    ]
    client = product.start(*product.COMMAND, "run", product.write({"stages": stages}))
    product.wait_for_file("up")
    os.killpg(client.pid, signal.SIGHUP)
    product.finish(client, -signal.SIGHUP)
    Path("go").touch()
    assert wait_for(lambda: product.inspect()["state"] == "DONE", "the run to end")


def test_ctrl_c_before_there_is_a_job():
    text = """
        import signal, sys
        from ensemble import Executor

        def press(frame, event, argument):
            if "checkers" in frame.f_code.co_filename:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

        sys.setprofile(press)
        Executor(cpus=1)
    """
    assert product.script(text, 130).stderr == "Interrupted.\n"


def test_ctrl_c_in_the_scripts_own_code_shows_where_it_was():
    text = "import signal\nfrom ensemble import exceptions\nsignal.raise_signal(signal.SIGINT)"
    assert "line 3" in product.script(text, -signal.SIGINT).stderr
