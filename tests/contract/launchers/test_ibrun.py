"""TACC's ibrun takes a stretch of the job's host list, and hands it to the launcher of the loaded MPI."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ensemble.model.shape import RankShape, Shape
from ensemble.scheduler.rules import Rules
from launch_methods.base import Settings, Site
from launch_methods.registry import METHODS
from tests.support.launch_harness import layout, recipe
from tests.support.launch_jobs import make_job
from tests.support.needs import need
from tests.support.scheduler_audit import Audit, cluster, node, ranks_by_node, shape

IN_A_ROW = Rules(ordered_nodes=True, consecutive_nodes=True)
WHERE = recipe("echo $ENSEMBLE_RANK $(hostname -s)")


def placed(planned):
    return [f"{rank} {host}" for rank, host, _ in planned.ranks()]


@pytest.mark.parametrize("mode", ["impi_hydra", "mvapich2_ssh", "openmpi_ssh"])
def test_ranks_know_their_number_under_each_mpi(request, mode):
    job = make_job(request, "ibrun")
    # What an outer launcher, or the user's own settings for ibrun, would leave behind.
    job.env |= {"TACC_MPI_GETMODE": mode, "OMPI_COMM_WORLD_RANK": "7", "PMI_RANK": "7", "MY_NSLOTS": "1"}
    planned = layout(node1=1, node2=3, node3=2)
    assert job.run(WHERE, planned).lines == placed(planned)


@pytest.mark.parametrize(
    ("mode", "launcher", "mpi"),
    [("impi_hydra", "mpiexec.hydra", "mpich"), ("openmpi_ssh", "mpirun.openmpi", "openmpi")],
)
def test_a_real_mpi_program_behind_the_stand_in(request, allreduce, mode, launcher, mpi):
    need(launcher)
    job = make_job(request, "ibrun")
    job.env |= {"TACC_MPI_GETMODE": mode, "STANDIN_MPIRUN": launcher}
    job.sbatch += ["--ntasks-per-node=1"]
    planned = layout(node2=1, node3=3)
    outcome = job.run(recipe(str(allreduce(mpi))), planned)
    expected = [f"rank={rank} size=4 sum=10 host={host}" for rank, host, _ in planned.ranks()]
    assert outcome.lines == expected, outcome.stderr


def test_a_node_that_was_left_out_gets_no_rank(request):
    job = make_job(request, "ibrun")
    whole, planned = job.site, layout(node1=2, node3=2)
    job.site = replace(
        whole, nodes={name: whole.nodes[name] for name in ("node1", "node3")}, left_out=["node2"]
    )
    assert job.method.refusal(planned, job.site) is None
    task = job.task(WHERE, planned)
    job.site = whole
    job.shell(task.line)
    assert task.outcome().lines == placed(planned)


@pytest.mark.parametrize(
    "planned", [layout(n0=2, n2=2), layout(n1=2, n0=2), layout(n0=2, n1=1, n2=2), layout(n0=1, n1=1, n2=2)]
)
def test_a_layout_that_is_no_stretch_of_the_list_is_refused(planned):
    site = Site(Settings("ibrun"), cluster(3, node()), "/", "/")
    assert "follow each other" in METHODS["ibrun"].refusal(planned, site)


def test_a_task_begins_where_the_last_one_ended():
    audit = Audit(cluster(3, node(56)), IN_A_ROW)
    audit.submit(shape(84))
    audit.submit(shape(84))
    audit.schedule()
    assert list(map(ranks_by_node, audit.running.values())) == [{"n0": 56, "n1": 28}, {"n1": 28, "n2": 56}]


def test_a_few_spare_cores_do_not_cost_a_task_another_node():
    audit = Audit(cluster(4, node(8)), IN_A_ROW)
    audit.submit(shape(7))
    wide = audit.submit(shape(16))
    audit.schedule()
    assert ranks_by_node(audit.running[wide]) == {"n1": 8, "n2": 8}


def test_a_task_waits_for_nodes_in_a_row_and_none_spans_a_lost_one():
    audit = Audit(cluster(3, node(4)), IN_A_ROW)
    first, middle, last = (audit.submit(shape(4)) for _ in range(3))
    audit.schedule()
    audit.release(first, last)
    wide = audit.submit(shape(8))
    assert audit.schedule() == []
    audit.release(middle)
    assert audit.remove_node("n1") == [wide]


def test_groups_of_different_sizes_fit_in_a_row():
    audit = Audit(cluster(3, node(8)), IN_A_ROW)
    task = audit.submit(Shape((RankShape(1, cores=8), RankShape(16, cores=1))))
    audit.schedule()
    assert ranks_by_node(audit.running[task]) == {"n0": 1, "n1": 8, "n2": 8}


def has_a_row(free, ranks):
    """Tries every stretch of every host list that ibrun could make."""
    for each in range(1, ranks + 1):
        hosts = [index for index in range(len(free)) for _ in range(each)]
        for offset in range(len(hosts) - ranks + 1):
            taken = hosts[offset : offset + ranks]
            if all(taken.count(index) <= free[index] for index in taken):
                return True
    return False


@settings(max_examples=200)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=6), st.integers(1, 16))
def test_a_task_starts_exactly_when_ibrun_could_start_it(free, ranks):
    audit = Audit(cluster(len(free), node(5)), IN_A_ROW)
    for index, cores in enumerate(free):
        if cores < 5:
            audit.submit(shape(cores=5 - cores), only=frozenset([f"n{index}"]))
    audit.schedule()
    if audit.scheduler.idle.fits(shape(ranks)):
        audit.submit(shape(ranks))
    assert bool(audit.schedule()) == has_a_row(free, ranks)
