import json
import os
import re
from pathlib import Path

import pytest

from resource_configs.catalog import machine_names
from tests.support import product
from tests.support.product import ensemble, write

SOLVER = {"command": "./solver", "ranks": 6, "cores_per_rank": 1, "gpus_per_rank": 1}


def on(machine, tasks, **resource):
    return {"resource": {"resource": machine, "project": "ABC", "walltime": 30, **resource}, "tasks": tasks}


def plan(document, *options, **more):
    return ensemble("plan", write(document), *options, **more)


def planned(document, *options):
    return json.loads(plan(document, "--json", *options).stdout)


def named(task, number):
    return [task | {"name": f"t{i}"} for i in range(number)]


@pytest.mark.parametrize("machine", [name for name in machine_names() if name != "generic.slurm"])
def test_every_machine_is_planned_without_its_programs_and_nothing_is_written(machine):
    tasks = [{"name": "a", "command": "x", "ranks": 2}, {"name": "b", "command": "y"}]
    document = on(machine, tasks, **({"cpus": 4} if machine == "local.localhost" else {}))
    done = plan(document, "--json", env=os.environ | {"PATH": "/nonexistent"})
    found = json.loads(done.stdout)
    assert found["resource"] == machine and found["batch_script"].startswith("#!")
    assert [len(task["ranks"]) for task in found["tasks"]] == [2, 1]
    assert all(task["command"] and f"{task['uid']}.rank.sh" in task["files"] for task in found["tasks"])
    assert os.listdir() == ["run.yaml"]


def test_ten_wide_tasks_on_summit_get_different_gpus():
    found = planned(on("ornl.summit", named(SOLVER | {"ranks": 384}, 10), nodes=640))
    assert (found["nodes"], found["smt"], found["node_hours"], found["warnings"]) == (640, 4, 320, [])
    assert "#BSUB -nnodes 640" in found["batch_script"]
    assert {task["launch_method"] for task in found["tasks"]} == {"jsrun"}
    assert len({(rank["node"], *rank["gpus"]) for task in found["tasks"] for rank in task["ranks"]}) == 3840


def test_one_task_on_all_of_frontier_is_one_picture():
    document = on("ornl.frontier", [SOLVER | {"ranks": 8 * 9472, "cores_per_rank": 7}])
    text = plan(document).stdout
    assert "9,472 nodes for 30 min: up to 4,736 node-hours" in text
    assert "node1, and 9,471 more like it:" in text and len(text.splitlines()) < 75


def test_ten_thousand_tasks_stay_short():
    text = plan(on("ornl.frontier", named({"command": "x"}, 10_000), nodes=20)).stdout
    assert "10,000, in 9 waves" in text and len(text.splitlines()) < 120


def test_stages_and_priorities_decide_the_waves():
    first = [SOLVER | {"name": "late"}, SOLVER | {"name": "urgent", "priority": 1}]
    document = on("ornl.summit", None, nodes=1)
    del document["tasks"]
    document["stages"] = [{"tasks": first}, {"tasks": [{"name": "after", "command": "x"}]}]
    waves = {task["path"].rpartition("/")[2]: task["wave"] for task in planned(document)["tasks"]}
    assert waves == {"late": 2, "urgent": 1, "after": 3}


MIXED = [
    {"name": "wide", "command": "true", "ranks": 5, "cores_per_rank": 1, "gpus_per_rank": 1},
    {"name": "small", "command": "true; true", "cores_per_rank": 2},
    {"name": "share", "command": "true", "ranks": 2, "gpus_per_rank": 0.5, "priority": 3},
    {"name": "waits", "command": "true", "ranks": 8, "gpus_per_rank": 1},
]


