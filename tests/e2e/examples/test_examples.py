import os
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from tests.support import product
from tests.support.needs import need

EXAMPLES = product.ROOT / "examples"


def example(path, *arguments):
    return product.finish(product.start(sys.executable, EXAMPLES / path, *arguments))


@pytest.fixture(params=["local", "slurm"])
def resource(request):
    need("mpirun")
    if request.param == "slurm":
        request.getfixturevalue("slurm")
    return ["generic.slurm"] if request.param == "slurm" else []


def test_pi_needs_nothing_but_python():
    assert float(example("pi.py").stdout.split()[-1]) == pytest.approx(3.1416, abs=0.01)


def test_hello():
    product.ensemble("run", EXAMPLES / "hello.yaml")
    assert product.output(product.tasks()["both"]).count("hello from CPU") == 2


def energies_by_hand(temperature):
    argv = [
        "mpirun",
        "--oversubscribe",
        "-n",
        "2",
        "lmp",
        "-in",
        EXAMPLES / "melt/in.melt",
        "-var",
        "T",
        temperature,
    ]
    subprocess.run(argv, check=True, capture_output=True)
    return [float(word) for word in Path("energy.txt").read_text().split()]


def test_the_melt_gives_the_energies_of_lammps_by_hand(resource):
    need("lmp")
    table = example("melt/melt.py", *resource).stdout.splitlines()[1:]
    assert [[float(word) for word in row.split()] for row in table] == [
        energies_by_hand(t) for t in ("0.5", "1.5", "3.0")
    ]
    for task in list(product.tasks().values())[:3]:
        assert "with 2 MPI tasks" in product.output(task) or "on 2 procs" in product.output(task)
        launch = Path(task["sandbox"], f"{task['uid']}.launch.sh").read_text()
        assert ("exec srun" if resource else "exec mpirun") in launch


def test_the_old_style_tasks_reach_twelve_different_gpus(resource):
    done = example("old_style/two_solvers.py", *resource)
    seen = re.findall(r"(solver-\d) rank=(\d) node=(\S+) gpu=(\d+) threads=1\n", done.stdout)
    assert len({(node, gpu) for _, _, node, gpu in seen}) == len(seen) == 12
    tasks = product.tasks()
    assert [task["state"] for task in tasks.values()] == ["DONE", "DONE"]
    for name, rank, node, gpu in seen:
        planned = tasks[name]["ranks"][int(rank)]
        assert (planned["node"], planned["gpus"]) == (node, [int(gpu)])
    assert done.stderr.count("CUDA_VISIBLE_DEVICES=0") == 1


def test_staging_between_stages():
    text = (EXAMPLES / "staging/words.txt").read_text()
    assert example("staging/count.py").stdout == "".join(
        f"{letter} {text.count(letter)}\n" for letter in "aer"
    )


def test_the_loop_runs_until_it_converges():
    assert example("converge.py").stdout == f"{2**0.5:.12f} after 8 steps\n"
    assert len(product.tasks()) == 8


def test_replicas_wait_for_each_other_and_swap():
    lines = example("replica_exchange.py").stdout.splitlines()
    ends = [float(line.split()[-1]) for line in lines]
    assert sorted(ends) == [0.2, 0.3, 0.45, 0.7] != ends
    tasks = product.inspect()["tasks"]
    cycles = list(
        zip(
            *([task for task in tasks if task["path"].startswith(f"replica-{n}")] for n in range(4)),
            strict=True,
        )
    )
    assert len(cycles) == 3
    for earlier, later in pairwise(cycles):
        assert max(task["ended"] for task in earlier) <= min(task["started"] for task in later)


def test_two_batches_share_one_allocation():
    assert example("two_batches.py").stdout == "the minimum is near 3.3\n"
    session = product.inspect()
    assert (session["state"], len(session["tasks"])) == ("DONE", 17)
    assert os.listdir(Path(session["directory"], "jobs")) == ["1"]
