"""`ensemble inspect`: filters, exports, the picture and the advice."""

import csv
import io
import json
import re
import subprocess

import pytest

from ensemble.exceptions import Refused
from ensemble.journal.records import Notice
from ensemble.model.attempt import AttemptEnd, Usage
from ensemble.model.cause import Cause
from ensemble.model.job import JobHandle
from ensemble.pilot.core import events
from ensemble.views import advice, export, inspect, phrases, selection
from launch_methods.layout import Layout, NodeRun, Slot
from tests.support import product
from tests.support.simulator.played_session import Simulation
from tests.support.simulator.specs import bag, node, pipeline, stage, task
from tests.support.simulator.workers import FAILURE, Fate


@pytest.fixture
def study():
    pipelines = [
        pipeline(name, stage("forward", task("solver"), task("x[1]")), stage("fit", task("solver")))
        for name in ("event-1", "event-12", "other")
    ]
    causes = {"event-12/forward/solver": FAILURE, "other/fit/solver": Cause("timeout", "too long")}
    return Simulation(pipelines, lambda t: Fate(10, causes.get(t.path), Usage(5, 64))).start().run()


@pytest.mark.parametrize(
    ("name", "number"),
    [("event-1", 3), ("event-1*", 6), ("*/fit", 3), ("event-?/*/solver", 2), ("x[1]", 3), ("f*/sol*", 6)],
)
def test_a_pattern_matches_whole_parts_and_a_real_name_comes_first(study, name, number):
    assert len(selection.select(study.state, name)) == number


def test_a_pattern_that_matches_nothing_shows_what_paths_look_like(study):
    with pytest.raises(Refused, match="Paths look like event-1/forward/solver"):
        selection.select(study.state, "vent*")


def test_filters_combine_and_apply_to_every_format(study):
    failed = json.loads(product.ensemble("inspect", "last", "--state", "FAILED", "--json").stdout)["tasks"]
    assert [each["path"] for each in failed] == ["event-12/forward/solver", "other/fit/solver"]
    assert failed[0]["usage"] == {"cpu_seconds": 5, "peak_mb": 64}
    printed = product.ensemble(
        "inspect", "last", "oth*", "--cause", "exit", "--cause", "timeout", "--csv"
    ).stdout
    (row,) = csv.DictReader(io.StringIO(printed))
    assert (row["path"], row["seconds"], row["cpu_seconds"]) == ("other/fit/solver", "10.000", "5.000")
    assert "No task matches" in product.ensemble("inspect", "last", "--state", "running").stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--follow"], "takes one task, and 9 match. Name one"),
        (["--csv", "--json"], "Give one of them"),
        (["--state", "faild"], "'failed'"),
    ],
)
def test_bad_options_get_a_remedy(study, arguments, words):
    assert words in product.ensemble("inspect", "last", *arguments, status=2).stderr


