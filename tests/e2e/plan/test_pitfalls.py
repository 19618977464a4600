"""The warnings that `plan` and `run` both give, and the hints for other tools' keys."""

from pathlib import Path

import pytest

from ensemble.client.job.target import resolve
from ensemble.client.yaml_request import request_from_yaml
from ensemble.exceptions import InputError, Refused
from tests.support.product import write

FRONTIER = {"resource": "ornl.frontier", "project": "ABC", "walltime": 60}


def warnings(**document):
    return resolve(request_from_yaml(Path(write({"resource": FRONTIER, **document}))), here=False).warnings


def downloads(entry, **fields):
    return {"command": "x", "download_output_data": [entry], **fields}


@pytest.mark.parametrize(
    ("entry", "clash"),
    [
        ("e.txt", True),
        ("e.txt > res/", True),
        ("e.txt > there", True),
        ("e{{n}}.txt > one.txt", True),
        ("e.txt > $SHARED/res", True),
        ("e{{n}}.txt > $SHARED/res", False),
        ("e{{n}}.txt > res/", False),
        ("e{{n}}.txt > there", False),
        ("e.txt > res/{{n}}/", False),
    ],
)
def test_a_sweep_that_downloads_to_one_file(entry, clash):
    Path("there").mkdir()
    found = warnings(tasks=[downloads(entry, sweep={"n": [1, 2, 3]})])
    assert [text[:7] for text in found] == ["3 tasks"] * clash


def test_only_stages_of_one_pipeline_take_turns_at_a_target():
    stage = {"tasks": [downloads("e.txt")]}
    assert not warnings(stages=[stage, stage])
    assert warnings(pipelines=[{"stages": [stage]}, {"stages": [stage]}])


@pytest.mark.parametrize(
    "command", ["mpirun -n 2 ./a", "cd x && A='1 2' /usr/bin/srun ./a", "x\ntime mpiexec.hydra ./a", "jsrun"]
)
def test_a_launcher_in_the_command(command):
    several, one = warnings(tasks=[{"command": command, "ranks": 2}, {"command": command}])
    assert "times over" in several and "`ranks`" in several and "that rank's cores" in one


def test_a_launcher_that_is_only_named():
    commands = ["echo 'a; srun b'", "which mpirun", "mpirun --version", "./srun_all", "x # ; srun", "prune"]
    assert not warnings(tasks=[{"command": command, "ranks": 2} for command in commands])


def test_durations_count_further_jobs_and_the_order_of_stages():
    stages = [{"tasks": [{"command": "x", "duration": "25m"}]}] * 3
    assert "More nodes alone would not do" in warnings(stages=stages)[0]
    assert not warnings(stages=stages, max_allocations=2)


def test_durations_of_different_tasks_add_up():
    tasks = [{"command": "x", "duration": "40m", "gpus_per_rank": gpus} for gpus in (4, 4, 2, 2)]
    assert "`nodes` to about 2," in warnings(tasks=tasks)[0]


@pytest.mark.parametrize(
    ("resource", "task", "meant"),
    [
        ({}, {"env": {}}, "environment"),
        ({}, {"cpus-per-task": 2}, "cores_per_rank"),
        ({}, {"time": 2}, "timeout"),
        ({"account": "a"}, {}, "project"),
        ({"partition": "a"}, {}, "queue"),
        ({"time": 2}, {}, "walltime"),
        ({"worker_init": "a"}, {}, "setup"),
    ],
)
def test_another_tools_key_leads_to_ours(resource, task, meant):
    with pytest.raises((InputError, Refused), match=f"Did you mean '{meant}'"):
        warnings(resource=FRONTIER | resource, tasks=[{"command": "x", **task}])
