"""Which nodes the core sets aside."""

from ensemble.pilot.core import events
from tests.support.core_driver import FAILURE, Run


def play(run, fails, rounds):
    """Tasks that fail do so at once; the others take ten rounds."""
    for round_ in range(rounds):
        for uid in list(run.running):
            if fails(run.state.tasks[uid]):
                run.end(uid, FAILURE)
            elif round_ % 10 == 9:
                run.end(uid)


def test_a_node_that_fails_everything_does_not_use_up_the_ensemble():
    run = Run([[[1] * 200]], nodes=3)
    play(run, lambda task: task.layout.node_of(0) == "n1", 50)
    assert run.state.counts["FAILED"] <= 20
    assert [notice.split(":")[0] for notice in run.state.notices] == ["Node n1 is set aside"]


def test_it_is_tried_again_later():
    run = Run([[[1] * 200]], nodes=3)
    play(run, lambda task: task.layout.node_of(0) == "n1", 12)
    assert len(run.running) == 4
    actions = run.core.step(run.core.next_timer, [])
    assert [a.layout.node_of(0) for a in actions if isinstance(a, events.StartTask)] == ["n1", "n1"]


def test_a_range_of_bad_tasks_does_not_hold_up_the_run():
    run = Run([[[1] * 200]], nodes=3)
    play(run, lambda task: task.index > 5, 100)
    assert (run.state.state, run.state.counts["DONE"]) == ("FAILED", 6)


def test_tasks_that_fail_now_and_then_blame_no_node():
    run = Run([[[1] * 200]], nodes=3)
    play(run, lambda task: task.index % 3 == 0, 400)
    assert (run.state.state, run.state.notices) == ("FAILED", [])
