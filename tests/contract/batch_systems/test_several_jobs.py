"""What a session with several jobs needs of every batch system. Slurm is real; PBS and Flux are if installed."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ensemble.batch.base import BatchError, JobRefused, JobStatus
from ensemble.batch.slurm import Slurm
from ensemble.exceptions import Refused
from tests.support.batch_queues import FOUR, SETUPS, STAND_INS, WAIT, Queue, only, queue_of, written
from tests.support.slurm_runs import wrap
from tests.support.waiting import wait_for


@pytest.fixture(params=FOUR)
def queue(request):
    return queue_of(request.param, request)


@pytest.fixture(params=STAND_INS)
def pretended(request):
    """It takes one job, and has nodes free for 20 minutes."""
    return queue_of(request.param, request, pretended=True, max_jobs=1, gap=1200)


@only(*FOUR, "local")
def test_a_job_starts_after_another_has_ended_in_any_way_and_is_found_by_its_mark(queue):
    first, request = queue.submit(WAIT, nodes=1), queue.submitted
    second = queue.submit("echo >ran", directory="second", nodes=1, after=first.id)
    written("started")
    assert queue.system.status(second).phase == "queued"
    if queue.system.name != "local":
        assert queue.system.find(request).id == first.id
    queue.system.cancel(first)
    written("ran")
    assert queue.system.status(first).phase == "ended"
    assert queue.system.find(request) is None


@only("pbs")
def test_pbs_never_starts_the_jobs_behind_one_that_was_deleted_in_the_queue(queue):
    first = queue.submit(held=True)
    second = queue.submit(directory="second", after=first.id)
    third = queue.submit(directory="third", after=second.id)
    assert queue.system.status(third).phase == "queued"
    queue.system.cancel(first)
    status = queue.until(third, "ended")
    assert (status.ending, status.is_requeued) == ("canceled", True)
    assert len(queue.site.live()) == 2
    queue.system.cancel(second)
    wait_for(lambda: not queue.site.live(), "PBS to delete the third job with the second")


@only("pbs")
def test_a_pbs_resource_of_the_users_overrules_an_earlier_line(queue):
    queue.submit(held=True, more=("-l select=4", "-l place=scatter,select=3"))
    assert len(queue.site.jobs()[0].read()["hosts"]) == 3


def test_a_job_does_not_wait_for_one_that_has_just_been_forgotten(queue, monkeypatch):
    real, answers = queue.system.status, [JobStatus("running")]
    monkeypatch.setattr(queue.system, "status", lambda job: answers.pop() if answers else real(job))
    server = ".login" if getattr(queue.site, "is_real", False) else ".pbs01.cluster.test"
    unknown = {"flux": "fZZZZ", "pbs": f"999999{server}"}.get(queue.system.name, "999999")
    queue.submit("echo >ran", after=unknown)
    written("ran")


def test_a_lost_reply_a_limit_and_an_outage_are_told_apart(pretended, monkeypatch):
    monkeypatch.setattr("ensemble.batch.base.LOOKS_AFTER_SECONDS", (0,))
    pretended.site.switch("mute")
    job = pretended.submit(held=True)
    assert pretended.system.status(job).phase == "queued"
    with pytest.raises(JobRefused, match="as many jobs as the site allows") as refusal:
        pretended.submit(directory="second")
    assert refusal.value.is_at_limit
    with pytest.raises(JobRefused) as refusal:
        pretended.submit(directory="third", more=("-q nowhere",))
    assert not refusal.value.is_at_limit
    pretended.site.switch("outage")
    with pytest.raises(BatchError):
        pretended.system.find(pretended.submitted)


@only("slurm")
def test_an_uncertain_submission_is_no_refusal_for_certain(queue, monkeypatch):
    monkeypatch.setattr("ensemble.batch.slurm.LOOKS_AFTER_SECONDS", (0,))
    wrap(monkeypatch, "sbatch", "echo 'Socket timed out on send/recv operation'; exit 1")
    with pytest.raises(Refused, match="may have been queued") as error:
        queue.submit()
    assert not isinstance(error.value, JobRefused)


@pytest.mark.parametrize("pretended", ["pbs"], indirect=True)
def test_pbs_starts_a_job_with_less_time(pretended):
    pretended.submit(pretended.look(), min_minutes=5)
    assert 18 * 60 < json.loads(written("seen"))["deadline"] - time.time() <= 20 * 60


def test_a_preempted_job_says_so(pretended):
    job = pretended.submit(WAIT)
    written("started")
    pretended.site.jobs()[0].ask("preempt")
    assert pretended.until(job, "ended").ending == "preempted"


@pytest.mark.parametrize("name", ["slurm", "lsf", "pbs"])  # Flux requeues nothing.
def test_a_requeued_job_has_ended_and_can_be_canceled(request, name):
    queue = queue_of(name, request, pretended=True)
    job = queue.submit(WAIT, replace_options=(("--no-requeue", None),))
    written("started")
    if queue.site:
        queue.site.jobs()[0].ask("requeue")
    else:
        subprocess.run(["scontrol", "requeue", job.id], check=True)
    status = queue.until(job, "ended")
    assert (status.ending, status.is_requeued) == ("preempted", True)
    queue.system.cancel(job)
    wait_for(lambda: queue.system.find(queue.submitted) is None, "the job to leave the queue")
    assert not queue.system.status(job).is_requeued


def test_slurm_starts_a_smaller_job_in_a_gap_and_shrinks_it(own_slurm):
    bed = own_slurm(3, edit="sed -i 's/^SchedulerParameters=/&bf_interval=1,/' slurm.conf")
    reservation = [
        "ReservationName=all",
        "Nodes=ALL",
        "StartTime=now+20minutes",
        "Duration=600",
        "Users=nobody",
    ]
    bed.output("scontrol", "create", "reservation", *reservation)
    queue = Queue(SETUPS["slurm"][2], None)
    job = queue.submit(queue.look(), WAIT, nodes=4, min_nodes=2, min_minutes=5)
    seen = json.loads(written("seen"))
    assert seen["nodes"] == ["node1", "node2", "node3"]
    assert 4 * 60 < seen["deadline"] - time.time() <= 20 * 60

    with pytest.MonkeyPatch.context() as patch:
        for name, value in seen["env"].items():
            patch.setenv(name, value)
        with pytest.raises(BatchError):
            Slurm().shrink(job, ["node2"])  # Its script runs on node1.
        variables = Slurm().shrink(job, ["node1", "node3"])
        assert list(Slurm().allocation(False).nodes) == ["node1", "node3"]
    step = subprocess.run(
        ["srun", "-N2", "-n2", "hostname"],
        env=seen["env"] | variables,
        capture_output=True,
        text=True,
        check=True,
    )
    assert (sorted(step.stdout.split()), step.stderr) == (["node1", "node3"], "")
    assert variables["SLURM_JOB_CPUS_PER_NODE"] == "16,16"
    assert queue.system.status(job) == JobStatus("running", "RUNNING")
    assert not list(Path().rglob("*resize*"))


SUBMIT = """\
from tests.support.batch_queues import SETUPS, Queue
queue = Queue(SETUPS[name][2], None)
if name == "slurm":
    queue = Queue({"system": name, "replace_options": (("--exclusive", None), ("--mem", None))}, None)
