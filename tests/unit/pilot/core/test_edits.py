"""Edits that meet the rest of the core: timers, pauses, colocation, staging, submits and the ends of jobs."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from ensemble.client import resume
from ensemble.client.incremental import live
from ensemble.exceptions import Refused
from ensemble.journal import records
from ensemble.journal.queries import ended_early, has_work
from ensemble.model.cause import Cause
from ensemble.model.task import FilePlace, Transfer
from ensemble.pilot.core import events
from ensemble.session import replaced
from ensemble.session.messages import Request, Submit, Update
from ensemble.session.work_requests import submitted
from launch_methods.recipe import Program, Recipe
from tests.support.simulator.played_session import Simulation
from tests.support.simulator.specs import after, bag, edit_of, node, pipeline, stage, task
from tests.support.simulator.workers import ENDLESS, FAILURE, Fate

COPY = (Transfer("copy", FilePlace("origin", "a"), FilePlace("task", "a")),)
MENDED = Recipe((Program("./mended"),))


def endless(*tasks, **options):
    return Simulation(bag(*tasks), lambda _: ENDLESS).start(**options)


def edit(played, *tasks, **wishes):
    """Returns the request that leaves these tasks in the first stage of a session."""
    first = next(played.state.pipeline_specs())
    pipelines = [replace(first, stages=(replace(first.stages[0], tasks=tasks),))]
    return edit_of(played.state, pipelines, **wishes).message()


def send(played, message, sender="user"):
    return played.tell(Request(sender, played.state.answered.get(sender, 0) + 1, message)).run(0)


def end(played, spec, cause=None):
    played.workers.end(played.workers.running[spec.uid], Fate(cause=cause))
    return played.tell()


@pytest.mark.parametrize("limit", ["timeout", "stall_timeout"])
def test_a_rerun_has_its_own_time_limit(limit):
    played = endless(a := task("a", **{limit: 60})).run(1)
    send(played, edit(played, replace(a, recipe=MENDED, **{limit: 600}))).run(590)
    assert (played.named("a").state, played.named("a").revision) == ("RUNNING", 1)
    assert played.run(20).named("a").state == "FAILED"


def test_a_lower_stall_timeout_waits_for_the_next_attempt_since_the_worker_reports_as_before():
    played = endless(a := task("a", stall_timeout=200))
    send(played, edit(played, replace(a, stall_timeout=10))).run(170).tell(events.TaskActive(a.uid))
    assert played.run(50).named("a").state == "RUNNING"


def test_a_rerun_has_not_had_the_checkpoint_signal_of_the_attempt_that_it_replaces():
    recipe = Recipe((Program("x"),), checkpoint_signal="USR1", checkpoint_before=50)
    played = endless(a := replace(task("a"), recipe=recipe), walltime=100).run(60)
    played.tell(events.DeadlineMoved(played.now + 1000))
    send(played, edit(played, a, rerun={a.uid}))
    assert end(played, a, FAILURE).named("a").cause == FAILURE


def test_a_stopped_launcher_is_not_believed_although_an_edit_has_left_its_task_one_rank():
    played = endless(a := task("a", ranks=8))
    send(played, edit(played, replace(a, shape=task("a").shape)))
    played.tell(events.NodeLost("n1"))
    played.workers.end(played.workers.running[a.uid], Fate())
    assert played.tell().named("a").all_attempts[0].end.cause.kind == "node_lost"


def test_an_edit_does_not_cut_a_pause_short():
    played = end(endless(a := task("a", retries=1, retry_pause=30)), a, FAILURE)
    send(played, edit(played, a, task("new")))
    assert played.run(29).named("a").attempts == 1
    assert played.run(2).named("a").attempts == 2


def test_tasks_that_await_the_first_of_their_label_start_once_after_an_edit():
    tasks = wide, *_ = task("wide", cores=4), task("first", colocate="x"), task("second", colocate="x")
    played = endless(*tasks, nodes=1)
    send(played, edit(played, *tasks, task("new")))
    assert len(end(played, wide).workers.running) == 3


def test_a_label_keeps_its_node_through_an_edit():
    tasks = wide, first = task("wide", cores=4), task("first", colocate="x")
    played = endless(*tasks, stays := task("stays"), nodes=3)
    end(played, wide)
    send(played, edit(played, *tasks, stays, task("second", cores=4, colocate="x")))
    assert played.named("second").state == "WAITING"
    end(end(played, first), stays)
    assert played.named("second").layout.node_of(0) == played.named("first").layout.node_of(0)


def test_no_new_task_starts_before_its_edit_is_committed():
    played = endless(a := task("a"))
    actions = played.core.step(played.now, [Request("user", 1, edit(played, a, task("new")))])
    assert [each for each in actions if not isinstance(each, records.AnyRecord)] == [events.MoveAside(0)]


def test_an_edit_is_refused_if_a_task_that_was_submitted_since_has_used_a_result_that_it_replaces():
    tasks = a, b = task("a"), task("b")
    played = end(endless(*tasks), a)
    message = edit(played, replace(a, recipe=MENDED), b)
    send(played, Submit((task("reader", after=after(a)),)), "other")
    assert send(played, message).state.revisions == 0
    send(played, edit(played, replace(a, recipe=MENDED), b))
    assert (played.named("reader").state, played.named("reader").revision) == ("PENDING", 1)


def test_a_task_that_was_submitted_after_one_that_was_cut_off_runs_again_when_that_goes_on():
    played = endless(a := task("a")).stop()
    played.record(records.SessionResumed(played.now, automatic=True, only_new=True)).submit()
    played.record(*submitted(played.state, Submit((task("reader", after=after(a)),)), played.now)[0])
    reader = played.start().named("reader")
    assert end(played, reader.spec).state.ended and reader.state == "DONE"
    assert list(edit(played, a).revision.reruns.values()) == [(reader.spec.uid,)]


def test_other_submits_do_not_keep_an_edit_out():
    played = endless(a := task("a"))
    message = edit(played, replace(a, recipe=MENDED))
    send(played, Submit((task("apart"), task("reader", after=after(a)))), "other")
    assert send(played, message).state.revisions == 1
    assert end(played, a).named("reader").state == "RUNNING"


def test_an_edit_is_refused_if_a_script_has_since_removed_a_task_that_it_counts_on():
    made = pipeline("p", stage("first", task("a")), stage("second", task("b")))
    played = Simulation([made], lambda _: ENDLESS).start()
    message = edit_of(played.state, [made, *bag(task("new"))]).message()
    send(played, Update(revised={made.uid: ()}), "script")
    assert send(played, message).state.revisions == 0


def test_a_stage_that_moves_behind_a_later_one_runs_again_after_it():
    made = pipeline(
        "p", stage("first", a := task("a")), stage("second", b := task("b")), stage("third", c := task("c"))
    )
    played = end(Simulation([made], lambda _: ENDLESS).start(), a)
    first, second, third = made.stages
    change = edit_of(played.state, [replace(made, stages=(second, first, third))])
    assert list(change.difference.revision.reruns.values()) == [(a.uid,), (c.uid,)]
    assert list(end(send(played, change.message()), b).workers.running) == [a.uid]


@pytest.mark.parametrize("how", ["its staging is cut off", "its start is lost"])
def test_a_sandbox_is_moved_aside_although_no_record_says_that_its_task_has_begun(how):
    inputs = COPY if "staging" in how else ()
    tasks = task("begun", inputs=inputs), task("not begun", inputs=inputs)
    played = Simulation(bag(*tasks)).start(nodes=0)
    session, state = played.session, played.state
    Path(played.named("begun").sandbox(str(session.shared))).mkdir()
    if not inputs:
        played.record(*ended_early(state, played.now, Cause("pilot", "it has died"), 0))
    played.record(*edit(played, *(replace(each, recipe=MENDED) for each in tasks)).records_at(played.now))
    replaced.carry_out(session, replaced.moves_due(session, state))
    assert not any(session.shared.iterdir())
    assert [each.task.spec.name for each in replaced.not_cleaned(session, state)] == ["begun"]


def test_a_task_that_comes_back_under_its_uid_is_staged_and_logged_anew():
    tasks = a, b = task("a"), task("b")
    played = end(endless(*tasks), a)
    gone = played.named("a")
    back = send(send(played, edit(played, b)), edit(played, a, b)).named("a")
    assert back.fresh_starts != gone.fresh_starts and back.log_name != gone.log_name


def test_a_task_that_could_only_be_skipped_does_not_get_done_for_want_of_a_job():
    played = endless(a := task("a"), b := task("b", after=after(a))).stop()
    message = edit(played, a, b, keep={a.uid}, only={b.uid})
    changes = resume.Changes(later=message.records_at(played.now))
    trial = resume.trial_state(played.session, changes.records(played.now))
    assert not has_work(trial, "stop_pipeline")
    played.record(*resume.records_without_job(played.state, changes, trial, played.now))
    assert (played.named("b").cause.kind, played.state.state) == ("skipped", "FAILED")


def test_a_live_job_refuses_other_services():
    played = Simulation(made := bag(task("a"))).start(topology=node())
    services = replace(pipeline("services", stage("all", task("server"))), services=True)
    change = SimpleNamespace(difference=edit_of(played.state, [*made, services]).difference)
    with pytest.raises(Refused, match="the services have changed"):
        live.check(played.session, change)
