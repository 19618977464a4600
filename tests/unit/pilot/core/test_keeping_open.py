"""A job that is kept open, and the tasks that are submitted to it."""

import pytest

from ensemble.coordinator.core.policy import Policy
from ensemble.journal.records import JobRequested, PilotStarted, PipelineAdded
from ensemble.journal.state import SessionState
from ensemble.model.attempt import AttemptEnd
from ensemble.model.cause import Cause
from ensemble.model.states import CANCELED, DONE, FAILED, RUNNING
from ensemble.pilot.core import events
from ensemble.pilot.core.decisions import PilotCore
from ensemble.scheduler.rules import Rules
from ensemble.session.messages import Cancel, Request, Submit
from tests.support.simulator.specs import bag, node, task

FAILURE = AttemptEnd(cause=Cause("exit", "it failed"))
SUBMIT = Request("user", 1, Submit((task("more"),)))


def started(*tasks):
    """Returns a core with two cores, which waits 10 s for work."""
    journal = [PipelineAdded(0, bag(*tasks)[0]), JobRequested(0, 1, "jobs/1"), PilotStarted(0, "head")]
    core = PilotCore(SessionState(journal), Policy("abort", idle_seconds=10, keeps_open=True))
    core.step(0, [events.NodesJoined({"n": node(cores=2)}, Rules()), events.ClientGone()])
    return core


def test_a_failure_that_aborts_ends_the_tasks_and_the_job_waits_anew_after_more_work():
    bad, beside, waiting = task("bad"), task("beside"), task("waiting", ranks=2)
    core = started(bad, beside)
    core.step(0, [Request("other", 1, Submit((waiting,)))])
    assert events.StopTask(beside.uid) in core.step(1, [events.TaskExited(bad.uid, FAILURE)])
    core.step(2, [events.TaskExited(beside.uid, FAILURE)])
    state = core.state
    assert [each.state for each in state.tasks.values()] == [FAILED, CANCELED, CANCELED]
    assert state.idle_until == 12

    core.step(11, [SUBMIT])
    core.step(13, [])
    assert (state.tasks["submitted.000001"].state, state.idle_until) == (RUNNING, None)
    core.step(14, [events.TaskExited("submitted.000001", AttemptEnd())])
    core.step(23, [])
    assert state.ended is None
    core.step(24, [])
    assert (state.state, state.cause) == (FAILED, None)


@pytest.mark.parametrize(
    "stop",
    [Request("user", 1, Cancel("the user asked")), events.StopRequested(Cause("walltime", "time is up"))],
)
@pytest.mark.parametrize(("end", "outcome"), [(AttemptEnd(), DONE), (FAILURE, FAILED)])
def test_the_end_of_an_idle_job_leaves_the_session_as_its_tasks_have_ended(stop, end, outcome):
    core = started(first := task("first", ranks=2), second := task("second", ranks=2))
    core.step(1, [events.TaskExited(first.uid, end)])
    core.step(2, [events.TaskExited(second.uid, end)])
    core.step(3, [stop])
    assert (core.state.state, core.state.cause) == (outcome, None)


def test_a_pilot_that_is_ending_leaves_a_submit_to_its_sender():
    core = started(task("running"))
    core.step(1, [events.StopRequested(Cause("walltime", "time is up")), SUBMIT])
    assert (core.state.answered, len(core.state.tasks)) == ({}, 1)
