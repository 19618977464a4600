"""A job on a Slurm with rules of its own: what it asks for, how it is found again, and what a refusal says."""

import re
from pathlib import Path

import msgspec
import pytest

from ensemble.journal.records import JobSubmitted
from ensemble.model.job import JobHandle
from ensemble.session import store
from ensemble.session.ownership import SessionJournal
from tests.support import journals, product, testbed
from tests.support.resources import SLURM
from tests.support.slurm_runs import in_a_job, wrap
from tests.support.waiting import wait_for

ONE_NODE = SLURM | {"nodes": 1}
JOB_ID = {"name": "id", "command": "echo $SLURM_JOB_ID"}
PARTITIONS = """
sed -i 's/^NodeName=node4 /&RealMemory=64000 MemSpecLimit=1000 /' slurm.conf
cat >>slurm.conf <<END
PartitionName=per_node Nodes=node[1-2] MaxMemPerNode=6000
PartitionName=per_cpu Nodes=node[1-2] MaxMemPerCPU=300
PartitionName=few_cpus Nodes=node[1-2] MaxCPUsPerNode=12
END
"""


@pytest.fixture(scope="module")
def _limits():
    with testbed.started("4", edit=PARTITIONS) as bed:
        yield bed


@pytest.fixture
def limits(_limits, _own_environment, monkeypatch):
    _limits.log_in(monkeypatch)
    yield _limits
    _limits.cancel_all()


def header():
    return re.findall(r"^#SBATCH (.*)", next(Path("sessions").glob("*/job.sh")).read_text(), re.MULTILINE)


def stored_job():
    found = list(Path("sessions").glob("*/session.json")) and journals.records(kind=JobSubmitted)
    return found and msgspec.structs.asdict(found[0].handle)


@pytest.mark.parametrize(("queue", "option"), [("per_node", "--mem=6000"), ("per_cpu", "--mem-per-cpu=300")])
def test_a_job_keeps_to_its_partitions_memory_limit(limits, queue, option):
    resource = SLURM | {"queue": queue}
    product.run(
        {"resource": resource, "tasks": [JOB_ID, {"command": "true", "ranks": 2, "ranks_per_node": 1}]}
    )
    assert [line for line in header() if "--mem" in line] == [option]
    large = {"command": "true", "mem_per_process": 7000}
    assert "needs 7,000 MB" in product.run({"resource": resource, "tasks": [large]}, status=2).stderr


def test_a_described_machine_keeps_to_the_limit_too(limits):
    node = {"sockets": 2, "cores_per_socket": 4, "threads_per_core": 2, "memory_mb": 16000}
    product.write({"node": node, "batch": {"system": "slurm"}, "launch": {"method": "srun"}}, "site.yaml")
    resource = {"resource": "site.yaml", "walltime": 5, "batch_options": ["-p per_node"]}
    product.run({"resource": resource, "tasks": [JOB_ID]})
    assert "--mem=6000" in header()


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_job_asks_for_the_node_that_its_task_fits(limits, nodes):
    task = {"name": "large", "command": "uname -n", "mem_per_process": 40000}
    product.run({"resource": SLURM | {"nodes": nodes}, "tasks": [task]})
    assert product.output(product.tasks()["large"]) == "node4\n"


@pytest.mark.parametrize(("queue", "cores"), [("batch", 8), ("few_cpus", 6)])
def test_a_job_that_may_not_be_exclusive_asks_for_its_cores(limits, queue, cores):
    machine = {"extends": "generic.slurm", "batch": {"replace_options": {"--exclusive": None}}}
    resource = ONE_NODE | {"resource": product.write(machine, "site.yaml"), "queue": queue}
    task = {"name": "all", "command": "true", "ranks": cores, "cores_per_rank": 1}
    product.run({"resource": resource, "tasks": [task]})
    assert f"--ntasks-per-node={2 * cores}" in header()


