"""Follows the three tutorials in order, with real LAMMPS, from this computer to a real Slurm."""

import csv
import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

from tests.support import manual, product, snippets
from tests.support.needs import need


def follow(page):
    return snippets.run(manual.blocks(f"tutorial-{page}.md"), is_measured=True)


def points_in_the_plot():
    return len(ElementTree.parse("energy.svg").findall("{*}circle"))


def test_the_study_grows_from_a_laptop_to_its_second_week(request, monkeypatch):
    need("lmp")
    snippets.activate(monkeypatch)
    shutil.copytree(product.ROOT / "examples/campaign", "clone/examples/campaign")
    os.chdir("clone")
    follow("laptop")
    assert points_in_the_plot() == 3
    on_the_laptop = product.tasks()["md-1.0-1"]

    request.getfixturevalue("slurm")
    monkeypatch.chdir(shutil.copytree(".", "../scratch/fluid", symlinks=True))
    shutil.rmtree("../../fluid")
    follow("cluster")
    tasks = product.tasks()
    assert tasks["md-1.0-1"]["started"] == on_the_laptop["started"]
    assert [rank["node"] for rank in tasks["md-0.7-1"]["ranks"]] == ["node1", "node1"]
    rows = sorted(
        csv.DictReader(Path("energies.csv").read_text().splitlines()), key=lambda row: float(row["T"])
    )
    energies = [float(row["energy"]) for row in rows]
    assert len(energies) == points_in_the_plot() == 5 and energies == sorted(energies)
    assert Path("fluid.html").exists()

    follow("second-week")
    assert "firebrick" in Path("energy.svg").read_text()
    ran = [name for name, task in product.tasks().items() if task["started"] != tasks[name]["started"]]
    assert ran == ["md-1.0-1", "plot"]
