"""Jobs with `exclusive: false`, two at a time on the one node of a real Slurm."""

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


def test_two_jobs_of_a_session_share_a_node_and_each_keeps_to_its_part(bed):
    here = Path.cwd()
    hold = (
        f"echo $SLURM_JOB_ID $CUDA_MPS_PIPE_DIRECTORY >>{here}/up; until [ -e {here}/go ]; do sleep 0.1; done"
    )
    of_a_pool = [
        {"command": hold, "gpus_per_rank": 0.5},
        *(sweep(bed, singles=2, ranks=0) if testbed.has_cgroups() else []),
        {"command": "true", "ranks": 2, "gpus_per_rank": 1},
    ]
    # The second job's workers start beside the first one's tasks, and must not take those for leftovers.
    tasks = [{"name": "gate", "command": f"until [ -e {here}/up ]; do sleep 0.1; done", "pool": "one"}]
    tasks += [task | {"pool": "one"} for task in of_a_pool]
    tasks += [task | {"pool": "two", "after": ["gate"]} for task in of_a_pool]
    resource = SHARED | {
        "resource": product.write({"extends": "generic.slurm", "gpus": {"mps": "daemon"}}, "site.yaml")
    }
    run = product.start(
        *product.COMMAND,
        "run",
        product.write({"resource": resource, "pools": {"one": {}, "two": {}}, "tasks": tasks}),
    )
    wait_for(
        lambda: Path("up").exists() and Path("up").read_text().count("\n") == 2, "both jobs to run at once"
    )
    pipes = dict(line.split() for line in Path("up").read_text().splitlines())
    grants = {job: grant(bed, job) for job in pipes}
    Path("go").touch()
    product.finish(run)

    assert len(set(pipes.values())) == 2
    assert Path("up").read_text().count("\n") == 2  # Neither has run again.
    tasks = product.inspect()["tasks"]
    for job, (cpus, memory, gpus) in grants.items():
        assert (len(cpus), memory, len(gpus)) == (8, 2000, 2)
        ranks = [rank for task in tasks if task["job"] == job for rank in task["ranks"]]
        assert {cpu for rank in ranks for cpu in rank["cpus"]} <= cpus
        assert {gpu for rank in ranks for gpu in rank["gpus"]} == gpus
    opened = {
        (output.split()[2], str(task["ranks"][0]["gpus"][0]))
        for task in tasks
        if (output := product.output(task))
    }
    assert all(device == planned for device, planned in opened)
    assert opened or not testbed.has_cgroups()


@pytest.mark.parametrize(
    ("queue", "words"),
    [
        ("whole", "every job in the partition 'whole' gets whole nodes. Remove `exclusive: false`"),
        ("lean", "the site allows 100 MB per CPU, which is 800 MB for 8 CPUs"),
    ],
)
def test_a_partition_that_would_give_another_job_is_refused(bed, queue, words):
    document = {"resource": SHARED | {"queue": queue}, "tasks": [{"command": "true"}]}
    assert words in product.run(document, status=2).stderr
