"""Which nodes the core sets aside."""

from itertools import count

from ensemble.pilot.core import events
from tests.support.simulator.scripted_run import Run
from tests.support.simulator.workers import FAILURE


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
    assert [notice.message.split(":")[0] for notice in run.state.notices] == ["Node n1 is set aside"]


def test_it_is_tried_again_later():
    run = Run([[[1] * 200]], nodes=3)
    play(run, lambda task: task.layout.node_of(0) == "n1", 12)
    assert len(run.running) == 4
    actions = run.tell(at=run.core.next_timer)
    assert [a.layout.node_of(0) for a in actions if isinstance(a, events.StartTask)] == ["n1", "n1"]


def test_a_range_of_bad_tasks_does_not_hold_up_the_run():
    run = Run([[[1] * 200]], nodes=3)
    play(run, lambda task: task.index > 5, 100)
    assert (run.state.state, run.state.counts["DONE"]) == ("FAILED", 6)


def test_tasks_that_fail_now_and_then_blame_no_node():
    run = Run([[[1] * 200]], nodes=3)
    play(run, lambda task: task.index % 3 == 0, 400)
    assert (run.state.state, run.state.notices) == ("FAILED", [])


def test_a_success_that_readmits_a_node_passes_its_place_to_a_prefetched_task():
    run = Run([[[1] * 200]])

    def step(uid, cause=None, successor=None):
        """Ends a task a millisecond after the last, so that it counts as short."""
        return run.end(uid, cause, successor, at=next(clock))

    def running_on(node):
        tasks = run.state.tasks.items()
        return [uid for uid, task in tasks if task.state == "RUNNING" and task.layout.node_of(0) == node]

    survivor, first = running_on("n0")
    clock = count(run.state.tasks[first].started, 0.001)
    successor = next(a.task for a in step(first) if isinstance(a, events.PrefetchTask))
    for _ in range(8):
        step(running_on("n0")[-1], FAILURE)
    assert running_on("n0") == [survivor] and "n0 is set aside" in str(run.state.notices)
    step(survivor, successor=successor.spec.uid)
    assert run.state.tasks[survivor].state == "DONE"
    assert len(running_on("n0")) == 2 and successor.spec.uid in running_on("n0")
