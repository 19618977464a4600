"""Runs the scripts of docs/other-tools.md, as they stand there, on a real Slurm of four nodes."""

import os
import signal
import sys
from pathlib import Path

import pytest

from tests.support import manual, product
from tests.support.needs import need_modules
from tests.support.waiting import wait_for

BLOCKS = manual.blocks("other-tools.md")
RECIPES = {script.file: (script, output) for script, output in zip(BLOCKS[::2], BLOCKS[1::2], strict=True)}
EXPECTED = {
    # The module that it needs, how many calls the job holds, and the GPUs of each.
    "with_dask.py": ("dask", 8, 0),
    "with_joblib.py": ("sklearn", 8, 0),
    "with_parsl.py": ("parsl", 8, 2),
    "with_optuna.py": ("optuna", 16, 1),
    "with_pruning.py": ("optuna", 4, 4),
}

# Python imports this as it starts. A process for calls is started only for a call that has got its place.
_GATE = """
import os, sys, time

if sys.orig_argv[-1] == "warm":
    open(f"{gate}/{{os.uname().nodename}}.{{os.getpid()}}", "w").close()
    while not os.path.exists("{gate}.open"):
        time.sleep(0.05)
"""


def start_and_fill(name, monkeypatch):
    """Starts a script, and returns when all the job's slots hold a call. None goes on until `gate.open` exists."""
    module, slots, _ = EXPECTED[name]
    need_modules(module)
    for directory in ("gate", "site"):
        Path(directory).mkdir()
    product.write(_GATE.format(gate=Path("gate").absolute()), "site/sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()))
    process = product.start(sys.executable, product.write(RECIPES[name][0].text, name))
    try:
        wait_for(lambda: len(os.listdir("gate")) >= slots or process.poll() is not None, f"{slots} calls")
    except AssertionError:
        process.kill()
        raise
    return process


def test_every_block_is_a_script_or_its_output():
    assert [block.language for block in BLOCKS] == ["python", "text"] * len(EXPECTED)
    assert list(RECIPES) == list(EXPECTED)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_recipe_fills_the_job_and_prints_what_the_page_says(name, slurm, monkeypatch):
    _, slots, gpus = EXPECTED[name]
    process = start_and_fill(name, monkeypatch)
    Path("gate.open").touch()
    done = product.finish(process)
    # Any of Optuna's later trials may diverge too.
    printed = [
        line for line in done.stdout.splitlines() if line.startswith("trial 0") or "diverged" not in line
    ]
    assert printed == RECIPES[name][1].text.splitlines()
    # The bed has fewer CPUs than it claims.
    assert [
        line for line in done.stderr.lower().splitlines() if "warning" in line and "unpinned" not in line
    ] == []

    session = product.inspect()
    (job,) = session["jobs"]
    first = sorted(session["tasks"], key=lambda task: task["started"])[:slots]
    assert max(task["started"] for task in first) < min(task["ended"] for task in first)
    ranks = [rank for task in first for rank in task["ranks"]]
    assert sorted({rank["node"] for rank in ranks}) == job["nodes"] == ["node1", "node2", "node3", "node4"]
    kind, each = ("gpus", 4) if gpus else ("cpus", 16)
    assert len({(rank["node"], unit) for rank in ranks for unit in rank[kind]}) == 4 * each
    failed = [task for task in session["tasks"] if task["state"] != "DONE"]
    assert len(failed) == done.stdout.count("diverged")
    assert slurm.jobs("PENDING,RUNNING") == []


@pytest.mark.parametrize("name", ["with_joblib.py", "with_parsl.py"])
def test_ctrl_c_leaves_no_job(name, slurm, monkeypatch):
    """Here Ctrl-C passes through an adapter. The other recipes leave it to the plain `Executor`."""
    process = start_and_fill(name, monkeypatch)
    assert len(slurm.jobs("RUNNING")) == 1
    os.killpg(process.pid, signal.SIGINT)
    done = product.finish(process, status=None)
    assert process.returncode in (130, -signal.SIGINT), done.stderr
    assert slurm.jobs("PENDING,RUNNING") == []
    session = product.inspect()
    assert {session["state"], *(task["state"] for task in session["tasks"])} == {"CANCELED"}
    assert "Ctrl-C" in session["cause"]["message"]
    wait_for(lambda: not product.processes(), "the calls to be gone")