@pytest.mark.parametrize("tasks", [0, 1, 500, 1001])
def test_streamed_json_and_csv_are_whole(tasks):
    observer = Simulation(bag(*(task(f"t{i}") for i in range(1001)))).observer()
    chosen = list(observer.state.tasks.values())[:tasks]
    assert len(json.loads(b"".join(export.as_json(observer, chosen)))["tasks"]) == tasks
    assert len(b"".join(export.as_csv(observer.session, chosen)).splitlines()) == tasks + 1


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_no_cell_can_become_a_formula(separator):
    names = [
        "=1+1",
        "+1",
        "-1",
        "@SUM(A1)",
        " =1",
        "\t=1",
        "\r=1",
        "a;=1",
        "a\n=1",
        'a;"=1',
        'a",=1',
        "\uff1d1",
    ]
    pipelines = [pipeline(name, stage("s", task("t"))) for name in names]
    played = Simulation(pipelines, lambda t: Fate(1, Cause("exit", t.stage.pipeline.name)))
    observer = played.start({"=node": node()}).run().observer()
    printed = b"".join(export.as_csv(observer.session, list(observer.state.tasks.values()))).decode()
    cells = [cell for row in csv.reader(io.StringIO(printed), delimiter=separator) for cell in row]
    assert [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@\uff1d"))] == []
    assert "'=1+1/s/t" in printed


def test_the_details_have_usage_and_draw_the_node_of_the_task_s_own_job():
    tasks = task("early", ranks=2, cores=2, gpus=1), task("late", ranks=4)
    played = Simulation(bag(*tasks), lambda _: Fate(10, usage=Usage(35, 120)))
    played.start({"first": node(5, gpus=2)}).run(12).stop().resume().start({"second": node(8)}).run()
    observer = played.observer()
    shown = inspect.details(observer, selection.select(observer.state, "early"), colour=False)
    assert "3.5 cores busy" in shown and "120 MB" in shown
    assert "first:\n" in shown
    assert "0 0 1 1 .\n  GPU 0 [0]  GPU 1 [1]" in shown
    assert "\x1b[38" in inspect.details(observer, selection.select(observer.state, "late"), colour=True)


def test_a_launcher_s_own_choice_of_cpus_can_be_drawn():
    played = Simulation(bag(task("t"))).start(1)
    observed = Layout((NodeRun(("n0",), (Slot((3, 99)),)), NodeRun(("elsewhere",), (Slot((0,)),))))
    observer = played.tell(
        events.TaskExited(played.named("t").spec.uid, AttemptEnd(0, observed=observed))
    ).observer()
    assert ". . . 0\n" in inspect.details(observer, list(observer.state.tasks.values()), colour=False)


@pytest.mark.parametrize(
    ("asked", "fate", "words"),
    [
        ({"cores": 8}, Fate(10, usage=Usage(10, 50)), "held 8 cores and used 1. Lower cores_per_rank to 1,"),
        ({"ranks": 2, "cores": 8}, Fate(10, usage=Usage(40, 50)), "used 4. Lower cores_per_rank to 2,"),
        ({"ranks": 8}, Fate(10, usage=Usage(10, 50)), "The ranks mostly wait"),
        ({"cores": 1}, Fate(10, usage=Usage(40, 50)), "Raise cores_per_rank to 4"),
        ({"memory_mb": 4000}, Fate(10, usage=Usage(10, 300)), "Lower mem_per_process to 400"),
        ({"memory_mb": 200}, Fate(10, usage=Usage(10, 300)), "Raise mem_per_process to 400"),
        ({}, Fate(10, usage=Usage(10, 3000)), "Set mem_per_process to 3800"),
        ({"cores": 8}, Fate(10, usage=Usage(70, 50)), None),
        ({"cores": 1}, Fate(10, usage=Usage(0, 50)), None),
        ({"cores": 8}, Fate(0.2, usage=Usage(0.1, 50)), None),
        ({"cores": 8}, Fate(10, FAILURE, Usage(1, 50)), None),
        ({"cores": 8}, Fate(10), None),
        ({"cores": 8, "gpus": 1}, Fate(10, usage=Usage(10, 50)), None),
        ({"memory_mb": 400}, Fate(10, usage=Usage(10, 300)), None),
    ],
)
def test_advice_is_given_once_for_a_kind_and_only_on_evidence(asked, fate, words):
    pipelines = [pipeline(f"p{i}", stage("s", task("t", **asked))) for i in range(3)]
    played = Simulation(pipelines, lambda _: fate).start(2, node(16, gpus=2, memory_mb=8000)).run()
    observer = played.observer()
    found = [advice.sentence(each) for each in advice.advise(observer.census(), observer.config)]
    assert len(found) == bool(words)
    for sentence in found:
        assert sentence.startswith("3 tasks like p0/s/t ")
        assert words in sentence
        assert sentence in inspect.overview(observer)


def test_the_command_tells_the_tasks_of_a_sweep_apart():
    arguments = ["{{v}}", "$TOKEN/x", "\x1b[2J'"]
    swept = {"sweep": {"v": ["a b", "$(c)"]}, "environment": {"TOKEN": "secret"}, "arguments": arguments}
    product.run({"tasks": [{"command": "printf %s,", **swept}]})
    for each, value in zip(product.inspect()["tasks"], ("a b", "$(c)"), strict=True):
        command = each["command"]
        assert value in command and command.isprintable() and "secret" not in command
        assert command in product.ensemble("inspect", "last", each["uid"]).stdout
        again = subprocess.check_output(["bash", "-c", f"TOKEN=secret; {command}"], text=True)
        assert again == product.output(each)


def test_a_warning_of_every_job_is_shown_once(study):
    unpinned = "Some ranks run unpinned (p/s/{}, rank 0 on node1: CPUs 4-7)."
    for name in "ab":
        study.record(Notice(0, unpinned.format(name), "unpinned"), Notice(0, "other"))
        study.record(Notice(0, f"Left out {name}.", "absent"))
    assert phrases.warnings(study.state) == [unpinned.format("a"), "other", "Left out a.", "Left out b."]


def test_the_jobs_are_listed_and_each_task_names_that_of_its_latest_attempt():
    tasks = task("short", cores=2), task("long", cores=2), task("never", cores=4)
    played = Simulation(bag(*tasks), lambda t: Fate(5 if t.spec.name == "short" else 100))
    played.start(1, queue=30).run(10)
    assert "JOB" not in inspect.overview(played.observer())
    played.stop().resume(after=60).start(1, queue=7).run(1)
    observer = played.observer()
    for job in observer.state.jobs:
        job.handle = JobHandle("slurm", f"{40 + job.number}")
    found = json.loads(b"".join(export.as_json(observer, list(observer.state.tasks.values()))))
    first, second = found["jobs"]
    assert [each["job"] for each in found["tasks"]] == ["41", "42", None]
    assert (first["id"], first["state"], first["nodes"]) == ("41", "FAILED", ["n0"])
    assert first["cause"]["kind"] == "walltime"
    times = [first["submitted"], first["started"], first["ended"], second["submitted"], second["started"]]
    assert [time - played.began for time in times] == pytest.approx([0, 30, 40, 100, 107], abs=0.001)
    assert (second["state"], second["ended"], second["cause"]) == ("RUNNING", None, None)
    assert re.search(r"\n1 +41 +FAILED +1 .* 10.0 s +walltime\n2 +42 +RUNNING", inspect.overview(observer))
