"""A task's states and attempts, as the records add them up."""

import json

import pytest

from ensemble.journal import format1, records
from ensemble.journal.state import SessionState
from ensemble.model.attempt import AttemptEnd, Usage
from ensemble.model.cause import Cause
from ensemble.model.shape import RankShape, Shape
from ensemble.model.states import CANCELED, DONE, FAILED, RUNNING, WAITING, IllegalTransition
from ensemble.model.task import PipelineSpec, StageSpec, TaskSpec
from launch_methods.layout import Layout
from launch_methods.recipe import Program, Recipe
from tests.support.simulator.scripted_run import Run

FAILURE = AttemptEnd(1, Cause("exit", "it failed"))
SUCCESS = AttemptEnd(0, usage=Usage(1, 2))
SPEC = TaskSpec("t", Shape((RankShape(),)), Recipe((Program("x"),)))
START = records.TaskStarted(2, "t", Layout(()))


def state_after(*later):
    state = Run([[[1]]]).state
    added = records.PipelineAdded(0, PipelineSpec("p", (StageSpec("s", (SPEC,)),)))
    for record in (added, records.StageOpened(1, "p"), *later):
        state.apply(record)
    return state


def attempts(state: SessionState):
    return [(a.number, a.state, a.started, a.ended, a.end) for a in state.tasks["t"].all_attempts]


@pytest.mark.parametrize(
    "history",
    [
        [START, START],
        [START, records.TaskEnded(3, "t", DONE), records.TaskEnded(3, "t", DONE)],
        [START, records.TaskEnded(3, "t", DONE), START],
        [START, records.TaskEnded(3, "t", WAITING)],
        [records.TaskRetried(3, "t", FAILURE)],
        [records.SessionEnded(3, DONE), records.SessionEnded(3, DONE)],
    ],
)
def test_a_record_that_cannot_follow_is_refused(history):
    state = state_after(*history[:-1])
    with pytest.raises(IllegalTransition):
        state.apply(history[-1])


def test_a_tasks_only_attempt_takes_no_object_of_its_own():
    state = state_after(START)
    assert attempts(state) == [(1, RUNNING, 2, None, AttemptEnd())]
    state.apply(records.TaskEnded(5, "t", DONE, SUCCESS))
    assert attempts(state) == [(1, DONE, 2, 5, SUCCESS)]
    assert state.tasks["t"].closed_attempts == ()


def test_an_attempt_keeps_its_own_end_when_the_task_is_canceled_later():
    canceled = records.TaskEnded(9, "t", CANCELED, AttemptEnd(cause=Cause("canceled", "asked")))
    state = state_after(START, records.TaskRetried(3, "t", FAILURE), canceled)
    assert attempts(state) == [(1, FAILED, 2, 3, FAILURE)]


def test_an_attempt_ends_with_its_command_and_fails_with_its_outputs():
    lost = AttemptEnd(0, Cause("staging", "no such file"))
    state = state_after(START, records.OutputsDue(3, "t", SUCCESS), records.TaskEnded(9, "t", FAILED, lost))
    assert attempts(state) == [(1, FAILED, 2, 3, lost)]


def test_a_repaired_task_keeps_its_attempts_with_what_they_asked_for():
    larger = TaskSpec("t", Shape((RankShape(2),)), SPEC.recipe)
    state = state_after(START, records.TaskEnded(1, "t", FAILED, FAILURE), records.TaskRevised(7, larger))
    assert attempts(state) == [(1, FAILED, 2, 2, FAILURE)], "the clock had stepped back"
    assert state.tasks["t"].all_attempts[0].shape == SPEC.shape


def test_format_1_has_an_attempts_end_in_the_record_and_a_lost_node_in_a_notice():
    ended = b'{"record":"TaskEnded","time":3,"uid":"t","state":"DONE","exit_code":0,"usage":[1,2]}'
    assert format1.decode(ended) == records.TaskEnded(3, "t", DONE, SUCCESS)
    lost = b'{"record":"Notice","time":3,"message":"Node n2 was lost; the run goes on without it."}'
    assert format1.decode(lost) == records.NodeLost(3, "n2")


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (
            "the pilot died (exit status 1). The end of /s/pilot.log:\n    a\n    b",
            "the pilot died (exit status 1)",
        ),
        (
            "the pilot could not start: no worker. The end of /s/pilot.log:",
            "the pilot could not start: no worker",
        ),
        ("the callback of p/s raised KeyError\nTraceback:\n  a", "the callback of p/s raised KeyError"),
        ("it failed. Try again", "it failed. Try again"),
    ],
)
def test_a_format_1_cause_comes_in_parts_that_give_its_text_again(stored, message):
    for fields in (
        {"record": "PipelineEnded", "pipeline": "p"},
        {"record": "SessionEnded", "state": "FAILED"},
    ):
        record = format1.decode(
            json.dumps({**fields, "time": 1, "cause": {"kind": "pilot", "message": stored}}).encode()
        )
        assert (record.cause.message, record.cause.full_message) == (message, stored)
