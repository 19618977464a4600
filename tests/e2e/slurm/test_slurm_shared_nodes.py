"""Jobs with `exclusive: false`, two at a time on the one node of a real Slurm."""

import json
import re
from pathlib import Path

import pytest

from resource_configs.idlist import parse_ids
from tests.support import product, testbed
from tests.support.resources import SLURM
from tests.support.slurm_runs import sweep
from tests.support.waiting import wait_for

SHARED = SLURM | {"nodes": 1, "exclusive": False, "cpus": 8, "gpus": 2, "memory": 2000}
RULES = """cat >>slurm.conf <<END
PartitionName=whole Nodes=node1 OverSubscribe=EXCLUSIVE
PartitionName=lean Nodes=node1 MaxMemPerCPU=100
END"""


@pytest.fixture(scope="module")
def _one_node():
    with testbed.started("1", features="cgroups" if testbed.has_cgroups() else "", edit=RULES) as bed:
        yield bed


@pytest.fixture
def bed(_one_node, _own_environment, monkeypatch):
    _one_node.log_in(monkeypatch)
    yield _one_node
    _one_node.cancel_all()


def grant(bed, job):
    """Returns the CPUs, the megabytes and the GPUs that Slurm has given a job."""
    text = bed.output("scontrol", "-d", "show", "job", job)
    cpus, memory, gpus = re.search(r"CPU_IDs=(\S+) Mem=(\d+) GRES=\S*IDX:([\d,-]+)", text).groups()
    return set(parse_ids(cpus)), int(memory), set(parse_ids(gpus))


def test_two_runs_share_a_node_and_each_keeps_to_its_part(bed):
    here = Path.cwd()
    hold = {
        "name": "hold",
        "command": f"echo $SLURM_JOB_ID >>{here}/up; until [ -e {here}/go ]; do sleep 0.1; done",
    }
    gpu_tasks = sweep(bed, singles=2, ranks=0) if testbed.has_cgroups() else []
    tasks = [hold, *gpu_tasks, {"name": "mpi", "command": "true", "ranks": 2, "gpus_per_rank": 1}]
    runs = [
        product.start(
            *product.COMMAND,
            "run",
            product.write({"name": name, "resource": SHARED, "tasks": tasks}, f"{name}.yaml"),
        )
        for name in ("one", "two")
    ]
    wait_for(
        lambda: Path("up").exists() and len(Path("up").read_text().split()) == 2, "both jobs to run at once"
    )
    grants = {job: grant(bed, job) for job in Path("up").read_text().split()}
    Path("go").touch()
    for run in runs:
        product.finish(run)

    assert sorted((len(cpus), memory, len(gpus)) for cpus, memory, gpus in grants.values()) == 2 * [
        (8, 2000, 2)
    ]
    for session in Path("sessions").glob("[ot]*"):
        found = product.inspect(session)
        cpus, _, gpus = grants.pop(found["jobs"][0]["id"])
        ranks = [rank for task in found["tasks"] for rank in task["ranks"]]
        assert {cpu for rank in ranks for cpu in rank["cpus"]} <= cpus
        assert {gpu for rank in ranks for gpu in rank["gpus"]} == gpus
        for task in found["tasks"][1:-1]:  # Each prints the device that it could open.
            assert product.output(task).split()[2:] == [str(task["ranks"][0]["gpus"][0])]
    assert not grants
    assert (
        json.loads(product.ensemble("plan", "one.yaml", "--json").stdout)["node_hours"]
        == SHARED["walltime"] / 120
    )


@pytest.mark.parametrize(
    ("queue", "words"),
    [
        ("whole", "every job in the partition 'whole' gets whole nodes. Remove `exclusive: false`"),
        ("lean", "the site allows 100 MB a CPU, which is 800 MB for 8 CPUs"),
    ],
)
def test_a_partition_that_would_give_another_job_is_refused(bed, queue, words):
    document = {"resource": SHARED | {"queue": queue}, "tasks": [{"command": "true"}]}
    assert words in product.run(document, status=2).stderr
