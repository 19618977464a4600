"""Every code block of the manual and the README, taken from the Markdown and run as a reader would."""

import contextlib
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support import manual, product, snippets
from tests.support.needs import need, unavailable
from tests.support.servers import Mongo
from tests.support.snakemake_runs import need_snakemake

OWN_TESTS = {
    "other-tools.md": "test_other_tools.py",
    "recipes.md": "test_recipes.py",
    "troubleshooting.md": "test_troubleshooting.py",
    "tutorial-cluster.md": "test_tutorials.py",
    "tutorial-laptop.md": "test_tutorials.py",
    "tutorial-second-week.md": "test_tutorials.py",
}
"""The pages whose blocks another module beside this one runs."""

NOT_PRINTED_HERE = {
    ("doctor.md", "FAIL  header"): "doctor/test_mends.py",
    ("functions.md", "batch.0002"): "functions/test_ranks.py",
    ("mirrors.md", "warning: MongoDB"): "mirrors/test_secrets.py",
    ("watching.md", "Advice:"): "sessions/test_sessions.py",
    ("watching.md", "$ ensemble status"): None,  # One moment of a simulated run on Frontier.
    ("pools.md", "Jobs        2 running"): None,  # One moment of a run with two pools.
    ("architecture.md", "script or YAML"): None,  # A diagram.
}
"""The `text` blocks that their page's commands do not print, by their start, and the test that compares each.

Each line of any other has to have been printed, with `...` for any text.
"""

PRINTS = {
    "doctor.md": ["ok    hosts", "cluster.yaml"],
    "functions.md": ["200 ['0', '1']", "[3, 2, 1]"],
    "mirrors.md": ["task.000000 task_run_stop", "\nNone 1\n"],
    "python.md": ["DONE 0 /"],
    "results.md": ["[(300, -300.5), (350, -350.5)]"],
    "snakemake.md": ["rule melt:", "rule measure:"],
    "watching.md": ["event-09/forward/solver", "converged"],
}

_EVENTS = """
pipelines:
  - name: "event-{{n}}"
    sweep: {n: ["09", "10"]}
    stages: [{name: forward, tasks: [{name: solver, command: echo converged}]}]
"""
_SCRIPT = """
from ensemble import AppManager, Pipeline, Stage, Task

manager = AppManager()
manager.resource_desc = {"resource": "ornl.summit", "project": "ABC123", "walltime": 10}
manager.workflow = [Pipeline(stages=Stage(tasks=Task(command="true", gpus_per_rank=6)))]
manager.run()
"""


def programs(*names):
    for name in names:
        snippets.program(name)


def prepare(page, request, monkeypatch):
    """What the page takes for granted."""
    match page:
        case "README.md":
            need("lmp", "mpirun")
            shutil.copytree(product.ROOT / "examples", "examples")
        case "doctor.md" | "pools.md":
            request.getfixturevalue("slurm")
        case "files.md":
            Path("words.txt").write_text("ensemble\n")
            Path("in.tmpl").write_text("velocity all create {{T}} ${seed}\n")
        case "functions.md":
            Path("more.txt").touch()
        case "mirrors.md":
            if not (find_spec("radical") and find_spec("radical.utils")):
                unavailable("needs the Python package radical.utils")
            monkeypatch.setenv("RADICAL_UTILS_NTPHOST", "")  # Or it asks a public server for the time.
            monkeypatch.setenv("ENSEMBLE_MONGODB_URL", request.getfixturevalue("mongo").url("lab"))
            product.run({"tasks": [{"command": "true", "link_input_data": ["nothing"]}]}, status=1)
            product.write({"tasks": [{"command": "true"}]}, "melt.yaml")
        case "planning.md":
            programs("solver", "train", "analyse")
            product.write(_SCRIPT, "script.py")
        case "snakemake.md":
            need_snakemake()
            monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
            shutil.copytree(product.ROOT / "examples/snakemake", "examples/snakemake")
        case "remote.md":
            slurm = request.getfixturevalue("slurm")
            request.getfixturevalue("sshd").set_profile(slurm.variables)
        case "watching.md":
            product.run(_EVENTS)
        case "yaml.md":
            programs("md", "mean")
            Path("cases.csv").write_text("Material,Time step\nargon,0.005\n")


@pytest.fixture
def mongo(tmp_path_factory):
    with contextlib.closing(Mongo(tmp_path_factory.mktemp("mongo"))) as server:
        server.start()
        server.wait()
        server.add_user()
        yield server


@pytest.mark.parametrize(
    "page", [page for page in manual.PAGES if manual.blocks(page) and page not in OWN_TESTS]
)
def test_the_blocks_of_a_page_work(page, request, monkeypatch):
    snippets.activate(monkeypatch)
    monkeypatch.setenv("ENSEMBLE_SESSIONS", str(Path("sessions").absolute()))
    prepare(page, request, monkeypatch)
    not_printed = [start for name, start in NOT_PRINTED_HERE if name == page]
    output = snippets.run(manual.blocks(page), not_printed, is_measured=page == "README.md")
    assert [words for words in PRINTS.get(page, ()) if words not in output] == [], output


@pytest.mark.parametrize("text", ["false\ntrue", "false | cat", "true  # exits with 1", "ensemble-typo run"])
def test_a_shell_block_that_goes_wrong_is_noticed(text):
    with pytest.raises(AssertionError, match="exit status 99"):
        snippets.run_shell(text)
