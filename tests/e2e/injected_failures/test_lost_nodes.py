"""Nodes that crash or fall silent, and a pilot that does."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from tests.support import product
from tests.support.injected_failures import begin, ends, here, is_alive, pid_in
from tests.support.resources import LOCAL, SLURM
from tests.support.waiting import until, wait_for


def held_on(node):
    """Shell text that hangs in a first attempt on that node, with its own id and its parent's in files."""
    hang = f"echo $PPID >{here('parent')}; echo $$ >{here('held')}; sleep 200"
    return f'if [ "$ENSEMBLE_NODE.$ENSEMBLE_ATTEMPT" = {node}.1 ]; then {hang}; fi'


def nodes(task):
    return {rank["node"] for rank in task["ranks"]}


def test_single_rank_tasks_of_a_crashed_node_run_again_elsewhere(disposable_slurm):
    task = {"command": f"{held_on('node2')}; {until('go')}", "cores_per_rank": 8}
    client = begin(SLURM | {"nodes": 3}, [task] * 3)
    pid_in("held")
    disposable_slurm.control("crash", "node2")
    Path("go").touch()
    assert "Node node2 was lost" in product.finish(client).stderr
    tasks = product.inspect()["tasks"]
    assert sorted(task["attempts"] for task in tasks) == [1, 1, 2]
    assert set().union(*map(nodes, tasks)) == {"node1", "node3"}


def test_an_mpi_task_of_a_crashed_node_runs_again_although_its_other_rank_has_succeeded(
    disposable_slurm, allreduce
):
    command = f"{allreduce('openmpi')}; {held_on('node2')}"
    client = begin(SLURM | {"nodes": 3}, [{"command": command, "ranks": 2, "ranks_per_node": 1}])
    pid_in("held")
    disposable_slurm.control("crash", "node2")
    # With this srun exits 0, at once.
    disposable_slurm.output("scontrol", "update", "nodename=node2", "state=down", "reason=test")
    product.finish(client)
    (task,) = product.inspect()["tasks"]
    assert (task["attempts"], nodes(task)) == (2, {"node1", "node3"})
    assert product.output(task).count("size=2 sum=3") == 2


def test_the_loss_of_the_pilots_node_ends_the_session_and_gives_the_job_back(disposable_slurm, monkeypatch):
    monkeypatch.setenv("ENSEMBLE_NODE_TIMEOUT", "6")
    client = begin(SLURM, [{"command": f"{held_on('node2')}; sleep 200", "cores_per_rank": 8}] * 2)
    held = pid_in("held")
    disposable_slurm.control("crash", "node1")
    assert "the node that ran the pilot was lost" in product.finish(client, 1).stdout
    assert set(ends().values()) == {("FAILED", "node_lost")} and not is_alive(held)
    wait_for(lambda: not disposable_slurm.jobs("RUNNING"), "the job to be given back")


def test_a_frozen_node_is_lost_and_ends_its_tasks_when_it_thaws(slurm, monkeypatch):
    monkeypatch.setenv("ENSEMBLE_NODE_TIMEOUT", "3")
    second = f'[ "$ENSEMBLE_ATTEMPT" = 1 ] || {{ echo >{here("again")}; {until("go")}; }}'
    client = begin(SLURM, [{"command": f"{held_on('node2')}; {second}", "cores_per_rank": 8}] * 2)
    held, worker = pid_in("held"), pid_in("parent")
    os.kill(worker, signal.SIGSTOP)
    product.wait_for_file("again")
    os.kill(worker, signal.SIGCONT)
    wait_for(lambda: not is_alive(held), "the first attempt to end")
    Path("go").touch()
    product.finish(client)
    assert [nodes(task) for task in product.inspect()["tasks"]] == [{"node1"}] * 2


def test_the_tasks_of_a_killed_worker_are_gone_before_they_run_again(slurm):
    second = f'[ "$ENSEMBLE_ATTEMPT" = 1 ] || ! kill -0 $(cat {here("held")})'
    client = begin(SLURM, [{"command": f"{held_on('node2')}; {second}", "cores_per_rank": 8}] * 2)
    pid_in("held")
    os.kill(pid_in("parent"), signal.SIGKILL)
    product.finish(client)
    assert sorted(task["attempts"] for task in product.inspect()["tasks"]) == [1, 2]