queue.submit(queue.look(), directory="inner", nodes=1)
"""


@only("slurm", "pbs")  # The others take the environment as Slurm does.
def test_a_job_that_a_pilot_submits_gets_nothing_of_that_pilots_job(queue, monkeypatch):
    name, script = queue.system.name, Path("submit.py").absolute()
    script.write_text(
        f"import os, sys; sys.path += {sys.path!r}; os.chdir({os.getcwd()!r}); name = {name!r}\n{SUBMIT}"
    )
    monkeypatch.setattr("ensemble.session.snapshot.command", lambda *_: [sys.executable, str(script)])
    monkeypatch.setenv("MINE", "kept")
    more = ("--mem-per-cpu=100", "--cpus-per-task=4") if name == "slurm" else ()
    queue.submit("export OF_ITS_POOL=1 MINE=changed", runs_the_pilot=True, nodes=1, more=more)
    variables = json.loads(written("seen"))["env"]
    assert (variables["MINE"], variables.get("OF_ITS_POOL")) == ("kept", None)
    if name == "slurm":
        assert not {"CUDA_VISIBLE_DEVICES", "SLURM_CPUS_PER_TASK", "SLURM_JOB_GPUS"} & variables.keys()
        assert variables.get("SLURM_MEM_PER_CPU") != "100"
