"""Real MPI programs and real cores, through the launchers that can be installed."""

import sys

import pytest

from launch_methods.base import Verdict
from launch_methods.layout import Layout, Slot
from launch_methods.mpirun import Hydra, OpenMpi, OpenMpi5, dialect
from tests.support.launch_harness import REAL_CPUS, layout, node, real_node, recipe
from tests.support.launch_jobs import SETUPS, make_job
from tests.support.waiting import wait_for

WITH_MPI = pytest.mark.parametrize(
    ("setup", "mpi", "plugin"),
    [
        ("srun", "openmpi", "pmix"),
        ("srun", "mpich", "pmi2"),
        ("openmpi", "openmpi", None),
        ("hydra", "mpich", None),
    ],
)
REAL = [name for name in SETUPS if name.startswith(("srun", "openmpi", "hydra", "prrte"))]
ON_SLURM = [name for name in REAL if SETUPS[name][1] == "slurm"]


@WITH_MPI
def test_an_uneven_allreduce(request, allreduce, setup, mpi, plugin):
    job = make_job(request, setup, mpi=plugin)
    # What the user's own sbatch options would leave behind.
    job.sbatch += ["--ntasks-per-node=1", "--cpus-per-task=2"]
    planned = layout(node2=3, node3=1)
    outcome = job.run(recipe(str(allreduce(mpi))), planned)
    assert outcome.lines == [f"rank={rank} size=4 sum=10 host={host}" for rank, host, _ in planned.ranks()]


@WITH_MPI
def test_ranks_do_not_wait_in_mpi_init_for_one_whose_pre_exec_failed(request, allreduce, setup, mpi, plugin):
    what = recipe(str(allreduce(mpi)), pre_exec=("((RP_RANK != 1))",))
    # Over several nodes Hydra may need a worker's help, and there is none here.
    planned = layout(node1=2) if setup == "hydra" else layout(node1=1, node2=1)
    outcome = make_job(request, setup, mpi=plugin).run(what, planned)
    assert outcome.status != 0
    assert (outcome.failures[0].kind, outcome.failures[0].rank) == ("pre_exec", 1)


@pytest.mark.parametrize("setup", REAL)
def test_each_rank_is_on_its_planned_cpu(request, setup):
    job = make_job(request, setup, real_node(), pin=True)
    cpus = REAL_CPUS[:2][::-1]
    planned = Layout.from_nodes([(next(iter(job.site.nodes)), tuple(Slot((cpu,)) for cpu in cpus))])
    show = f"echo $RP_RANK $({sys.executable} -ISc 'import os; print(*os.sched_getaffinity(0))')"
    outcome = job.run(recipe(show), planned)
    assert (outcome.lines, outcome.report) == ([f"{rank} {cpu}" for rank, cpu in enumerate(cpus)], [])


@pytest.mark.parametrize("setup", [*ON_SLURM, "flux-in-slurm"])
def test_gpus_come_from_each_nodes_own_list(request, slurm, setup):
    """Another job has GPUs 0 and 1 of node2, so this one has different GPUs on its nodes."""
    slurm.output("sbatch", "-w", "node2", "--gres=gpu:2", "-o", "/dev/null", "--wrap", "sleep 60")
    wait_for(lambda: slurm.jobs("RUNNING"), "the other job to start")
    job = make_job(request, setup, node(gpus=2))
    job.sbatch = ["--gres=gpu:2"]
    outcome = job.run(recipe("echo $ENSEMBLE_NODE $CUDA_VISIBLE_DEVICES"), layout(node1=2, node2=2))
    assert outcome.lines == ["node1 0", "node1 1", "node2 2", "node2 3"]


@pytest.mark.parametrize("setup", [name for name in REAL if name.startswith(("srun", "openmpi"))])
def test_the_launcher_names_a_rank_that_could_not_report(request, setup):
    job = make_job(request, setup)
    what = recipe("((RP_RANK != 1)) || kill -KILL $$; sleep 50")

    def run():
        outcome = job.run(what, layout(**{next(iter(job.site.nodes)): 2}))
        # On a busy computer Open MPI sometimes exits without its closing words.
        return (setup == "srun" or "noticed that process" in outcome.stderr) and outcome

    outcome = wait_for(run, "the launcher to say something")
    assert {(failure.rank, failure.status) for failure in outcome.failures} <= {(0, 143)}
    assert job.method.verdict(outcome.stderr) == Verdict(rank=1, signal=9), outcome.stderr


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("mpirun (Open MPI) 4.1.4", OpenMpi),
        ("mpirun.openmpi (OpenRTE) 4.1.4", OpenMpi),
        ("mpirun (Open MPI) 5.0.11", OpenMpi5),
        ("HYDRA build details:", Hydra),
        ("Intel(R) MPI Library for Linux* OS", Hydra),
        ("mpiexec version 1.4.0", type(None)),
    ],
)
def test_mpirun_is_told_by_its_version(version, expected):
    assert type(dialect(version)) is expected
