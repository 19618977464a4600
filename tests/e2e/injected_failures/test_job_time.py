"""Time limits that change, jobs that are suspended, clocks that jump, and a pilot that is frozen."""

import glob
import json
import shlex
import time
from pathlib import Path

from ensemble.journal.disk import DISK
from tests.support import product
from tests.support.injected_failures import begin, ends, here
from tests.support.needs import unavailable
from tests.support.resources import LOCAL, SLURM
from tests.support.waiting import until, wait_for

ONE_NODE = SLURM | {"nodes": 1}


def status():
    return json.loads(product.ensemble("status", "last", "--json").stdout)


def note_deadline(name):
    """Returns shell text that writes the task's deadline into a file."""
    return f"echo $ENSEMBLE_DEADLINE >{here(name)}"


def wait_until(moment):
    wait_for(lambda: time.time() > moment, "the time to pass", seconds=120)


def test_a_limit_that_was_raised_is_read_again_before_tasks_are_stopped_or_left_out(slurm):
    # The deadline comes 12 s before the job's end, and before the pilot's first question by `poll_seconds`.
    extend = "scontrol update job=$SLURM_JOB_ID TimeLimit=10"
    first = f"{note_deadline('old')}; {extend}; while ((EPOCHSECONDS < ENSEMBLE_DEADLINE + 3)); do sleep 0.2; done"
    tasks = [
        {"name": "first", "command": first},
        {"name": "long", "command": note_deadline("new"), "duration": "2m"},
    ]
    run = shlex.join(
        [*product.COMMAND, "run", product.write({"resource": {"resource": "generic.slurm"}, "tasks": tasks})]
    )
    shorten = "scontrol update job=$SLURM_JOB_ID EndTime=now+32"
    slurm.output(
        "sbatch", "--time=5", "--exclusive", "-o", "job.out", "--wrap", f"{shorten}; {run}; echo $? >status"
    )
    assert int(product.wait_for_file("status")) == 0, Path("job.out").read_text()
    assert [task["attempts"] for task in product.tasks().values()] == [1, 1]
    assert int(Path("new").read_text()) > int(Path("old").read_text()) + 120


def test_a_limit_that_was_lowered_brings_the_checkpoint_and_the_end_forward(slurm):
    product.write({"extends": "generic.slurm", "batch": {"poll_seconds": 1}}, "machine.yaml")
    command = f"trap 'echo saved; exit 1' USR1; {note_deadline('old')}; sleep 200 & wait"
    tasks = [
        {"name": "saver", "command": command, "checkpoint_signal": "USR1", "checkpoint_before": 5},
        {"name": "plain", "command": "sleep 200"},
    ]
    client = begin(ONE_NODE | {"resource": str(here("machine.yaml"))}, tasks)
    product.wait_for_file("old")
    slurm.output("scontrol", "update", f"job={slurm.jobs()[0]}", "EndTime=now+22")
    product.finish(client, 1)
    assert ends() == {"saver": ("CANCELED", "walltime"), "plain": ("FAILED", "walltime")}
    assert product.output(product.tasks()["saver"]) == "saved\n"
    # Slurm has not had to end the job.
    assert "CANCELLED" not in next(Path("sessions").glob("*/pilot.log")).read_text()


def test_suspended_time_counts_against_nothing(slurm, monkeypatch, seconds=13):
    monkeypatch.setenv("ENSEMBLE_NODE_TIMEOUT", "8")
    limits = {"timeout": seconds + 1, "stall_timeout": seconds - 2}
    tasks = [
        {"command": f"{note_deadline(ranks)}; {until('go')}", "ranks": int(ranks), **limits} for ranks in "12"
    ]
    client = begin(SLURM | {"walltime": 1}, tasks)
    old = min(int(product.wait_for_file(name)) for name in "12")
    (job,) = slurm.jobs()
    slurm.output("scontrol", "suspend", job)
    try:
        end = time.time() + 2 + seconds  # Slurm stops the processes two seconds after a warning.
        assert "has suspended it" in product.ensemble("status", "last").stdout
        assert status()["suspended"]
        wait_until(end)
    finally:
        slurm.output("scontrol", "resume", job)
    (file,) = Path("sessions").glob("*/jobs/1/deadline")
    wait_for(lambda: int(file.read_text()) >= old + seconds, "the deadline to move")
    Path("go").touch()
    product.finish(client)
    assert [task["attempts"] for task in product.inspect()["tasks"]] == [1, 1]
    assert "Suspended" in product.ensemble("status", "last").stdout


def test_a_pilot_that_was_frozen_is_lost_and_another_job_follows(slurm, monkeypatch):
    monkeypatch.setenv("ENSEMBLE_NODE_TIMEOUT", "5")
    command = f"[ -e {here('begun')} ] || {{ {note_deadline('begun')}; sleep 200; }}"
    client = begin(ONE_NODE, [{"command": command}], max_allocations=2)
    product.wait_for_file("begun")
    product.pilot().suspend()
    product.finish(client)
    assert [job["cause"] and job["cause"]["kind"] for job in product.inspect()["jobs"]] == ["node_lost", None]


def test_a_clock_that_jumps_moves_no_timeout_and_no_walltime(monkeypatch):
    if not (libraries := glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")):
        unavailable("needs libfaketime")

    def set_clock(offset):
        DISK.write_whole(here("offset"), f"{offset:+}\n".encode())

    set_clock(0)
    faked = {
        "LD_PRELOAD": libraries[0],
        "FAKETIME_TIMESTAMP_FILE": str(here("offset")),
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
    }
    for name, value in faked.items():
        monkeypatch.setenv(name, value)
    tasks = [
        {
            "name": "patient",
            "command": f"{note_deadline('old')}; {until('go')}",
            "timeout": "2m",
            "stall_timeout": "2m",
        },
        {"name": "endless", "command": "sleep 200", "timeout": 6},
    ]
    client = begin(LOCAL | {"walltime": 5}, tasks)
    old = int(product.wait_for_file("old"))
    (file,) = Path("sessions").glob("*/jobs/1/deadline")
    for offset in (3600, -3600):
        set_clock(offset)
        wait_for(lambda moved=old + offset: abs(int(file.read_text()) - moved) < 5, "the deadline to follow")
    Path("go").touch()
    product.finish(client, 1)
    assert ends() == {"patient": ("DONE", None), "endless": ("FAILED", "timeout")}
    assert all(0 < task["ended"] - task["started"] < 100 for task in product.inspect()["tasks"])
