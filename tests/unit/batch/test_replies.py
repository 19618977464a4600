"""Replies in the shapes that the real systems give, noise and all."""

import json
import os
import socket
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from ensemble.batch import hostlist
from ensemble.batch.base import BatchError, JobStatus, NodeGrant, Reply
from ensemble.batch.registry import SYSTEMS
from ensemble.exceptions import Refused
from ensemble.model.job import JobHandle, JobRequest

F = "\N{LATIN SMALL LETTER F WITH HOOK}"
NOISE = 'Cannot connect to LSF. Please wait ...\n*** {"maintenance": on 2030-03-19} ***\n'
GONE = JobStatus("ended", "no longer listed")
PURGED = Reply(1, "", "slurm_load_jobs error: Invalid job id specified")
TIMEOUT = Reply(None, "", "no answer in 60 s")


def said(text):
    return Reply(0, NOISE + text + "\n", NOISE)


def bjobs(**fields):
    return said(json.dumps({"COMMAND": "bjobs", "JOBS": 1, "RECORDS": [{"JOBID": "4101", **fields}]}))


def qstat(**fields):
    return said(json.dumps({"timestamp": 1900000000, "Jobs": {"5201.pbs01.example.org": fields}}, indent=4))


def flux(**fields):
    return said(json.dumps({"jobid": f"{F}2Ab3Cd4E", **fields}))


def answering(name, *replies):
    system, left = type(SYSTEMS[name])(), list(replies)
    system.ask = lambda *_, **__: left.pop(0) if left else TIMEOUT
    return system


def submit(name, reply):
    Path("job.sh").write_text("#!/bin/bash\n")
    system = answering(name, reply, *[TIMEOUT] * 20)
    return system.submit(JobRequest(name, "a", 1), Path("job.sh"), Path("pilot.log")).id


@pytest.mark.parametrize(
    ("name", "reply", "job"),
    [
        ("slurm", said("Submitted batch job 6301 on cluster one\n42"), "6301"),
        ("slurm", Reply(1, "Submitted batch job 6301\n", "logger: failed"), "6301"),
        ("lsf", said("Job <4101> is submitted to queue <batch>."), "4101"),
        ("lsf", said("Job <4102> is submitted to default queue <batch>."), "4102"),
        ("pbs", said("5201.pbs01.example.org\n2030.03"), "5201.pbs01.example.org"),
        ("pbs", said("5201"), "5201"),
        ("flux", said(f"{F}2Ab3Cd4E\nfinished"), "f2Ab3Cd4E"),
        ("flux", said("f2Ab3Cd4E\nfinished"), "f2Ab3Cd4E"),
    ],
)
def test_the_id_is_found(name, reply, job):
    assert submit(name, reply) == job


