"""The examples on a Slurm with accounting, partitions, each node's own process ids, and cgroups where there are any."""

import os
import shutil
from itertools import takewhile
from pathlib import Path

import pytest
import yaml

from tests.support import chains, product, testbed
from tests.support.injected_failures import begin
from tests.support.needs import need, unavailable
from tests.support.resources import SLURM
from tests.support.slurm_runs import in_a_job, opened, sweep
from tests.support.waiting import wait_for

OWN_JOB = ["-N2", "-p", "gpu", "-A", "project", "--ntasks-per-node=4", "-c2", "--gpus-per-task=1"]
SUBMITTED = SLURM | {"queue": "gpu", "project": "project"}


@pytest.fixture(scope="module")
def _site():
    features = "accounting,partitions,pids" + (",cgroups" if testbed.has_cgroups() else "")
    with testbed.started("4", features=features) as bed:
        yield bed


@pytest.fixture
def bed(_site, _own_environment, monkeypatch):
    _site.log_in(monkeypatch)
    yield _site
    _site.cancel_all()


def run(bed, document, how):
    if how == "submitted":
        product.run(document | {"resource": SUBMITTED})
    else:
        document |= {"resource": {"resource": "generic.slurm", "mpi": "pmix"}}
        assert in_a_job(bed, OWN_JOB, document)[1] == 0, Path("job.out").read_text()


@pytest.mark.parametrize("how", ["submitted", "inside a job"])
def test_lammps_melts_a_crystal(bed, how):
    need("lmp")
    shutil.copytree(product.ROOT / "examples/melt", ".", dirs_exist_ok=True)
    run(bed, yaml.safe_load(Path("melt.yaml").read_text()), how)
    rows = [line.split() for line in Path("energies.txt").read_text().splitlines()[1:]]
    assert [float(row[0]) for row in rows] == [0.5, 1.5, 3.0]
    assert (energies := [float(row[-1]) for row in rows]) == sorted(set(energies))
    assert all("with 2 MPI tasks" in product.output(product.tasks()[f"T={t}"]) for t in (0.5, 1.5, 3.0))


@pytest.mark.parametrize("how", ["submitted", "inside a job"])
def test_each_task_of_a_sweep_opens_its_own_gpu(bed, how):
    if not testbed.has_cgroups():
        pytest.skip("needs cgroup v1, which this kernel does not offer")
    run(bed, {"tasks": sweep(bed, singles=16, ranks=8)}, how)
    assert opened() == {0, 1, 2, 3}


def test_a_job_of_nodes_with_and_without_gpus_has_workers_on_all(bed):
    across = {"command": "true", "ranks": 4, "ranks_per_node": 1}
    done = product.run({"resource": SLURM | {"queue": "preempt", "nodes": 4}, "tasks": [across]})
    assert "Left out" not in done.stderr
    # Slurm 22.05 gives no step of such a job a GPU that the job has not asked for.
    document = {
        "resource": {"resource": "generic.slurm", "mpi": "pmix"},
        "tasks": [across, *sweep(bed, 2, 0)],
    }
    status = in_a_job(bed, ["-p", "preempt", "-N4", "--exclusive"], document)[1]
    assert product.inspect()["tasks"][0]["state"] == "DONE"
    assert status == 0 or "Invalid generic resource" in Path("job.out").read_text()


@pytest.mark.parametrize(
    ("resource", "words"),
    [
        ({}, "Set `queue` to one that has: gpu, preempt"),
        ({"queue": "preempt", "nodes": 3}, "'preempt' has 2"),
    ],
)
def test_a_partition_with_too_few_gpus_is_named(bed, resource, words):
    tasks = [{"command": "true", "gpus_per_rank": 1}]
    assert words in product.run({"resource": SLURM | resource, "tasks": tasks}, status=2).stderr


def test_a_task_past_the_jobs_memory_fails_alone(bed):
    if not testbed.has_cgroups():
        pytest.skip("needs cgroup v1, which this kernel does not offer")
    tasks = [
        {
            "name": "greedy",
            "command": "python3 -c 'bytearray(b\"x\") * 900_000_000'; s=$?; touch $SHARED/over; exit $s",
        },
        {"name": "modest", "command": "until [ -e $SHARED/over ]; do sleep 0.1; done"},
    ]
    product.run({"resource": SLURM | {"nodes": 1, "batch_options": ["--mem=400"]}, "tasks": tasks}, status=1)
    ended = product.tasks()
    assert (ended["greedy"]["cause"]["kind"], ended["modest"]["state"]) == ("out_of_memory", "DONE")


@pytest.mark.parametrize(
    ("change", "words"),
    [({"project": "other"}, "Invalid account"), ({"walltime": 500}, "time limit is invalid")],
)
def test_a_refusal_has_the_sites_words_and_the_key(bed, change, words):
    done = product.run({"resource": SUBMITTED | change, "tasks": [{"command": "true"}]}, status=2)
    assert words in done.stderr
    assert f"`{next(iter(change))}`" in done.stderr


def test_a_run_whose_hosts_each_cache_the_files(own_slurm, monkeypatch, tmp_path):
    need("bindfs")
    if not os.path.exists("/dev/fuse"):
        unavailable("needs /dev/fuse")
    bed = own_slurm(cached=tmp_path)
    stages = [
        {
            "tasks": [
                {
                    "command": "echo $ENSEMBLE_RANK >$SHARED/part$ENSEMBLE_RANK",
                    "ranks": 2,
                    "ranks_per_node": 1,
                }
            ]
        },
        {"tasks": [{"name": "sum", "command": "cat $SHARED/part0 $SHARED/part1"}]},
    ]
    bed.control("login", *product.COMMAND, "run", product.write({"resource": SLURM, "stages": stages}))
    assert product.output(product.tasks()["sum"]) == "0\n1\n"


def test_a_chain_goes_on_where_a_user_may_have_one_job(bed):
    def allow(jobs):
        bed.output("sacctmgr", "-i", "modify", "qos", "normal", "set", f"MaxSubmitJobsPerUser={jobs}")
        shown = f"MaxSubmitJobsPU={jobs}("
        wait_for(lambda: shown in bed.output("scontrol", "show", "assoc_mgr", "flags=qos"), "the new limit")

    other = bed.output("sbatch", "--parsable", "--hold", "--wrap=:").strip()
    try:
        allow(2)
        client = begin(SLURM | {"nodes": 1}, [chains.waits_in(1)], max_allocations=2)
        product.wait_for_file("attempt-1")
        allow(1)
        assert "takes one job of yours at a time" in product.ensemble("plan", "run.yaml").stdout
        with_pools = {"resource": SLURM, "pools": {"only": {}}, "tasks": [{"command": "true"}]}
        planned = product.ensemble("plan", product.write(with_pools, "pools.yaml")).stdout
        assert "A user may have one job in" in planned
        chains.reach_the_walltime(1)
        said = list(
            takewhile(lambda line: "is submitted when one of them has ended" not in line, client.stderr)
        )
        assert any("No job could be queued ahead" in line for line in said)
        assert chains.jobs() == [("FAILED", "walltime")]
        bed.output("scancel", other)
        product.finish(client)
        assert chains.jobs() == [("FAILED", "walltime"), ("DONE", None)]
    finally:
        allow(4)