@pytest.mark.parametrize("where", ["local", "slurm"])
def test_the_first_wave_is_what_the_pilot_does(where, request):
    resource = {"resource": "local.localhost", "cpus": 16, "gpus": 8, "launch_method": "fork"}
    if where == "slurm":
        request.getfixturevalue("slurm")
        resource = {"resource": "generic.slurm", "nodes": 2, "walltime": 5}
    document = {"resource": resource, "pipelines": [{"tasks": MIXED[:2]}, {"tasks": MIXED[2:]}]}
    found = planned(document)
    product.run(document)
    ran = {task["path"]: task for task in product.inspect()["tasks"]}
    first = [task for task in found["tasks"] if task["wave"] == 1]
    start = min(task["started"] for task in ran.values())
    assert {task["path"] for task in first} == {path for path in ran if ran[path]["started"] == start}
    assert len(first) == 3

    session = product.inspect()["directory"]

    def as_run(text):
        text = re.sub(r"run-\d{8}-\d{6}", Path(session).name, text)
        return re.sub(r"(RP_SESSION_ID|ENSEMBLE_DEADLINE|MASTER_PORT)=\S*", "", text)

    assert as_run(found["batch_script"]) == Path(session, "job.sh").read_text()
    for task in first:
        assert task["ranks"] == ran[task["path"]]["ranks"]
    # The worker does for a lone rank what its wrapper says. test_short_tasks.py compares the two.
    wrapped = [task for task in first if len(task["ranks"]) > 1]
    assert len(wrapped) == 2
    for task in wrapped:
        for name, text in task["files"].items():
            assert as_run(text) == as_run(Path(ran[task["path"]]["sandbox"], name).read_text())


def test_the_picture_shows_sockets_reserved_cores_and_gpus():
    assert (
        " socket 0\n"
        "  cores 0-21  0 0 1 1 2 2 . . . . . . . . . . . . . . . x\n"
        "  GPU 0 [0]  GPU 1 [1]  GPU 2 [2]\n"
        " socket 1\n"
        "  cores 22-43 3 3 4 4 5 5 . . . . . . . . . . . . . . . x\n"
        "  GPU 3 [3]  GPU 4 [4]  GPU 5 [5]\n"
    ) in plan(on("ornl.summit", [SOLVER | {"cores_per_rank": 2}])).stdout


@pytest.mark.parametrize("machine", ["cscs.alps", "anl.aurora"])
def test_crowded_pictures_fit_80_columns(machine):
    tasks = named({"command": "x", "ranks": 12, "gpus_per_rank": 0.1}, 3) + named({"command": "x"}, 60)
    text = plan(on(machine, tasks, nodes=1)).stdout
    # The batch script is shown as it is, and a path cannot be broken.
    lines = re.sub(r"Batch script:.*?\nLaunch of", "", text, flags=re.DOTALL).splitlines()
    assert max(len(line) for line in lines if "/sessions/" not in line) <= 80
    assert any(re.search(r"\[A0-9\]", line) for line in lines)


def test_colour_adds_nothing_but_colour():
    document = on("ornl.summit", [SOLVER])
    plain, coloured = plan(document).stdout, plan(document, env=os.environ | {"FORCE_COLOR": "1"}).stdout
    assert "\x1b" not in plain and len(set(re.findall(r"\x1b\[38[\d;]+m", coloured))) == 6
    assert re.sub(r"\x1b\[[\d;]+m", "", coloured).partition("node1:")[2] == plain.partition("node1:")[2] != ""


def test_names_stay_text_in_any_locale():
    document = on("ornl.summit", [SOLVER | {"name": "[red]\u6c34", "arguments": ["\x1b[2J"]}])
    for options in ((), ("--task", "task.000000")):
        text = plan(document, *options, env=os.environ | {"PYTHONIOENCODING": "latin-1"}).stdout
        assert text.isascii() and "\x1b" not in text and "[red]\\u6c34" in text


def test_one_task_is_shown_in_full():
    document = on("ornl.summit", named(SOLVER | {"ranks": 60}, 5), nodes=50)
    text = plan(document, "--task", "t1").stdout
    assert re.search(r"^59 +node20 +96-99 +5$", text, re.MULTILINE)
    assert "cpu_index_using: logical" in text and "task.000001.rank.sh:" in text
    assert "Name one of these" in plan(document, "--task", "stage.0000").stdout
    assert [task["uid"] for task in planned(document, "--task", "t1")["tasks"]] == ["task.000001"]
    assert "the plan has no task 't11'" in plan(document, "--task", "t11", status=2).stderr


def test_a_queue_that_the_machine_file_lacks_is_pointed_out():
    (note,) = planned(on("ornl.frontier", [SOLVER], queue="bacth"))["notes"]
    assert "Did you mean 'batch'?" in note


def test_bad_input_is_refused_as_a_run_refuses_it():
    done = plan(on("ornl.summit", [SOLVER | {"gpus_per_rank": 7}]), "--json", status=2)
    assert "each rank needs 7 GPUs" in done.stderr and not done.stdout
    assert "--json" in ensemble("plan", "run.yaml", "--jsno", status=2).stderr
    assert "takes no arguments" in ensemble("plan", "run.yaml", "more", status=2).stderr
