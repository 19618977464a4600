"""Ranks are where `inspect` says."""

import json
import os
import re
import sys

import pytest

from tests.support import product
from tests.support.needs import need, unavailable

AFFINITY = {
    "command": sys.executable,
    "arguments": ["-c", "import os; print(os.environ['ENSEMBLE_RANK'], sorted(os.sched_getaffinity(0)))"],
}


def assert_pinned_as_planned(task):
    seen = dict(line.split(" ", 1) for line in product.output(task).splitlines())
    assert {int(rank): json.loads(cpus) for rank, cpus in seen.items()} == {
        r["rank"]: r["cpus"] for r in task["ranks"]
    }


@pytest.mark.parametrize("launcher", ["fork", "mpirun.openmpi", "mpiexec.hydra"])
def test_each_ranks_affinity_equals_its_plan(launcher):
    if len(os.sched_getaffinity(0)) < 2:
        unavailable("needs two CPUs")
    resource = {"resource": "local.localhost", "launch_method": "fork"}
    if launcher != "fork":
        need(launcher)
        resource |= {"launch_method": "mpirun", "launcher_command": launcher}
    shapes = [{"ranks": 2}, {"threads_per_rank": 2}, {"cores_per_rank": 1}, {}, {}, {"mpi": True}]
    product.run({"resource": resource, "tasks": [AFFINITY | shape for shape in shapes]})
    tasks = product.inspect()["tasks"]
    for task in tasks:
        assert_pinned_as_planned(task)
    assert tasks[0]["ranks"][0]["cpus"] != tasks[0]["ranks"][1]["cpus"]


def test_a_run_stays_within_the_callers_cpu_mask():
    last = max(os.sched_getaffinity(0))
    product.finish(
        product.start(
            "taskset", "-c", last, *product.COMMAND, "run", product.write({"tasks": [AFFINITY] * 3})
        )
    )
    assert [product.output(task) for task in product.inspect()["tasks"]] == [f"0 [{last}]\n"] * 3


def test_shell_text_as_the_executable_works_pinned(tmp_path):
    solver = tmp_path / "solver"
    solver.write_text('#!/bin/sh\necho "$OMP_STACKSIZE $1"\ngrep Cpus_allowed_list /proc/self/status\n')
    solver.chmod(0o755)
    mask = "grep Cpus_allowed_list /proc/$$/status"
    product.run(
        {
            "tasks": [
                {
                    "name": "solver",
                    "executable": "OMP_STACKSIZE=1G ./solver --fast",
                    "pre_exec": [f"cd {tmp_path}"],
                },
                {"name": "colon", "executable": ":", "post_exec": [mask]},
            ]
        }
    )
    tasks = product.tasks()
    pinned = {name: f"Cpus_allowed_list:\t{task['ranks'][0]['cpus'][0]}\n" for name, task in tasks.items()}
    assert product.output(tasks["solver"]) == "1G --fast\n" + pinned["solver"]
    assert product.output(tasks["colon"]) == pinned["colon"]


@pytest.mark.parametrize(
    ("mpi", "launch"),
    [
        ("openmpi", {"mpi": "pmix"}),
        ("openmpi", {}),
        ("mpich", {"mpi": "pmi2"}),
        ("openmpi", {"launch_method": "mpirun", "launcher_command": "mpirun.openmpi"}),
        ("mpich", {"launch_method": "mpirun", "launcher_command": "mpiexec.hydra"}),
    ],
    ids=["srun-pmix", "srun-guessed", "srun-pmi2", "open-mpi", "hydra"],
)
def test_an_uneven_allreduce_gives_the_sum_on_the_planned_hosts(slurm, allreduce, mpi, launch):
    resource = {"resource": "generic.slurm", "nodes": 2, "walltime": 5} | launch
    product.run(
        {"resource": resource, "tasks": [{"command": str(allreduce(mpi)), "ranks": 4, "ranks_per_node": 3}]}
    )
    (task,) = product.inspect()["tasks"]
    seen = sorted(re.findall(r"rank=(\d) size=4 sum=10 host=(\S+)", product.output(task)))
    assert seen == [(str(rank["rank"]), rank["node"]) for rank in task["ranks"]]
    hosts = [host for _, host in seen]
    assert sorted(map(hosts.count, set(hosts))) == [1, 3]


def test_single_rank_tasks_run_on_their_nodes_without_the_launchers_variables(slurm):
    look = "uname -n; echo $CUDA_VISIBLE_DEVICES; env | grep -E '^(PMI|SLURM_STEP|SLURM_SRUN)'; :"
    resource = {"resource": "generic.slurm", "nodes": 2, "walltime": 5}
    product.run({"resource": resource, "tasks": [{"command": look, "gpus_per_rank": 1}] * 8})
    tasks = product.inspect()["tasks"]
    assert [product.output(t) for t in tasks] == [
        f"{t['ranks'][0]['node']}\n{t['ranks'][0]['gpus'][0]}\n" for t in tasks
    ]
    assert len({product.output(task) for task in tasks}) == 8


def test_ranks_that_differ_are_one_mpi_world(slurm, allreduce):
    say = f'echo "$ENSEMBLE_RANK $ROLE $OMP_NUM_THREADS [$CUDA_VISIBLE_DEVICES]" >&2; {allreduce("openmpi")}'
    groups = [
        {"ranks": 1, "threads_per_rank": 4, "environment": {"ROLE": "head"}},
        {"ranks": 3, "gpus_per_rank": "1/3", "command": f"ROLE=solver; {say}"},
    ]
    resource = {"resource": "generic.slurm", "nodes": 1, "walltime": 5, "mpi": "pmix"}
    product.run({"resource": resource, "tasks": [{"command": say, "rank_groups": groups}]})
    (task,) = product.inspect()["tasks"]
    assert product.output(task).count("size=4 sum=10") == 4
    (gpu,) = task["ranks"][1]["gpus"]
    with open(task["stderr"]) as stderr:
        said = sorted(line.strip() for line in stderr if line[0].isdecimal())
    assert said == ["0 head 4 []", *(f"{rank} solver 1 [{gpu}]" for rank in (1, 2, 3))]