@pytest.mark.parametrize("name", ["slurm", "lsf", "pbs", "flux"])
def test_a_submission_without_an_id_is_a_refusal(name, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    with pytest.raises(Refused, match="over quota"):
        submit(name, Reply(1, "1200\n", "over quota"))
    with pytest.raises(Refused, match="may have been queued all the same"):
        submit(name, TIMEOUT)


NODES = "ReqNodeNotAvail, UnavailableNodes:n[01-02]"
OWNER, LIMIT = (
    "TERM_OWNER: job killed by owner",
    "TERM_RUNLIMIT: job killed after reaching LSF run time limit",
)
NO_CPUS = "Not Running: Insufficient amount of resource: ncpus"
FINISHED = Reply(
    35, "", "qstat: 5201.pbs01 Job has finished, use -x or -H to obtain historical job information"
)
UNESCAPED = qstat(Variable_List={"PS1": "X", "job_state": "F"}, job_state="R").out.replace("X", '\\u "a"')
WHEN = "2030-03-18T09:00:00"
START = time.mktime((2030, 3, 18, 9, 0, 0, 0, 0, -1))


@pytest.mark.parametrize(
    ("name", "replies", "status"),
    [
        ("slurm", [said(f"ensemble|1|PENDING|{WHEN}|Priority|n1|n1|")], ("queued", "Priority", WHEN)),
        ("slurm", [said(f"ensemble|1|PENDING|N/A|{NODES}|n1|n1|")], ("queued", NODES)),
        ("slurm", [said("ensemble|1|COMPLETING|N/A|None|n1|n1|")], ("running", "COMPLETING")),
        ("slurm", [said("ensemble|1|TIMEOUT|N/A|TimeLimit|n1|n1|")], ("ended", "TIMEOUT", "", "walltime")),
        ("slurm", [said("ensemble|1|NODE_FAIL|N/A|NodeDown|n1|n1|")], ("ended", "NODE_FAIL", "", "node_lost")),
        ("slurm", [PURGED, said("1|CANCELLED by 1001")], ("ended", "CANCELLED", "", "canceled")),
        ("slurm", [PURGED, Reply(1, "", "Slurm accounting storage is disabled")], GONE),
        ("slurm", [Reply(0, "", ""), PURGED, TIMEOUT], GONE),
        ("slurm", [Reply(0, "", ""), Reply(0, "", "")], None),
        ("slurm", [Reply(1, "", "slurm_load_jobs error: Socket timed out on send/recv operation")], None),
        ("lsf", [bjobs(STAT="PEND", PEND_REASON="New job is waiting;")], ("queued", "New job is waiting")),
        ("lsf", [bjobs(STAT="PSUSP", PEND_REASON="", ESSTART_TIME="-")], ("queued", "suspended")),
        ("lsf", [bjobs(STAT="UNKWN")], ("running", "UNKWN")),
        ("lsf", [bjobs(STAT="EXIT", EXIT_CODE="", EXIT_REASON=OWNER)], ("ended", OWNER, "", "canceled")),
        ("lsf", [bjobs(STAT="EXIT", EXIT_CODE="140", EXIT_REASON=LIMIT)], ("ended", LIMIT, "", "walltime")),
        ("lsf", [bjobs(STAT="EXIT", EXIT_CODE="3", EXIT_REASON="")], ("ended", "EXIT with code 3")),
        ("lsf", [bjobs(ERROR="Job <1> is not found")], GONE),
        ("lsf", [Reply(255, "", "Job <1> is not found")], GONE),
        ("lsf", [said('{"COMMAND":"bjobs","JOBS":1,"RECORDS":[{"JOBID":"41')], None),
        (
            "pbs",
            [qstat(job_state="Q", comment=NO_CPUS, estimated={"start_time": "Mon Mar 18 09:00:00 2030"})],
            ("queued", NO_CPUS, WHEN),
        ),
        ("pbs", [qstat(job_state="H")], ("queued", "held")),
        ("pbs", [Reply(0, UNESCAPED, "")], ("running", "R")),
        ("pbs", [FINISHED, qstat(job_state="F", Exit_status=-29)], ("ended", "Exit_status -29", "", "walltime")),
        ("pbs", [FINISHED, qstat(job_state="F", Exit_status=271)], ("ended", "Exit_status 271", "", "canceled")),
        ("pbs", [FINISHED, qstat(job_state="F", Exit_status=-20)], ("ended", "Exit_status -20", "", "node_lost")),
        ("pbs", [FINISHED, qstat(job_state="F")], ("ended",)),
        ("pbs", [FINISHED, TIMEOUT], GONE),
        ("pbs", [Reply(153, "", "qstat: Unknown Job Id 1.pbs01")], GONE),
        ("pbs", [said('{"timestamp":1900000000,"pbs_version":"2022.1.1"}')], None),
        ("flux", [flux(state="SCHED")], ("queued",)),
        (
            "flux",
            [flux(state="SCHED", annotations={"sched": {"reason_pending": "no nodes", "t_estimate": START}})],
            ("queued", "no nodes", WHEN),
        ),
        ("flux", [flux(state="CLEANUP")], ("running", "CLEANUP")),
        ("flux", [flux(state="INACTIVE", result="TIMEOUT", returncode=142)], ("ended", "TIMEOUT", "", "walltime")),
        (
            "flux",
            [flux(state="INACTIVE", result="FAILED", exception={"type": "node-failure", "note": "n1 is down"})],
            ("ended", "FAILED: n1 is down", "", "node_lost"),
        ),
        ("flux", [said("")], None),
        *((name, [TIMEOUT], None) for name in ("slurm", "lsf", "pbs", "flux")),
    ],
)  # fmt: skip
def test_status(name, replies, status):
    assert answering(name, *replies).status(JobHandle(name, "1")) == (status and JobStatus(*status))


@pytest.mark.parametrize(("left", "seconds"), [("1:05 L", 3900), ("26:00 L", 93600), ("-", None)])
def test_lsf_drops_the_launch_node_by_its_place(monkeypatch, left, seconds):
    Path("hosts").write_text("lassen710\n" + "lassen9\n" * 40 + "batch3\n" * 40)
    monkeypatch.setenv("LSB_DJOB_HOSTFILE", "hosts")
    monkeypatch.setenv("LSB_JOBID", "4101")
    granted = answering("lsf", bjobs(TIME_LEFT=left)).allocation(launch_node=True)
    assert list(granted.nodes) == ["lassen9", "batch3"]
    assert granted.deadline == (seconds and pytest.approx(time.time() + seconds, abs=30))


def test_pbs_lists_each_node_once_and_needs_no_answer_for_that(monkeypatch):
    Path("hosts").write_text("b.example.org\nb.example.org\na.example.org\n")
    monkeypatch.setenv("PBS_NODEFILE", "hosts")
    monkeypatch.setenv("PBS_JOBID", "5201.pbs01")
    running = qstat(job_state="R", stime="Mon Mar 18 09:00:00 2030", Resource_List={"walltime": "25:30:00"})
    for reply, deadline in ((running, START + 91800), (TIMEOUT, None)):
        granted = answering("pbs", reply, TIMEOUT).allocation(launch_node=False)
        assert (list(granted.nodes), granted.deadline) == (["b.example.org", "a.example.org"], deadline)


def test_flux_grants_parts_of_nodes(monkeypatch):
    monkeypatch.setenv("FLUX_URI", "local:///a/local-0")
    parts = [
        {"rank": "1-2", "children": {"core": "0-1", "gpu": "3"}},
        {"rank": "0", "children": {"core": "0-3"}},
    ]
    resources = said(json.dumps({"version": 1, "execution": {"R_lite": parts, "nodelist": ["n[7,10-11]"]}}))
    granted = answering("flux", resources, said("4294967295"), said("3")).allocation(launch_node=False)
    small = NodeGrant(None, (0, 1), (3,))
    assert granted.nodes == {"n7": NodeGrant(None, (0, 1, 2, 3), ()), "n10": small, "n11": small}
    assert granted.deadline is None


def test_an_instance_from_flux_start_counts_only_if_it_is_the_users_own(monkeypatch):
    monkeypatch.setenv("FLUX_URI", "local:///a/local-0")
    no_job = Reply(1, "", "flux-getattr: jobid: No such file or directory")
    assert answering("flux", no_job, said(str(os.getuid()))).current_job()
    assert not answering("flux", no_job, said(str(os.getuid() + 1))).current_job()


@pytest.mark.parametrize(
    ("name", "job", "hosts"),
    [("lsf", "LSB_JOBID", "LSB_DJOB_HOSTFILE"), ("pbs", "PBS_JOBID", "PBS_NODEFILE")],
)
def test_a_host_file_is_believed_until_the_system_says_that_its_job_has_ended(monkeypatch, name, job, hosts):
    Path("hosts").write_text(f"{socket.gethostname()}.example.org\n")
    monkeypatch.setenv(job, "1")
    monkeypatch.setenv(hosts, "hosts")
    assert answering(name, TIMEOUT).current_job() == "1"
    assert answering(name, Reply(1, "", "Job <1> is not found; Unknown Job Id")).current_job() is None


def test_slurm_does_not_guess_whether_it_is_in_a_job(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setattr("shutil.which", lambda program: program)
    with pytest.raises(BatchError, match="unset SLURM_JOB_ID"):
        answering("slurm", TIMEOUT).current_job()


def test_slurm_finds_its_own_job_among_those_of_an_array(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    record = f"JobId={{}} ArrayJobId=7\n UserId=me({os.getuid()})\n JobState={{}}\n NodeList={socket.gethostname()}\n"
    assert (
        answering("slurm", said(record.format(70, "COMPLETED") + record.format(7, "RUNNING"))).current_job()
        == "7"
    )


@pytest.mark.parametrize(
    ("state", "has_grace"), [("RUNNING", True), ("SIGNALING", True), ("COMPLETING", False)]
)
def test_a_preempted_job_has_grace_until_slurm_ends_it(state, has_grace):
    times = "StartTime=2030-01-01T08:00:00 EndTime=2030-01-01T09:05:00 PreemptTime=2030-01-01T09:00:00"
    job = answering("slurm", said(f"JobId=7 JobState={state} TimeLimit=UNLIMITED {times}")).own_job(0)
    assert (job.ending, job.has_grace) == ("preempted", has_grace)
    assert time.localtime(job.end)[3:5] == (9, 5)


def test_the_users_memory_option_replaces_slurms_default():
    request = JobRequest("slurm", "a", 1)
    assert "#SBATCH --mem=0" in SYSTEMS["slurm"].header(request, Path("log"))
    own = replace(request, directives=("--mem-per-cpu=1G",))
    assert "#SBATCH --mem=0" not in SYSTEMS["slurm"].header(own, Path("log"))


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("n[08-10,7],m1", "n08 n09 n10 n7 m1"),
        ("r[1-2]n[1-2]-ib", "r1n1-ib r1n2-ib r2n1-ib r2n2-ib"),
        ("", ""),
    ],
)
def test_host_lists(text, names):
    assert hostlist.expand(text) == names.split()