def test_the_loss_of_the_last_node_leaves_the_tasks_for_a_resume(slurm):
    client = begin(SLURM | {"nodes": 1}, [{"command": held_on("node1"), "cores_per_rank": 8}])
    pid_in("held")
    os.kill(pid_in("parent"), signal.SIGKILL)
    assert "all nodes of the job were lost" in product.finish(client, 1).stdout
    product.ensemble("resume", "last")


def hanging():
    command = f"echo $PPID >{here('worker')}; sleep 200 & echo $! >{here('sleep')}; wait"
    client = begin(LOCAL, [{"name": "hang", "command": command}])
    return client, pid_in("sleep")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_the_loss_of_a_local_runs_worker_ends_the_session_and_its_tasks(number, monkeypatch):
    monkeypatch.setenv("ENSEMBLE_NODE_TIMEOUT", "2")
    client, sleep = hanging()
    os.kill(pid_in("worker"), number)
    assert "the pilot's own worker died" in product.finish(client, 1).stdout
    assert ends() == {"hang": ("FAILED", "pilot")}
    assert not is_alive(sleep)


def test_a_worker_that_hears_nothing_from_the_pilot_ends_its_tasks(monkeypatch):
    monkeypatch.setenv("ENSEMBLE_NODE_TIMEOUT", "2")
    client, sleep = hanging()
    frozen = product.pilot()
    frozen.suspend()
    wait_for(lambda: not (is_alive(sleep) or is_alive(pid_in("worker"))), "the worker and its task to end")
    frozen.resume()
    assert "the pilot stood still" in product.finish(client, 1).stdout
    assert ends() == {"hang": ("FAILED", "node_lost")}


def test_a_pilot_that_waits_for_the_file_system_keeps_its_workers(monkeypatch):
    """A named pipe in the inbox holds up the pilot's loop as a file server would."""
    monkeypatch.setenv("ENSEMBLE_NODE_TIMEOUT", "2")
    pipe = '"$SHARED/../inbox/a.1.json"'
    product.run(
        {"resource": LOCAL, "tasks": [{"command": f"mkfifo {pipe}; exec 5>{pipe}; rm {pipe}; sleep 5"}]}
    )
    assert product.inspect()["tasks"][0]["attempts"] == 1


def test_a_local_run_goes_on_when_the_scripts_shell_is_killed():
    client = begin(LOCAL, [{"name": "on", "command": f"echo >{here('up')}; {until('go')}"}])
    product.wait_for_file("up")
    shell = product.pilot().parent()
    shell.kill()
    wait_for(lambda: not is_alive(shell.pid), "the shell to die")
    assert product.inspect()["state"] == "RUNNING"
    Path("go").touch()
    product.finish(client)


def test_a_batch_job_whose_shell_is_killed_ends_with_its_tasks_and_can_be_resumed(slurm):
    client = begin(SLURM, [{"name": "cut", "command": held_on("node1")}])
    pid_in("held")
    psutil.Process(product.pilot().ppid()).kill()
    product.finish(client, 1)
    assert ends() == {"cut": ("FAILED", "pilot")}
    wait_for(lambda: not product.processes(), "all processes to end")
    product.ensemble("resume", "last")


def test_scancel_leaves_no_process_even_of_tasks_that_ignore_it(slurm):
    command = f"trap '' TERM; setsid sleep 200 & echo $! >{here('up')}.$ENSEMBLE_RANKS; sleep 200"
    client = begin(SLURM, [{"name": f"ranks{n}", "command": command, "ranks": n} for n in (1, 2)])
    pid_in("up.1"), pid_in("up.2")
    slurm.output("scancel", *slurm.jobs())
    product.finish(client, 1)
    assert set(ends().values()) == {("CANCELED", "canceled")}
    wait_for(lambda: not product.processes(), "all processes to end")
