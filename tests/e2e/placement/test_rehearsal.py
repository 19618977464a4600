"""A rehearsal runs here what the target machine would run."""

import os
import re
import sys
from pathlib import Path

import pytest

from resource_configs.catalog import load_machine, machine_names
from tests.support import product

SUMMIT = {"resource": "ornl.summit", "project": "ABC123", "walltime": 30, "nodes": 2}
LEADERSHIP = [name for name in machine_names() if load_machine(name).node]


@pytest.mark.parametrize("name", LEADERSHIP)
def test_every_machine_can_be_rehearsed(name):
    gpus = min(1, len(load_machine(name).topology().gpus))
    say = "echo $ENSEMBLE_RANK $ENSEMBLE_NODE $ENSEMBLE_CPUS :$ENSEMBLE_GPUS"
    say += f" :${load_machine(name).gpus.variable}" if gpus else " :"
    tasks = [{"command": say, "ranks": n, "ranks_per_node": 2, "gpus_per_rank": gpus} for n in (4, 1)]
    done = product.run(
        {"resource": SUMMIT | {"resource": name, "nodes": 4, "setup": ["false"]}, "tasks": tasks},
        "--rehearse",
    )
    assert done.stderr.count("warning") == 1
    for task in product.inspect()["tasks"]:
        planned = [
            (r["rank"], r["node"], ",".join(map(str, r["cpus"])), ",".join(map(str, r["gpus"])))
            for r in task["ranks"]
        ]
        assert sorted(product.output(task).splitlines()) == [
            "{0} {1} {2} :{3} :{3}".format(*rank) for rank in planned
        ]


def test_a_typo_costs_seconds():
    product.run({"resource": SUMMIT, "tasks": [{"command": "./sovler", "ranks": 12}]}, "--rehearse", status=1)
    assert product.inspect()["tasks"][0]["cause"]["kind"] == "not_found"


def test_what_the_machine_would_refuse_is_refused():
    document = {"resource": SUMMIT | {"walltime": 600}, "tasks": [{"command": "true"}]}
    assert "120 minutes" in product.run(document, "--rehearse", status=2).stderr
    document = {"resource": SUMMIT | {"nodes": 90}, "tasks": [{"command": "true", "ranks": 3000}]}
    assert "Rehearse a smaller one" in product.run(document, "--rehearse", status=2).stderr


def test_mpi_programs_find_each_other(allreduce):
    task = {"command": str(allreduce("openmpi")), "ranks": 4, "ranks_per_node": 2}
    product.run({"resource": SUMMIT, "tasks": [task]}, "--rehearse")
    assert product.output(product.inspect()["tasks"][0]).count("size=4 sum=10") == 4


def test_a_script_is_rehearsed_with_the_real_wrapper(monkeypatch):
    monkeypatch.setenv("ENSEMBLE_REHEARSE", "1")
    source = (product.ROOT / "examples/old_style/two_solvers.py").read_text()
    source = source.replace("Path(__file__)", f"Path('{product.ROOT}/examples/old_style/x')")
    source = source.replace('"cpus": 48', '"cpus": 336, "project": "ABC123"')
    done = product.finish(product.start(sys.executable, product.write(source, "script.py"), "ornl.summit"))
    assert len(re.findall("rank=", done.stdout)) == 12
    tasks = product.inspect()["tasks"]
    assert len({(rank["node"], *rank["gpus"]) for task in tasks for rank in task["ranks"]}) == 12
    assert "JSM_NAMESPACE_RANK" in Path(tasks[0]["sandbox"], f"{tasks[0]['uid']}.rank.sh").read_text()


def test_mps_runs_on_each_node_for_as_long_as_ranks_share_gpus(slurm, monkeypatch, tmp_path):
    control = tmp_path / "bin/nvidia-cuda-mps-control"
    control.parent.mkdir()
    log = f'echo "$(uname -n) ${{1:-$(cat)}} $CUDA_MPS_PIPE_DIRECTORY" >>{tmp_path}/mps.log'
    control.write_text(f"#!/bin/sh\n{log}\n")
    control.chmod(0o755)
    product.write({"extends": "generic.slurm", "gpus": {"mps": "daemon"}}, "site.yaml")
    task = {"command": "echo $CUDA_MPS_PIPE_DIRECTORY", "gpus_per_rank": 0.25}
    document = {"resource": {"resource": "site.yaml", "nodes": 2, "walltime": 5}, "tasks": [task]}
    assert "MPS could not be started" in product.run(document).stderr
    monkeypatch.setenv("PATH", f"{control.parent}:{os.environ['PATH']}")
    assert "MPS" not in product.run(document).stderr
    pipe = product.output(product.inspect()["tasks"][0]).strip()
    expected = [f"{node} {verb} {pipe}" for node in ("node1", "node2") for verb in ("-d", "quit")]
    assert sorted(Path("mps.log").read_text().splitlines()) == expected


@pytest.mark.parametrize("resource", [SUMMIT, "local.localhost"], ids=["summit", "local"])
def test_a_rehearsal_replaces_no_file_outside_its_session(resource):
    (results := Path("results").absolute()).mkdir()
    real = [results / name for name in ("all", "one", "merged", "linked", "moved", "through", "input")]
    for path in real:
        path.write_text("real")
    first = {
        "command": "mkdir results; echo fake | tee f g results/merged > $ENSEMBLE_SHARED/all",
        "link_input_data": [f"{results} > out"],
        "move_input_data": [f"{results}/input"],
        "link_output_data": [f"f > {results}/linked"],
        "copy_output_data": ["f > out/through"],
        "move_output_data": [f"g > {results}/moved"],
        "download_output_data": ["f > results/one", "results", "f > results/new"],
    }
    second = {
        "upload_input_data": ["results/one"],
        "command": "cat one one > f",
        "download_output_data": ["f > results/new"],
    }
    stages = [{"tasks": [first]}, {"tasks": [second]}]
    done = product.run({"resource": resource, "stages": stages, "outputs": ["all > results/"]}, "--rehearse")
    assert [path.read_text() for path in real] == ["real"] * len(real)
    assert (results / "new").read_text() == "fake\nfake\n"
    aside = Path(product.inspect()["directory"], "rehearsed")
    assert str(aside) in done.stderr and (aside / "results/all").read_text() == "fake\n"
