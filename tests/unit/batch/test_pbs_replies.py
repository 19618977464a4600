"""What is read from the recorded replies of a real OpenPBS, and whether the PBS under test replies alike."""

import json
import subprocess
from pathlib import Path

import pytest

from ensemble.batch.base import BatchError, Reply
from ensemble.batch.pbs import Pbs
from ensemble.model.job import Job
from tests.support.product import ROOT
from tests.support.waiting import wait_for

RECORDED = json.loads((ROOT / "tests/support/data/openpbs-replies.json").read_text())
JOB = Job("pbs", "10.login")


def answering(*names):
    left = [RECORDED[name] for name in reversed(names)]
    system = Pbs()
    system.ask = lambda *_, **__: Reply(
        (one := left.pop())["status"], one.get("stdout", ""), one.get("stderr", "")
    )
    return system


@pytest.mark.parametrize(
    ("names", "phase", "ending"),
    [
        (["qstat-queued"], "queued", None),
        (["qstat-held"], "queued", None),
        (["qstat-odd-variables"], "queued", None),
        (["qstat-odd-variables-v23"], "queued", None),
        (["qstat-running"], "running", None),
        (["qstat-exiting"], "running", "canceled"),
        (["qstat-finished", "qstat-x-deleted-while-queued"], "ended", "canceled"),
        (["qstat-finished", "qstat-x-deleted-while-running"], "ended", "canceled"),
        (["qstat-finished", "qstat-x-walltime"], "ended", "walltime"),
        (["qstat-finished", "qstat-x-no-history"], "ended", None),
        (["qstat-finished-no-history"], "ended", None),
        (["qstat-unknown"], "ended", None),
    ],
)
def test_status(names, phase, ending):
    status = answering(*names).status(JOB)
    assert (status.phase, status.ending) == (phase, ending)


def test_a_backslash_in_the_sessions_path_is_printed_as_it_is():
    text = RECORDED["qstat-running"]["stdout"].replace("/home/user/p", "/home/back\\slash")
    system = Pbs()
    system.ask = lambda *_, **__: Reply(0, text, "")
    assert system.status(JOB).phase == "running"


def test_a_server_that_is_down_is_no_news_and_a_job_that_is_gone_is_no_error():
    assert answering("qstat-server-down").status(JOB) is None
    with pytest.raises(BatchError, match="cannot connect"):
        answering("qstat-server-down").cancel(JOB)
    for name in ("qdel-finished", "qdel-twice", "qdel-unknown"):
        answering(name).cancel(JOB)


def test_the_pbs_under_test_fails_as_the_recorded_one_did(site):
    pbs = site("anl.polaris")
    pbs.switch("hold")

    def ask(*argv):
        return subprocess.run(argv, capture_output=True, text=True, check=False)

    def submit(option):
        Path("j.sh").write_text(f"#PBS -A ABC123 -l walltime=5:00,filesystems=home\n#PBS {option}\n")
        return ask("qsub", "j.sh")

    job = submit("-q debug").stdout.strip()
    unknown = f"999{job}"
    ask("qdel", job)
    wait_for(lambda: not pbs.live(), "the job to end")
    replies = {
        "qsub-bad-queue": submit("-q nope"),
        "qdel-finished": ask("qdel", job),
        "qdel-unknown": ask("qdel", unknown),
        "qstat-finished": ask("qstat", "-f", "-F", "json", job),
        "qstat-unknown": ask("qstat", "-f", "-F", "json", unknown),
    }
    site("anl.polaris", history=False)
    replies["qstat-x-no-history"] = ask("qstat", "-x", "-f", "-F", "json", job)
    for name, done in replies.items():
        recorded = RECORDED[name]
        words = done.stderr.replace(unknown, job).replace(job, recorded["command"].split()[-1])
        assert (done.returncode, words) == (recorded["status"], recorded["stderr"]), name
        assert ('"pbs_version"' in done.stdout) == ("stdout" in recorded), name
