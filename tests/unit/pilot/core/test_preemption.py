"""What the core does in the grace time of a preemption."""

import pytest

from ensemble.model.cause import Cause
from ensemble.pilot.core import events
from ensemble.pilot.signals import PREEMPTED, WALLTIME
from ensemble.readiness.timing import retries_used
from tests.support.simulator.scripted_run import Run

NOTICE = events.Preempted(PREEMPTED)


def preempted(workflow):
    run = Run(workflow, nodes=1)
    run.tell(NOTICE)
    return run


def test_tasks_go_on_none_starts_and_the_job_ends_with_the_last():
    run = preempted([[[1, 1, 1]]])
    run.end("0.0.0")
    assert run.running == ["0.0.1"] and not run.stopped
    run.end("0.0.1", Cause("exit", "it exited with status 3"))
    assert run.states() == [("DONE", None), ("CANCELED", "preempted"), ("CANCELED", "preempted")]
    assert run.state.jobs[0].cause == PREEMPTED
    saver = run.state.tasks["0.0.1"]
    assert len(saver.failed_attempts) == 1 and retries_used(saver) == 0


def test_a_session_whose_work_ends_in_the_grace_time_is_done():
    run = preempted([[[1]]])
    run.end("0.0.0")
    assert run.state.state == "DONE" and run.state.pipelines["0"].ended is not None


@pytest.mark.parametrize(
    ("stop", "kind"),
    [
        (WALLTIME, "preempted"),
        (Cause("node_lost", "all"), "preempted"),
        (Cause("canceled", "by you"), "canceled"),
    ],
)
def test_only_a_cancellation_changes_the_jobs_cause(stop, kind):
    run = preempted([[[1]]])
    run.tell(events.StopRequested(stop))
    assert list(run.stopped) == ["0.0.0"]
    run.end("0.0.0", Cause("signal", "it was told to stop"))
    assert run.state.jobs[0].cause.kind == kind
