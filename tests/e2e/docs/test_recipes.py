"""Runs each recipe of the manual in a directory of its own, on a real Slurm with partitions."""

import csv
import json
import re
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import manual, product, snippets, testbed
from tests.support.waiting import wait_for

PAGE = "recipes.md"


@pytest.fixture(scope="module")
def _partitions():
    with testbed.started("4", features="partitions") as bed:
        yield bed


@pytest.fixture(autouse=True)
def bed(_partitions, _own_environment, monkeypatch):
    _partitions.log_in(monkeypatch)
    snippets.activate(monkeypatch)
    snippets.program("simulate", 'echo "energy -1.5 for $* on GPU $CUDA_VISIBLE_DEVICES"')
    yield _partitions
    _partitions.cancel_all()


def follow(recipe):
    return snippets.run(manual.blocks(PAGE, f"## {recipe}"))


def column(file, name):
    return [row[name] for row in csv.DictReader(Path(file).read_text().splitlines())]


def starts():
    """Returns the steps at which the walkers have started, over all their attempts."""
    texts = (file.read_text() for file in Path("sessions").glob("*/sandbox/task.*/*.out*"))
    return sorted(int(step) for text in texts for step in re.findall(r"starting at step (\d+)\n", text))


def check_that_the_walkers_continue(cause):
    wait_for(lambda: len([step for step in starts() if step]) >= 2, "both to start from their checkpoints")
    session = product.inspect()
    assert session["jobs"][0]["cause"]["kind"] == cause
    assert {task["job"] for task in session["tasks"]}.isdisjoint([session["jobs"][0]["id"]])
    product.ensemble("cancel", "last")


def test_every_recipe_is_followed_here():
    followed = re.findall(r'^ +(?:\w+ = )?follow\("(.*)"\)', Path(__file__).read_text(), re.MULTILINE)
    assert followed == re.findall(r"^## (.*)", manual.prose(PAGE), re.MULTILINE)


def test_a_gpu_sweep():
    follow("A GPU sweep")
    assert column("energies.csv", "energy") == ["-1.5"] * 12
    tasks = product.tasks().values()
    assert all(product.output(task).endswith(f"GPU {task['ranks'][0]['gpus'][0]}\n") for task in tasks)
    assert len({(rank["node"], *rank["gpus"]) for task in tasks for rank in task["ranks"]}) == 8


def test_a_file_of_commands():
    follow("A file of commands")
    assert all(f"--seed {n} " in Path(f"seed-{n}.log").read_text() for n in (1, 2, 3))


def test_checkpoints_across_jobs():
    follow("Checkpoints across jobs")
    check_that_the_walkers_continue("walltime")


def test_a_preemptible_queue(bed):
    (walker,) = (block for block in manual.blocks(PAGE) if block.file == "walker.py")
    product.write(walker.text, walker.file)
    follow("A preemptible queue")
    wait_for(lambda: starts() == [0, 0], "the walkers to start")
    (node,) = bed.output("squeue", "-ht", "RUNNING", "-o", "%N").split()
    queue = "gpu" if node in ("node1", "node2") else "cpu"
    bed.output("sbatch", "-p", queue, "-w", node, "--exclusive", "-o", "/dev/null", "--wrap", "true")
    check_that_the_walkers_continue("preempted")


def test_very_many_short_tasks():
    snippets.program("score", 'echo "score $1"')
    follow("100,000 short tasks")
    assert column("scores.csv", "score") == [str(n) for n in range(1, 101)]
    assert list(Path("sessions").glob("*/sandbox/*")) == []


def test_a_container_is_planned():
    follow("A container")
    task, _ = json.loads(product.ensemble("plan", "container.yaml", "--json").stdout)["tasks"]
    (wrapper,) = (text for name, text in task["files"].items() if name.endswith(".rank.sh"))
    assert f'apptainer exec --nv --bind "$ENSEMBLE_SHARED" {Path.cwd()}/md.sif simulate --seed 1' in wrapper
    assert "--mpi=pmix" in task["command"]


def test_a_conda_environment():
    venv.create("env", symlinks=True)
    Path("env/conda-meta").mkdir()
    (packages,) = Path("env/lib").glob(f"python{sys.version_info.major}*/site-packages")
    (packages / "numpy.pth").write_text(sysconfig.get_path("platlib"))
    shown = follow("A conda environment")
    assert re.search(rf"\| \d\S+ in {re.escape(str(Path.cwd()))}/env\n", shown), shown


def test_gpu_simulation_with_cpu_analysis():
    snippets.program("analyse", 'echo "mean $(cut -d " " -f 5 "$1")"')
    follow("GPU simulation with CPU analysis")
    session = product.inspect()
    pools = {job["id"]: job["pool"] for job in session["jobs"]}
    assert [pools[task["job"]] for task in session["tasks"]] == ["gpu"] * 4 + ["cpu"] * 4
    assert [task["results"]["mean"] for task in session["tasks"][4:]] == [1, 2, 3, 4]
    assert session["jobs"][1]["submitted"] >= min(task["ended"] for task in session["tasks"])