def test_a_job_that_can_never_start_says_so(limits):
    resource = ONE_NODE | {"queue": "per_node", "batch_options": ["--mem=0"]}
    client = product.start(*product.COMMAND, "run", product.write({"resource": resource, "tasks": [JOB_ID]}))
    assert any("MaxMemPerLimit, so it may never start" in line and "--mem" in line for line in client.stderr)
    product.ensemble("cancel", "last")
    product.finish(client, None)


@pytest.mark.parametrize(
    ("option", "words"),
    [("--mem", "memory specification is not allowed here"), ("--gres", "GRES are not used on this system")],
)
def test_a_refusal_gives_the_machine_file_that_mends_it(limits, monkeypatch, option, words):
    wrap(
        monkeypatch,
        "sbatch",
        f'! grep -q -e "SBATCH {option}" "$1" || {{ echo {words}; exit 1; }}; real "$@"',
    )
    tasks = [{"command": "true", "gpus_per_rank": 1}]
    refusal = product.run({"resource": ONE_NODE, "tasks": tasks}, status=2).stderr
    assert words in refusal
    assert f"This may concern `{option}=" in refusal
    product.write(refusal[refusal.index("    extends:") :], "site.yaml")
    product.run({"resource": ONE_NODE | {"resource": "site.yaml"}, "tasks": tasks})


def test_a_refusal_of_the_users_own_option_says_whose_it_is(limits):
    resource = ONE_NODE | {"batch_options": ["--mem=900G"]}
    refusal = product.run({"resource": resource, "tasks": [JOB_ID]}, status=2).stderr
    assert "`--mem=900G`, from `batch_options`" in refusal


@pytest.mark.parametrize(
    "sbatch",
    [
        'real "$@" >/dev/null; echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1',
        'real "$@" >/dev/null; echo "Your request was accepted."',
        'real --parsable "$@"; echo "hours left:"; echo 1',
        'real --parsable --comment=of-the-site "$@"; echo 1',
        'cp "$1" "$1.site"; mv "$1.site" copy.sh; real --comment=of-the-site copy.sh',
    ],
)
def test_a_queued_job_is_found_whatever_sbatch_says(limits, monkeypatch, sbatch):
    limits.output("sbatch", "--hold", "--wrap=:")
    wrap(monkeypatch, "sbatch", sbatch)
    product.run({"resource": ONE_NODE, "tasks": [JOB_ID]})
    assert product.output(product.tasks()["id"]).strip() == stored_job()["id"]


def test_a_job_with_the_same_id_and_no_mark_of_ours_is_not_canceled(limits):
    resource = ONE_NODE | {"batch_options": ["--hold"]}
    client = product.start(*product.COMMAND, "run", product.write({"resource": resource, "tasks": [JOB_ID]}))
    job = wait_for(stored_job, "the job")
    client.kill()
    client.communicate()
    other = limits.output("sbatch", "--parsable", "--hold", "--wrap=:").strip()
    journal = SessionJournal(store.find("last"))
    journal.commit(lambda: [JobSubmitted(0, JobHandle(**job | {"id": other}))])
    product.ensemble("cancel", "last", status=None)
    assert other in limits.jobs()


def test_a_job_on_another_cluster_is_followed_and_canceled_there(own_slurm):
    home = own_slurm(1, features="accounting")
    shared = f"grep -E '^(Auth|AccountingStorage(Type|Host|Port|Pass))' {home.directory}/etc/slurm.conf"
    edit = f"sed -i -e /^AuthInfo/d -e s/=testbed/=other/ slurm.conf; {shared} >>slurm.conf"
    with testbed.started("2", edit=edit) as other:
        unrelated = home.output("sbatch", "--parsable", "--hold", "--wrap=:").strip()
        resource = SLURM | {"batch_options": ["--clusters=other", "--hold"]}
        document = product.write({"resource": resource, "tasks": [JOB_ID]})
        client = product.start(*product.COMMAND, "run", document)
        job = wait_for(lambda: stored_job() or client.poll() is not None, "the job")
        assert (job["id"], job["cluster"]) == (unrelated, "other")
        assert "JobHeldUser" in product.ensemble("status", "last").stdout
        product.ensemble("cancel", "last")
        product.finish(client, None)
        assert (home.jobs(), other.jobs()) == ([unrelated], [])
        product.run({"resource": SLURM | {"batch_options": ["-M other"]}, "tasks": [JOB_ID]})


