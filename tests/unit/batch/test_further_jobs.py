"""What is asked and read for a job beside others: dependencies, limits, late states, and the environment."""

from pathlib import Path

import pytest

from ensemble.batch.base import JobRefused, Reply
from ensemble.batch.environment import without_the_outer_job
from ensemble.batch.registry import SYSTEMS
from ensemble.client.job.target import machine_of, resolve
from ensemble.client.yaml_request import request_from_yaml
from ensemble.model.job import JobHandle, JobRequest
from ensemble.workflow.resource import ResourceDescription
from tests.support import product


def refusal(name, words, **fields):
    """Returns the error of a submission to which the system says `words`, and the command line."""
    Path("job.sh").write_text("#!/bin/bash\n")
    system, asked = type(SYSTEMS[name])(), []
    system.ask = lambda argv, *_, **__: asked.append(argv) or Reply(1, "", words)
    with pytest.raises(JobRefused) as error:
        system.submit(JobRequest(name, "a", 1, **fields), Path("job.sh"), Path("pilot.log"))
    return error.value, next(argv for argv in asked if argv[0] == system.program and "jobs" not in argv)


@pytest.mark.parametrize(
    ("name", "words", "is_at_limit"),
    [
        ("slurm", "sbatch: error: QOSMaxSubmitJobPerUserLimit", True),
        ("slurm", "sbatch: error: AssocMaxSubmitJobLimit", True),
        ("slurm", "    [*] Too many simultaneous jobs in queue.", True),
        ("slurm", "QOSMaxWallDurationPerJobLimit\nJob violates accounting/QOS policy (job submit limit, ...)", False),
        ("pbs", "qsub: Maximum number of jobs for user me already in queue debug", True),
        ("pbs", "qsub: would exceed complex's per-project limit", True),
        ("pbs", "qsub: would exceed per-user limit on resource ncpus in queue develop", False),
        ("lsf", "Group <all>: Pending job threshold reached. Job not submitted.", True),
        ("flux", "flux-batch: ERROR: user has max active jobs", True),
    ],
)  # fmt: skip
def test_a_limit_on_a_users_jobs_is_told_from_other_refusals(name, words, is_at_limit):
    assert refusal(name, words)[0].is_at_limit == is_at_limit


@pytest.mark.parametrize(
    ("name", "users", "words"),
    [
        ("slurm", "-d afterok:1", ["--dependency=afterok:1,afterany:7"]),
        ("slurm", "--dependency=afterok:1?afterok:2", ["--dependency=afterany:7"]),
        ("pbs", "-W depend=afterok:1.a:2.a,umask=022", ["-W", "depend=afterok:1.a:2.a,afterany:7"]),
        ("lsf", "-w 'done(1) || done(2)'", ["-w", "(done(1) || done(2)) && ended(7)"]),
    ],
)
def test_a_users_own_dependency_holds_beside_the_earlier_job(name, users, words):
    argv = refusal(name, "no", after="7", directives=(users,))[1]
    assert argv[1 : 1 + len(words)] == words


@pytest.mark.parametrize(
    ("state", "record", "history", "status"),
    [
        ("FAILED", "StartTime=2030-01-01T09:00:00 PreemptTime=2030-01-01T09:30:00", "", ("ended", "preempted", False)),
        ("FAILED", "StartTime=2030-01-01T09:00:00 PreemptTime=None", "", ("ended", None, False)),
        ("PENDING", "Restarts=0", "", ("queued", None, False)),
        ("PENDING", "Restarts=1", "1|PREEMPTED", ("ended", "preempted", True)),
        ("PENDING", "Restarts=1", "1|NODE_FAIL", ("ended", "node_lost", True)),
    ],
)  # fmt: skip
def test_slurm_is_asked_what_the_state_hides(state, record, history, status):
    system = type(SYSTEMS["slurm"])()
    replies = {"squeue": f"ensemble|1|{state}|N/A|None|n1|n1|", "scontrol": record, "sacct": history}
    system.ask = lambda argv, **_: Reply(0, replies[argv[0]], "")
    found = system.status(JobHandle("slurm", "1"))
    assert (found.phase, found.ending, found.is_requeued) == status


@pytest.mark.parametrize("job", [{"SLURM_JOB_ID": "41"}, {"LSB_JOBID": "41"}, {"PBS_JOBID": "41.pbs01"}])
def test_the_outer_jobs_gpus_and_directories_stay_behind(job):
    users = {"SCRATCH": "/scratch/me/417", "INPUT": "/data/41", "TEMPLATES": "/a/41:/b"}
    given = {"CUDA_VISIBLE_DEVICES": "0,1", "TMPDIR": "/local/job.41", "LOCAL_SCRATCH": "/nvme/41/me"}
    assert without_the_outer_job(job | users | given) == users
    assert without_the_outer_job(users | given) == users | given


@pytest.mark.parametrize(
    ("machine", "keys", "limits"),
    [
        ("ornl.frontier", {}, ("batch", 100, True)),
        ("ornl.frontier", {"queue": "debug"}, ("debug", 1, False)),
        ("ornl.frontier", {"batch_options": ["-q debug"]}, ("debug", 1, False)),
        ("tacc.frontera", {"nodes": 3}, ("normal", 200, True)),
        ("anl.aurora", {"nodes": 20}, ("debug-scaling", 1, True)),
        ("llnl.tuolumne", {"queue": "other"}, ("other", 0, True)),
    ],
)
def test_a_job_knows_the_limits_of_the_queue_that_it_goes_to(machine, keys, limits):
    document = {
        "resource": {"resource": machine, "project": "A", "walltime": 30, **keys},
        "tasks": [{"command": ":"}],
    }
    job = resolve(request_from_yaml(Path(product.write(document))), here=False).config.job
    assert (job.queue, job.max_submitted, job.allows_chains) == limits


def test_a_new_job_has_the_nodes_of_its_own_queue_and_not_of_the_job_around_it(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_PARTITION", "cpu")
    wanted = ResourceDescription(resource="ncsa.delta", new_job=True)
    assert len(machine_of(wanted, Path(), "").topology().gpus) == 4
