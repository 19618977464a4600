"""What is read from the recorded replies of a real OpenPBS."""

import json

import pytest

from ensemble.batch.base import BatchError, Reply
from ensemble.batch.pbs import Pbs
from ensemble.model.job import JobHandle
from tests.support.product import ROOT

RECORDED = json.loads((ROOT / "tests/support/data/openpbs-replies.json").read_text())
JOB = JobHandle("pbs", "10.login")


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