def test_what_a_user_sets_for_slurm_is_kept_or_named(limits, monkeypatch):
    kept = {"SLURM_NETWORK": "single_node_vni", "SBATCH_UENV": "prgenv", "SLURM_OF_A_PLUGIN": "1"}
    for name, value in (kept | {"SBATCH_ARRAY_INX": "1-3"}).items():
        monkeypatch.setenv(name, value)
    tasks = [{"command": "echo $" + " $".join(kept), "ranks": ranks} for ranks in (1, 2)]
    done = product.run({"resource": ONE_NODE, "tasks": tasks})
    lines = {line for task in product.inspect()["tasks"] for line in product.output(task).splitlines()}
    assert lines == {" ".join(kept.values())}
    assert "The job does not get SBATCH_ARRAY_INX" in done.stderr


@pytest.mark.parametrize(
    ("option", "alternative"),
    [
        ("--array=1-3", "sweep"),
        ("--signal=USR1@120", "checkpoint_signal"),
        ("--signal B:USR1@120", "checkpoint_signal"),
        ("--wait", "waits for its job"),
    ],
)
def test_an_option_that_would_end_a_healthy_run_is_refused(limits, option, alternative):
    done = product.run({"resource": ONE_NODE | {"batch_options": [option]}, "tasks": [JOB_ID]}, status=2)
    assert alternative in done.stderr


def test_a_small_driver_job_can_submit_the_real_one(limits):
    document = {"resource": ONE_NODE, "tasks": [JOB_ID | {"cores_per_rank": 4}]}
    assert in_a_job(limits, ["-n1", "--mem=500"], document)[1] == 2
    assert "`new_job: true`" in Path("job.out").read_text()
    Path("status").unlink()
    driver, status = in_a_job(
        limits, ["-n1", "--mem=500"], document | {"resource": ONE_NODE | {"new_job": True}}
    )
    assert status == 0, Path("job.out").read_text()
    assert int(product.output(product.tasks()["id"])) > int(driver)


def test_a_run_in_a_heterogeneous_job_says_which_nodes_it_uses(limits):
    document = {"resource": "generic.slurm", "tasks": [JOB_ID, {"command": "true", "ranks": 2}]}
    command = " ".join([*product.COMMAND, "run", product.write(document)])
    parts = "#SBATCH -N1 --exclusive -o job.out\n#SBATCH hetjob\n#SBATCH -N1 --exclusive"
    limits.output("sbatch", product.write(f"#!/bin/bash\n{parts}\n{command}; echo $? >status\n", "job.sh"))
    assert product.wait_for_file("status") == "0\n", Path("job.out").read_text()
    assert "one part of a heterogeneous job" in Path("job.out").read_text()


def test_a_job_that_the_site_requeues_does_not_hold_up_the_next(slurm):
    machine = product.write(
        {"extends": "generic.slurm", "batch": {"replace_options": {"--no-requeue": None}}}, "site.yaml"
    )
    task = {"command": f"[ -e {Path.cwd()}/up ] || {{ echo $SLURM_JOB_ID >{Path.cwd()}/up; sleep 100; }}"}
    document = {"resource": {"resource": machine, "walltime": 5}, "max_allocations": 2, "tasks": [task]}
    product.run(document, "--detach")
    slurm.output("scontrol", "requeue", job := product.wait_for_file("up").strip())
    wait_for(lambda: not slurm.jobs(), "both jobs to leave the queue")
    assert job in slurm.jobs("CANCELLED")
    assert product.inspect()["state"] == "DONE"
