"""What flux-core 0.88 with Fluxion 0.54 really replied, and what Ensemble makes of it."""

import json
from types import SimpleNamespace

import pytest

from ensemble.batch.base import BatchError, Reply
from ensemble.batch.flux import Flux
from ensemble.model.job import JobHandle
from ensemble.pilot import causes, launcher_errors
from launch_methods.base import Verdict
from launch_methods.registry import METHODS
from tests.support.launch_harness import layout, recipe
from tests.support.product import ROOT

RECORDED = json.loads((ROOT / "tests/support/data/flux-replies.json").read_text())
JOB = JobHandle("flux", "f2AbCdEf")


def answering(*replies):
    """Each is a recorded reply's name, or else the output of a command that succeeds."""
    left = [RECORDED.get(reply, {"status": 0, "stdout": reply}) for reply in reversed(replies)]
    system = Flux()
    system.ask = lambda *_, **__: Reply(
        (one := left.pop())["status"], one.get("stdout", ""), one.get("stderr", "")
    )
    return system


@pytest.mark.parametrize(
    ("name", "phase", "ending"),
    [
        ("jobs-pending", "queued", None),
        ("jobs-running", "running", None),
        ("jobs-completed", "ended", None),
        ("jobs-canceled", "ended", "canceled"),
        ("jobs-canceled-pending", "ended", "canceled"),
        ("jobs-node-lost-head", "ended", "node_lost"),
        ("jobs-node-lost-tail", "ended", None),  # The job went on for a minute.
        ("jobs-unsatisfiable", "ended", "refused"),
        ("jobs-unknown", "ended", None),
    ],
)
def test_a_jobs_state(name, phase, ending):
    status = answering(name).status(JOB)
    assert (status.phase, status.ending) == (phase, ending)


@pytest.mark.parametrize(
    ("name", "nodes"),
    [("resource-R-add-brokers", ["node3", "node4"]), ("resource-R-rank0-excluded", ["node2", "node3"])],
)
def test_brokers_without_resources_are_no_nodes(monkeypatch, name, nodes):
    monkeypatch.setenv("FLUX_URI", "local:///a/local-0")
    none_down = '{"version": 1, "execution": {"R_lite": [], "nodelist": []}}'
    granted = answering(name, "timeleft-none", "3", none_down).allocation(launch_node=False)
    assert (list(granted.nodes), granted.faulted, granted.deadline) == (nodes, {}, None)


def test_several_brokers_on_one_host_are_refused(monkeypatch):
    monkeypatch.setenv("FLUX_URI", "local:///a/local-0")
    with pytest.raises(BatchError, match="several brokers"):
        answering("resource-R-test-hosts").allocation(launch_node=False)


@pytest.mark.parametrize(
    ("name", "verdict", "lost"),
    [
        ("run-sigkill", Verdict(1, 9), set()),
        ("run-segv", Verdict(0, 11), set()),
        ("run-late", Verdict(None, 15), set()),
        ("run-node-failure", None, {"node2"}),
        ("run-unsatisfiable-fluxion", None, set()),
    ],
)
def test_the_last_words_of_flux_run(name, verdict, lost):
    stderr = RECORDED[name]["stderr"]
    assert (METHODS["flux"].verdict(stderr), launcher_errors.failed_nodes(stderr)) == (verdict, lost)


def test_an_abort_of_which_only_flux_speaks():
    ended = {"status": 143, "report": "", "stderr": RECORDED["run-abort-mpich"]["stderr"]}
    task = SimpleNamespace(spec=SimpleNamespace(uid="task.0", recipe=recipe("true")))
    (exited,) = causes.interpret(ended, task, layout(node1=2), METHODS["flux"])
    assert exited.end.cause.kind == "exit"
    assert "MPI_Abort" in exited.end.cause.message
