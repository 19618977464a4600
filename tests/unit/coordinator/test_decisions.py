"""What the coordinator does with tasks that jobs hold: cancels, failures, limits, edits, and its own replacement."""

from msgspec.structs import replace

from ensemble.coordinator.core.policy import Policy
from ensemble.journal import records
from ensemble.journal.pools import Pools
from ensemble.journal.reports import Report
from ensemble.journal.state import SessionState
from ensemble.model.cause import Cause
from ensemble.model.task import RunningLimit
from ensemble.pilot.core import events
from ensemble.pilot.core.pooled import PooledCore
from ensemble.pilot.link import copies_for_a_job
from ensemble.scheduler.rules import Rules
from ensemble.session.messages import Cancel, Request
from tests.support.simulator.many_jobs import Grant, ManyJobs, pool
from tests.support.simulator.specs import after, bag, edit_of, node, task
from tests.support.simulator.workers import FAILURE, Fate

TWO_JOBS = Pools((pool("", node(2), 1, max_jobs=2),))


def recorded(session, kind):
    found = []
    session.listeners.append(lambda record: isinstance(record, kind) and found.append(record))
    return found


def test_the_tasks_of_a_job_that_is_cut_off_go_on_elsewhere_at_no_cost_to_their_retries():
    tasks = [task(f"t{i}") for i in range(4)]
    session = ManyJobs(bag(*tasks), TWO_JOBS, lambda _: Fate(100), lambda job: Grant(life=30 * job.number**4))
    state = session.run(1000)
    assert state.state == "DONE"
    repeated = [each for each in state.tasks.values() if each.attempts == 2]
    assert [(each.all_attempts[0].job, each.all_attempts[0].end.cause.kind) for each in repeated] == [
        (1, "preempted")
    ] * 2
    assert all(each.job != 1 and not each.failed_attempts for each in repeated)


def test_what_a_job_reports_after_its_end_does_not_count():
    session = ManyJobs(bag(only := task("t")), TWO_JOBS, lambda _: Fate(100))
    session.run(30)
    session.tell(Report(1, [], records.JobEnded(1030, Cause("node_lost", "lost"), job=1)))
    session.tell(Report(1, [records.TaskEnded(1030, only.uid, "DONE")]))
    state = session.run(200)
    assert (state.state, state.tasks[only.uid].attempts, state.tasks[only.uid].job) == ("DONE", 2, 2)


def test_a_canceled_task_stays_so_although_its_job_dies_before_it_hears_of_that():
    tasks = [task("doomed"), task("other")]
    session = ManyJobs(bag(*tasks), TWO_JOBS, lambda _: Fate(100))
    session.run(30)
    session.tell(Request("a", 1, Cancel("the user asked", (tasks[0].uid,))))
    session.tell(Report(1, [], records.JobEnded(1030, Cause("node_lost", "lost"), job=1)))
    state = session.run(300)
    assert [(each.state, each.attempts) for each in state.tasks.values()] == [("CANCELED", 1), ("DONE", 2)]


def test_max_running_holds_across_jobs_and_coordinators():
    limited = [task(f"t{i}", limit=RunningLimit("entry", 3)) for i in range(20)]
    session, most = ManyJobs(bag(*limited, task("other")), TWO_JOBS), []
    session.listeners.append(
        lambda _: most.append(sum(bool(t.holder and t.spec.limit) for t in session.state.tasks.values()))
    )
    while session.run(7).ended is None:
        session.hand_over()
    assert (session.state.state, max(most)) == ("DONE", 3)


def test_a_failure_that_aborts_ends_all_jobs_before_the_session_also_under_a_new_coordinator():
    tasks = [task("bad"), *(task(f"t{i}") for i in range(5))]
    session = ManyJobs(
        bag(*tasks),
        TWO_JOBS,
        lambda each: Fate(5, FAILURE) if each.spec.name == "bad" else Fate(1000),
        policy=Policy("abort"),
    )
    while session.run(0.6).ended is None:
        session.hand_over()
    state = session.state
    assert (state.state, state.cause.kind, len(state.jobs), state.live_jobs) == ("FAILED", "skipped", 2, [])
    assert "bad failed" in state.cause.message
    assert state.ended < 1030


def test_an_edit_waits_for_its_stale_task_and_has_one_job_move_the_result_before_any_start():
    first, kept = task("first"), task("kept")
    second = task("second", after=after(first))
    [pipeline] = pipelines = bag(first, second, kept)
    session = ManyJobs(pipelines, TWO_JOBS, lambda each: Fate(5 if each.spec.name == "first" else 100))
    session.run(40)
    assert [each.state for each in session.state.tasks.values()] == ["DONE", "RUNNING", "RUNNING"]
    edited = [replace(pipeline, stages=(replace(pipeline.stages[0], tasks=(first, second, kept)),))]
    session.tell(Request("a", 1, edit_of(session.state, edited, rerun={first.uid}).message()))
    kinds = records.TasksReturned | records.WorkflowRevised | records.MovesAssigned | records.TasksAssigned
    seen = recorded(session, kinds)
    session.run(10)
    assert [type(each) for each in seen] == [
        records.TasksReturned,
        records.WorkflowRevised,
        records.MovesAssigned,
    ]
    assert seen[0].uids == (second.uid,)
    session.tell(Report(seen[2].job, [records.MovedAside(1050, seen[2].count)]))
    state = session.run(300)
    assert state.state == "DONE"
    assert [(each.revision, each.attempts) for each in state.tasks.values()] == [(1, 1), (1, 1), (0, 1)]


def test_a_task_starts_although_the_one_whose_start_it_awaited_is_returned():
    wide = task("wide", cores=2)
    follower = task("follower", colocate=wide.uid)
    opening = [records.JobRequested(0, 1, "jobs/1"), records.PilotStarted(0, "own")]
    [pipeline] = bag(follower, wide)
    uids = follower.uid, wide.uid
    given = [records.StageOpened(0, pipeline.uid), records.TasksAssigned(0, uids, job=1)]
    session = SessionState([records.PipelineAdded(0, pipeline), *opening, *given])
    core = PooledCore(SessionState(opening), Policy())
    core.step(
        1, [events.NodesJoined({"n": node(1)}, Rules()), events.TasksGiven(copies_for_a_job(session, uids))]
    )
    assert list(core.state.tasks) == [follower.uid]
    core.step(core.next_timer, [])
    assert core.state.tasks[follower.uid].state == "RUNNING"
