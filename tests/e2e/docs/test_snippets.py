"""Every code block of the manual and the README, taken from the Markdown and run as a reader would.

A page's blocks run in order in one directory. Shell and Python are executed. A YAML ensemble is run if it is for this
computer, and planned if not. A block that has a file name is left to the page's commands, if they use it.
"""

import contextlib
import os
import re
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

from ensemble.workflow.yaml import reader
from tests.support import manual, product
from tests.support.needs import unavailable
from tests.support.servers import Mongo
from tests.support.snakemake_runs import need_snakemake

EXEMPT = {
    r"\b(git clone|pip install|micromamba create)\b": "needs the network; .ci/installs checks the installation",
    r"\bpytest\b|^\.ci/run\b": "runs these tests",
    r"\bbenchmarks[/.]": "takes minutes, and needs an idle machine",
    r"^export \w+_URL=.*\.example\.org": "names a server that does not exist; the test has its own MongoDB",
}
"""The shell lines that are left out, and why."""

ELSEWHERE = {"other-tools.md": "test_other_tools.py"}
"""The pages whose blocks another test runs."""

# The test bed claims 16 CPUs a node, and the probe rightly fails on a computer with fewer.
MAY_FAIL = {"ensemble doctor --probe --write cluster.yaml"}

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
    "resources.md": ["rank 0 on node1", "rank 3 on node2"],
    "results.md": ["[(300, -300.5), (350, -350.5)]"],
    "snakemake.md": ["rule melt:", "rule measure:"],
    "watching.md": ["event-09/forward/solver", "converged"],
}

_SHELL = ("sh", "bash")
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
        Path(name).write_text("#!/bin/sh\necho 1\n")
        Path(name).chmod(0o755)


def prepare(page, request, monkeypatch):
    """What the page takes for granted."""
    match page:
        case "README.md":
            shutil.copytree(product.ROOT / "examples", "examples")
        case "doctor.md" | "pools.md" | "resources.md":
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
        case "placement.md":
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


def printed(done):
    return done.stdout + done.stderr


def run_shell(text):
    """In one bash, which stops at the first line with another status than the page gives."""
    script = ["set -o pipefail"]
    for line in text.replace("\\\n", "").splitlines():
        command = re.split(r"(?:^|\s+)# ", line)[0]
        if command and not any(re.search(pattern, command) for pattern in EXEMPT):
            stated = re.search(r"# exits with (\d+)", line)
            wanted = stated[1] if stated else "[01]" if command in MAY_FAIL else "0"
            script += [line, f'[[ $? == {wanted} ]] || {{ echo "after line $LINENO" >&2; exit 99; }}']
    return printed(product.finish(product.start("bash", "-v", "-c", "\n".join(script))))


def run_yaml(name, is_used):
    document = yaml.safe_load(Path(name).read_text())
    if document.keys() & {"extends", "batch"}:
        return printed(product.ensemble("resources", name))
    if "python_envs" in document:  # Going further would install them.
        assert reader.read(Path(name)).workflow.pipelines
        return ""
    if "resource" in document:
        return printed(product.ensemble("plan", name))
    return "" if is_used else printed(product.ensemble("run", name))


def unprinted(text, output):
    lines = (line for line in text.splitlines() if line.strip() not in ("", "[...]"))
    return [
        line
        for line in lines
        if not re.search(f"^{'.*'.join(map(re.escape, line.split('...')))}$", output, re.MULTILINE)
    ]


@pytest.mark.parametrize(
    "page", [page for page in manual.PAGES if manual.blocks(page) and page not in ELSEWHERE]
)
def test_the_blocks_of_a_page_work(page, request, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("ENSEMBLE_SESSIONS", str(Path("sessions").absolute()))
    prepare(page, request, monkeypatch)
    blocks, output = manual.blocks(page), ""
    commands = {word for block in blocks if block.language in _SHELL for word in block.text.split()}
    for block in blocks:
        print(f"{page}, line {block.line}")
        if block.language in _SHELL:
            output += run_shell(block.text)
        elif block.language == "yaml":
            name = product.write(block.text, block.file or f"line-{block.line}.yaml")
            output += run_yaml(name, name in commands)
        elif block.language == "python":
            name = product.write(block.text, block.file or f"line_{block.line}.py")
            output += "" if name in commands else printed(product.finish(product.start(sys.executable, name)))
        else:
            assert block.language == "text", "a block has to be sh, python, yaml, or text for output"
            if not any(page == name and block.text.startswith(start) for name, start in NOT_PRINTED_HERE):
                assert unprinted(block.text, output) == [], output
    assert [words for words in PRINTS.get(page, ()) if words not in output] == [], output


@pytest.mark.parametrize("text", ["false\ntrue", "false | cat", "true  # exits with 1", "ensemble-typo run"])
def test_a_shell_block_that_goes_wrong_is_noticed(text):
    with pytest.raises(AssertionError, match="exit status 99"):
        run_shell(text)
