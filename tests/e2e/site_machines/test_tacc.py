"""TACC's and NCSA's machine files on the real Slurm, behind commands that refuse what those sites refuse."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from ensemble.client.job.target import resolve
from ensemble.client.yaml_request import request_from_yaml
from ensemble.workflow.resource import from_python
from tests.support import chains, product
from tests.support.injected_failures import begin
from tests.support.site_runs import job_script, launch_file, program, reporter, reports
from tests.support.standins.sites import PROGRAMS
from tests.support.waiting import wait_for

BED_NODE = {"sockets": 2, "cores_per_socket": 4, "memory_mb": 16000}


@pytest.fixture
def tacc(slurm, monkeypatch):
    """`tacc("--mem")` makes sbatch and srun refuse that option, and sbatch all calls from within a job."""

    def log_in(refused):
        variable = {"--mem": "SLURM_MEM_PER_NODE", "--gres": "SLURM_GRES"}[refused]
        refuse = f"{{ echo 'this site does not support {refused}' >&2; exit 1; }}"
        header = 'for word; do [[ ! -f $word ]] || grep "^#SBATCH" "$word"; done'
        sbatch = [
            "[[ -z $SLURM_JOB_ID ]] || { echo 'sbatch is not available on compute nodes' >&2; exit 1; }",
            f'options="$* $({header})"',
            f"[[ $options != *{refused}* ]] || {refuse}",
            "[[ $options == *--ntasks-per-node=* ]] || { echo 'please give a number of tasks' >&2; exit 1; }",
        ]
        srun = [f'[[ "$*" != *{refused}* && -z ${variable} ]] || {refuse}']
        for name, checks in (("sbatch", sbatch), ("srun", srun)):
            program(f"site/{name}", "\n".join([*checks, f'exec {shutil.which(name)} "$@"']))
        folders = [Path("site").absolute(), PROGRAMS, Path(sys.executable).parent, os.environ["PATH"]]
        monkeypatch.setenv("PATH", os.pathsep.join(map(str, folders)))
        monkeypatch.setenv("ENSEMBLE_SESSIONS", "sessions")

    return log_in


def on_the_bed(machine, **node):
    """The machine's own rules, with nodes and a partition that the test bed has."""
    own = {"extends": machine, "node": BED_NODE | node, "batch": {"queue": "batch", "queues": {"batch": {}}}}
    return {"resource": product.write(own, "machine.yaml"), "walltime": 5}


def test_frontera_runs_tasks_across_nodes_beside_single_ranks(tacc):
    tacc("--mem")
    command = reporter(together=24)
    tasks = [{"command": command, "ranks": 11}] * 2 + [{"command": command}] * 2
    product.run({"resource": on_the_bed("tacc.frontera") | {"nodes": 3}, "tasks": tasks})
    tasks = product.inspect()["tasks"]
    assert len({(line["host"], line["cpus"]) for task in tasks for line in reports(task)}) == 24
    # 5 + 6 ranks, from the second node on, in a list that has each node six times.
    assert "ibrun -n 11 -o 7 " in launch_file(tasks[1], "launch.sh")
    assert not product.processes()


def test_vista_gives_each_rank_its_nodes_gpu_without_asking_slurm_for_it(tacc):
    tacc("--gres")
    task = {"command": reporter(), "ranks": 2, "gpus_per_rank": 1}
    product.run({"resource": on_the_bed("tacc.vista", gpu_cores=["0-7"]), "tasks": [task]})
    lines = reports(product.inspect()["tasks"][0])
    assert [line["cuda"] for line in lines] == ["0", "0"] and lines[0]["host"] != lines[1]["host"]


def test_the_client_submits_a_smaller_job_where_a_job_cannot_and_ctrl_c_leaves_no_successor(tacc, slurm):
    tacc("--mem")
    resource = on_the_bed("tacc.frontera") | {"nodes": 2}
    client = begin(resource, [chains.waits_in(2)], max_allocations=3)
    chains.reach_the_walltime(1)
    product.wait_for_file("attempt-2")
    assert slurm.output("squeue", "-h", "-S", "i", "-o", "%T %D").splitlines() == ["RUNNING 1", "PENDING 1"]
    client.send_signal(signal.SIGINT)
    said = product.finish(client, 130).stderr
    assert said.count("Submitted Slurm job") == 2 and "cannot submit another" in said
    assert not slurm.jobs("PENDING") and not chains.successors()


def test_a_detached_run_goes_on_in_the_jobs_that_the_client_has_queued(tacc, slurm):
    tacc("--mem")
    document = {"resource": on_the_bed("tacc.frontera"), "max_allocations": 3, "tasks": [chains.waits_in(1)]}
    assert "2 more jobs of the same size will be queued" in product.run(document, "--detach").stderr
    queued = sorted(slurm.jobs(), key=int)
    chains.reach_the_walltime(1)
    wait_for(lambda: not slurm.jobs(), "the run to end")
    found = product.inspect()
    assert (found["state"], [job["id"] for job in found["jobs"]], len(queued)) == ("DONE", queued[:2], 3)


def test_a_queue_that_the_file_does_not_describe_keeps_the_sites_rules(tacc):
    tacc("--mem")
    wanted = {"resource": "tacc.frontera", "queue": "batch", "walltime": 5}
    product.run({"resource": wanted, "tasks": [{"command": reporter(), "ranks": 10, "cores_per_rank": 1}]})
    (task,) = product.inspect()["tasks"]
    assert len({line["host"] for line in reports(task)}) == 2
    assert "ibrun -n 10 " in launch_file(task, "launch.sh") and "--account" not in job_script()


def target(machine, **more):
    wanted, warning = from_python({"resource": machine, "walltime": 5, **more})
    assert warning is None
    document = {"resource": wanted.model_dump(exclude_defaults=True), "tasks": [{"command": "true"}]}
    return resolve(request_from_yaml(Path(product.write(document))), here=False)


@pytest.mark.parametrize(
    ("machine", "cores"),
    [
        ("tacc.frontera", 56),
        ("tacc.stampede3", 48),
        ("tacc.vista", 72),
        ("ncsa.delta", 64),
        ("ncsa.deltaai", 288),
    ],
)
def test_the_labels_need_no_project_and_ask_slurm_about_other_queues(slurm, machine, cores):
    def cores_of(found):
        return len(found.nodes["node1"].cores)

    assert cores_of(target(machine)) == cores
    other = target(machine, queue="batch")
    assert (cores_of(other), other.config.topology, other.method.name) == (8, None, "srun")
    assert cores_of(target(machine, batch_options=["--partition=batch"])) == 8


def test_inside_a_job_its_own_partition_counts(slurm, monkeypatch):
    monkeypatch.setenv("ENSEMBLE_SESSIONS", "sessions")
    task = {"command": reporter(), "ranks": 2, "gpus_per_rank": 1}
    file = product.write({"resource": {"resource": "ncsa.delta"}, "tasks": [task]})
    run = f"{Path(sys.executable).with_name('ensemble')} run {file}"
    slurm.output("sbatch", "--wait", "--exclusive", "--gres=gpu:4", "--wrap", run)
    cpus = [cpu for rank in product.inspect()["tasks"][0]["ranks"] for cpu in rank["cpus"]]
    # The file's nodes have one thread a core, and the test bed's two.
    assert len(cpus) == 4 and max(cpus) < 16
