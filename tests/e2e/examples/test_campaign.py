"""Takes examples/campaign through its second week, on real Slurm and with real LAMMPS."""

import json
import re
import shutil
import time
from pathlib import Path
from statistics import mean, stdev
from xml.etree import ElementTree

import pytest

from tests.support import product
from tests.support.needs import need

FILE = "campaign.yaml"
FIGURES = {"table": "upstream", "plot": "upstream"}


def edit(file, old, new):
    text = Path(file).read_text()
    assert text.count(old) == 1
    Path(file).write_text(text.replace(old, new))


def for_seeds(reason, *temperatures):
    return {f"md-{T}-{seed}": reason for T in temperatures for seed in (1, 2, 3)}


def for_means(reason, *temperatures):
    return {f"mean-{T}": reason for T in temperatures}


def run_exactly(reasons):
    """Checks that the plan has just these tasks, for these reasons, and that a run starts no others."""
    plan = json.loads(product.ensemble("plan", FILE, "--incremental", "--json").stdout)
    assert {task["path"].rpartition("/")[2]: task["reason"]["kind"] for task in plan["tasks"]} == reasons
    start = time.time()
    product.ensemble("run", FILE)
    tasks = product.tasks()
    assert {task["state"] for task in tasks.values()} == {"DONE"}
    # The files' times are a witness that does not depend on the journal.
    assert {name for name, task in tasks.items() if Path(task["stdout"]).stat().st_mtime > start} == set(
        reasons
    )
    return tasks


def table():
    return [[float(word) for word in line.split()] for line in Path("table.txt").read_text().splitlines()[1:]]


@pytest.mark.timeout(400)
def test_each_edit_runs_just_what_it_must_and_the_table_is_that_of_a_fresh_run(slurm, monkeypatch):
    need("lmp")
    shutil.copytree(product.ROOT / "examples/campaign", "study", ignore=shutil.ignore_patterns("sessions"))
    monkeypatch.chdir("study")
    text = Path(FILE).read_text()
    edit(FILE, re.search(r"(?m)^resource: .*", text)[0], re.search(r"On a Slurm cluster: (.*)", text)[1])
    bug = "/ len(values)", "/ sqrt(len(values))"
    edit("mean.py", *reversed(bug))
    first = (1.0, 1.5, 2.5)
    run_exactly(for_seeds("new", *first) | for_means("new", *first) | {"table": "new", "plot": "new"})

    edit(FILE, "1.5, 2.5]", "1.5, 2.0, 2.5]")
    run_exactly(for_seeds("new", 2.0) | for_means("new", 2.0) | FIGURES)
    with_the_bug = table()

    edit("mean.py", *bug)
    tasks = run_exactly(for_means("changed", *first, 2.0) | FIGURES)
    assert table() != with_the_bug

    edit(FILE, "ranks: 1", "ranks: 2")
    edit(
        FILE,
        "\nresource: {resource: generic.slurm, nodes: 1",
        "\nresource: {resource: generic.slurm, nodes: 2",
    )
    run_exactly({})

    Path(tasks["md-1.5-2"]["sandbox"], "final.data").unlink()
    tasks = run_exactly({"md-1.5-2": "missing_output", "mean-1.5": "upstream"} | FIGURES)
    assert "on 2 procs" in product.output(tasks["md-1.5-2"])
    assert "on 1 procs" in product.output(tasks["md-1.5-1"])

    Path("energy.svg").unlink()
    run_exactly({"plot": "missing_output"})
    assert len(ElementTree.parse("energy.svg").findall("{*}circle")) == 4
    assert len(list(Path("sessions").iterdir())) == 1

    rows = table()
    assert [row[0] for row in rows] == [1.0, 1.5, 2.0, 2.5]
    outputs = [product.output(tasks[name]) for name in for_seeds(None, 2.0)]
    energies = [float(re.search(r"(?m)^mean energy (\S+)", output)[1]) for output in outputs]
    assert len(set(energies)) == 3
    assert rows[2][1:3] == pytest.approx([mean(energies), stdev(energies) / 3**0.5], abs=1e-4)

    shutil.copytree(".", "../fresh", ignore=shutil.ignore_patterns("sessions", "table.txt", "energy.svg"))
    monkeypatch.chdir("../fresh")
    product.ensemble("run", FILE)
    assert table() == rows
