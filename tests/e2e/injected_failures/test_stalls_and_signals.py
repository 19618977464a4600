"""Tasks that do nothing, ranks that wait for one that has failed, and the signal for a checkpoint."""

import signal
import sys
from pathlib import Path

import pytest

from ensemble.pilot import signals
from tests.support import product
from tests.support import site_runs as runs
from tests.support.injected_failures import ends
from tests.support.resources import LOCAL

SAVER = """\
import signal, sys, time
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(print("saved")))
time.sleep(200)
"""


@pytest.mark.parametrize("resource", ["mpirun.openmpi", "srun"], indirect=True)
def test_only_a_task_without_output_and_cpu_use_has_stalled(resource):
    loop = "while ((SECONDS < 7)); do {}; done".format
    commands = {
        "asleep": "sleep 200",
        "writes": "perl -e '$| = 1; for (1..14) { print qq(.\\n); select(undef, undef, undef, 0.5) }'",
        "short_children": loop("sh -c 'i=0; while [ $i -lt 9000 ]; do i=$((i+1)); done'; sleep 0.3"),
    }
    tasks = [
        {"name": f"{name}{ranks}", "command": command, "ranks": ranks, "stall_timeout": 4}
        for name, command in commands.items()
        for ranks in (1, 2)
    ]
    product.run(
        {"resource": resource | ({"cpus": 9} if "cpus" in resource else {}), "tasks": tasks}, status=1
    )
    assert {name: end for name, end in ends().items() if end[0] != "DONE"} == {
        "asleep1": ("FAILED", "stalled"),
        "asleep2": ("FAILED", "stalled"),
    }


def test_a_failed_rank_ends_its_task_where_the_launcher_would_wait(site):
    site("llnl.tuolumne")
    command = "case $ENSEMBLE_RANK in 0) : ;; 1) sleep 1; exit 5 ;; 2) sleep 200 ;; esac"
    tasks = [{"command": command, "ranks": 3}]
    product.run({"resource": runs.resource("llnl.tuolumne", nodes=1), "tasks": tasks}, status=1)
    (task,) = product.inspect()["tasks"]
    assert (task["exit_code"], task["cause"]["kind"], task["cause"]["rank"]) == (5, "exit", 1)


def savers(before):
    Path("saver.py").write_text(SAVER)
    saver = f"{sys.executable} -S {Path.cwd()}/saver.py"
    commands = {
        "plain": saver,
        "script_and_pipe": f"sh -c '{saver}; true' | cat",
        "shell": "trap 'echo saved' USR1; sleep 200 & wait; true",
    }
    fields = {"ranks": 2, "checkpoint_signal": "USR1", "checkpoint_before": before}
    return [{"name": name, "command": command, **fields} for name, command in commands.items()]


@pytest.mark.parametrize("resource", ["fork", "srun"], indirect=True)
def test_the_checkpoint_signal_reaches_the_command_of_every_rank(resource):
    # Under Slurm the deadline is 12 s before the limit.
    tasks = savers(before=56 if resource is LOCAL else 41)
    quick = {
        "name": "quick",
        "command": "true & wait; echo early",
        "checkpoint_signal": "TERM",
        "checkpoint_before": 5,
    }
    product.run({"resource": resource | {"walltime": 1}, "tasks": [*tasks, quick]})
    assert [product.output(task) for task in product.tasks().values()] == ["saved\n" * 2] * 3 + ["early\n"]


def test_the_checkpoint_signal_needs_no_worker_on_the_nodes(site):
    site("ornl.summit")
    task = savers(before=43)[0]  # LSF gives the time left in whole minutes, so one of the two goes unused.
    product.run({"resource": runs.resource("ornl.summit", nodes=1, walltime=2), "tasks": [task]})
    assert product.output(product.inspect()["tasks"][0]) == "saved\n" * 2


@pytest.mark.parametrize(
    ("number", "said", "kind"),
    [
        (signal.SIGUSR2, "", "walltime"),
        (signal.SIGALRM, "", "walltime"),
        (signal.SIGINT, "", "canceled"),
        (signal.SIGTERM, "JOB 7 ON n1 CANCELLED AT 2030-01-01T00:00:00", "canceled"),
        (signal.SIGTERM, "JOB 7 ON n1 CANCELLED AT 2030-01-01T00:00:00 DUE TO TIME LIMIT", "walltime"),
        (signal.SIGTERM, "JOB 6 ON n1 CANCELLED AT 2030-01-01T00:00:00 DUE TO TIME LIMIT", "canceled"),
        (signal.SIGTERM, "JOB 7 ON n1 CANCELLED AT 2030-01-01T00:00:00 DUE TO PREEMPTION", "preempted"),
    ],
)
def test_a_signal_is_read_with_what_slurm_has_said_of_this_job(monkeypatch, number, said, kind):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    Path("pilot.log").write_text(f"slurmstepd: error: *** {said} ***\n")
    assert signals.cause(number, None, Path("pilot.log")).kind == kind
