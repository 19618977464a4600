"""Where the launcher picks cores, the wrapper divides what it is given and says where the rank is."""

import sys

import pytest

from launch_methods import report
from launch_methods.layout import Layout, Slot
from resource_configs.topology import Core, Gpu, Topology
from tests.support.launch_harness import REAL_CPUS, layout, on, recipe
from tests.support.launch_jobs import make_job
from tests.support.needs import unavailable

AFFINITY = (
    f"echo $RP_RANK $ENSEMBLE_CPUS $({sys.executable} -ISc 'import os; print(*os.sched_getaffinity(0))')"
)


@pytest.fixture
def real_cpus():
    """The stand-ins bind for real to CPUs that exist."""
    if not {0, 1} <= set(REAL_CPUS):
        unavailable("needs CPUs 0 and 1")


def small_node(*cores, reserved=()):
    cores = tuple(Core(index, cpus) for index, cpus in enumerate(cores))
    return Topology(cores, (Gpu(0, (0,), 0),), reserved)


def test_the_report_has_the_launchers_choice_and_not_the_plan(request, real_cpus):
    job = make_job(request, "jsrun_flags", hardware="cores=8 gpus=4", pin=True)
    planned = on("node1", Slot((12,), (3,)))
    outcome = job.run(recipe(f"{AFFINITY} $ENSEMBLE_GPUS"), planned)
    assert outcome.lines == ["0 0 0 0"]
    assert report.observed(outcome.report, planned) == on("node1", Slot((0,), (0,)))


def test_ranks_that_share_a_gpu_divide_their_cores(request, real_cpus):
    job = make_job(request, "jsrun_flags", small_node((0,), (1,), (2,)), "cores=3 gpus=1", pin=True)
    planned = on("node1", Slot((2,), (0,)), Slot((1,), (0,)))
    outcome = job.run(recipe(f"{AFFINITY} $CUDA_VISIBLE_DEVICES"), planned)
    assert outcome.lines == ["0 1 1 0", "1 0 0 0"]
    assert [entry.kind for entry in outcome.report] == ["placed"] * 2


def test_a_rank_with_too_few_usable_cpus_keeps_what_it_has(request, real_cpus):
    job = make_job(
        request, "jsrun_flags", small_node((0,), (1,), (2,), (3,), reserved=(0,)), "cores=4", pin=True
    )
    outcome = job.run(recipe(AFFINITY), on("node1", Slot((1, 2))))
    assert outcome.lines == ["0 0,1 0 1"]
    assert [entry.detail for entry in outcome.report] == ["cpus=0-1 gpus="]


@pytest.mark.parametrize("setup", ["jsrun", "jsrun_flags", "flux"])
def test_node_visibility_survives_resource_sets(request, setup):
    what = recipe("echo $CUDA_VISIBLE_DEVICES", gpu_visibility="node")
    assert make_job(request, setup).run(what, layout(node1=3, node2=3)).lines == ["0,1,2"] * 6


def test_a_layout_is_observed_only_once_every_rank_has_reported():
    planned = on("a", Slot((0,)), Slot((1,), group=1))
    second = "placed\t1\tc\t0\tcpus=4-5,8 gpus=GPU-1f\n"
    assert report.observed(report.parse(second + "placed\t0\tb\t0\tcpus=3-pla gpus=\n"), planned) is None
    assert report.observed(report.parse(second + "placed\t0\tb\t0\tcpus=3 gpus=2,1\n"), planned) == (
        Layout.from_nodes([("b", (Slot((3,), (2, 1)),)), ("c", (Slot((4, 5, 8), group=1),))])
    )
