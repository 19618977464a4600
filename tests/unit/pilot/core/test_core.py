"""The core, driven by events alone."""

from hypothesis import given
from hypothesis import strategies as st

from ensemble.journal.state import SessionState
from ensemble.model.cause import Cause
from ensemble.pilot.core import events
from ensemble.session.messages import Cancel, Update
from tests.support.simulator import specs
from tests.support.simulator.played_session import Simulation
from tests.support.simulator.scripted_run import Run
from tests.support.simulator.workers import FAILURE

CANCEL = Cause("canceled", "asked")


def test_pipelines_run_independently_and_stages_in_order():
    run = Run([[[1, 1], [1]], [[1], [1]]])
    assert run.running == ["0.0.0", "0.0.1", "1.0.0"]
    run.end("0.0.0")
    run.end("1.0.0")
    assert run.running == ["0.0.1", "1.1.0"]
    run.end("0.0.1")
    assert run.running == ["1.1.0", "0.1.0"]


def test_continue_runs_later_stages_after_a_failure():
    run = Run([[[1], [1]]])
    run.end("0.0.0", FAILURE)
    run.end("0.1.0")
    assert (run.state.state, run.state.cause) == ("FAILED", None)


def test_stop_pipeline_skips_only_the_rest_of_that_pipeline():
    run = Run([[[1, 1], [1]], [[1], [1]]], "stop_pipeline")
    run.end("0.0.0", FAILURE)
    while run.running:
        run.end(run.running[0])
    assert run.states() == [
        ("FAILED", "exit"),
        ("DONE", None),
        ("CANCELED", "skipped"),
        *[("DONE", None)] * 2,
    ]


def test_abort_stops_everything_and_waits_for_it():
    run = Run([[[1, 1], [1]], [[4]]], "abort")
    run.end("0.0.0", FAILURE)
    assert (run.stopped, run.state.ended) == (["0.0.1"], None)
    run.end("0.0.1", Cause("signal", "TERM"))
    assert run.states() == [("FAILED", "exit"), ("CANCELED", "canceled"), *[("CANCELED", "skipped")] * 2]
    assert "0.0.0 failed" in run.state.cause.message


def test_work_that_finishes_during_a_cancel_is_kept_but_a_launcher_is_not_believed():
    run = Run([[[1, 2]]])
    run.tell(events.StopRequested(CANCEL))
    run.end("0.0.0")
    run.end("0.0.1")
    assert run.states() == [("DONE", None), ("CANCELED", "canceled")]


def test_a_lost_node_s_tasks_run_again_and_those_that_no_longer_fit_fail():
    run = Run([[[2, 2, 4, 1]]])
    run.tell(events.NodeLost(run.state.tasks["0.0.0"].layout.node_of(0)))
    while run.running:
        run.end(run.running[0])
    assert run.states() == [("DONE", None), ("DONE", None), ("FAILED", "node_lost"), ("DONE", None)]
    assert run.state.tasks["0.0.0"].attempts == 2


def test_a_topic_is_mentioned_once():
    run = Run([[[1]]])
    run.tell(events.Noticed("gpus", "first"), events.Noticed("gpus", "second"))
    assert [notice.message for notice in run.state.notices] == ["first"]


WORKFLOWS = st.lists(
    st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=3), min_size=1, max_size=3),
    min_size=1,
    max_size=3,
)


@given(WORKFLOWS, st.sampled_from(["continue", "stop_pipeline", "abort"]), st.randoms(use_true_random=False))
def test_every_run_ends_with_causes_and_replays_to_the_same_state(workflow, on_failure, random):
    run = Run(workflow, on_failure)
    nodes = ["n0", "n1"]
    while run.state.ended is None:
        assert run.running, "the run would hang"
        roll = random.random()
        if roll > 0.95 and nodes:
            run.tell(events.NodeLost(nodes.pop()))
        elif roll > 0.85:
            run.ask(Cancel("asked", (random.choice(list(run.state.tasks)),)))
        else:
            run.end(random.choice(run.running), FAILURE if roll > 0.7 else None)
    assert not run.running
    for task in run.state.tasks.values():
        assert task.state in ("DONE", "FAILED", "CANCELED")
        assert (task.cause is None) == (task.state == "DONE")
        assert task.attempts <= 3
        earlier = task.stage.pipeline.stages[: task.stage.pipeline.stages.index(task.stage)]
        assert not task.started or all(
            other.ended <= task.started for stage in earlier for other in stage.tasks
        )

    def facts(state):
        return state.state, [(t.state, t.cause, t.layout, t.started, t.ended) for t in state.tasks.values()]

    assert facts(SessionState(run.journal)) == facts(run.state)


def test_a_task_that_is_canceled_while_it_is_being_stopped_is_not_retried():
    run = Run([[[1]]])
    run.tell(events.NodeLost(run.state.tasks["0.0.0"].layout.node_of(0)))
    run.ask(Cancel("asked", ("0.0.0",)))
    run.end("0.0.0", FAILURE)
    assert run.states() == [("CANCELED", "canceled")]


def test_a_job_is_given_back_if_all_that_waits_needs_a_task_that_has_too_little_time():
    leader = specs.task("leader", duration=100)
    follower = specs.task("follower", colocate=leader.uid)
    played = Simulation(specs.bag(leader, follower)).start(walltime=60)
    assert (played.state.ended, played.state.cause.kind) == (played.now, "walltime")


def test_a_task_that_is_canceled_after_it_was_stopped_for_the_job_s_end_stays_canceled():
    run = Run([[[1, 1]]])
    run.tell(events.StopRequested(Cause("walltime", "time is up")))
    run.end("0.0.0", FAILURE)
    run.ask(Cancel("asked", ("0.0.0",)))
    run.end("0.0.1", FAILURE)
    assert run.states() == [("CANCELED", "canceled"), ("FAILED", "walltime")]


def test_a_task_that_is_cut_off_in_a_failed_pipeline_has_a_cause():
    run = Run([[[1]]])
    run.ask(Update(failed={"0": Cause("exit", "another pipeline's callback has spoiled it")}))
    run.tell(events.StopRequested(Cause("walltime", "time is up")))
    run.end("0.0.0", FAILURE)
    assert run.states() == [("FAILED", "walltime")]
