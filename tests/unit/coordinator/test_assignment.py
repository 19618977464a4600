"""Which job gets which ready task."""

import pytest
from msgspec.structs import replace

from ensemble.coordinator.core.ready_tasks import class_of
from ensemble.journal import records
from ensemble.model.attempt import AttemptEnd
from ensemble.model.task import FilePlace, Transfer
from ensemble.scheduler.rules import Rules
from tests.support.assignment_bench import Bench, with_priority
from tests.support.simulator.specs import node, task
from tests.support.simulator.workers import FAILURE

GPU_NODE = node(cores=4, gpus=2)


@pytest.fixture
def bench():
    return Bench()


def counts(given):
    return {job: len(names) for job, names in given.items()}


def test_a_job_gets_what_it_can_start_and_more_as_long_tasks_end(bench):
    bench.job()
    bench.many("t", 10)
    assert bench.run() == {1: ["t0", "t1", "t2", "t3"]}
    assert bench.step(3600) == {}
    bench.end("t1", "t2")
    assert bench.step() == {1: ["t4", "t5"]}


def test_tasks_go_by_priority_then_way_then_arrival(bench):
    bench.job()
    bench.add(task("old"), task("young", cores=1, memory_mb=1), task("left"))
    bench.add(task("far"), way=50)
    bench.add(with_priority(task("urgent"), 1))
    assert bench.step() == {1: ["urgent", "far", "old", "young"]}


@pytest.mark.parametrize(
    ("job", "fields", "at_once"),
    [
        ({"nodes": 3}, {"cores": 3}, 3),
        ({"node": GPU_NODE}, {"gpus": 1}, 2),
        ({"node": node(8, gpus=1)}, {"gpus": 0.25}, 4),
        ({"node": node(memory_mb=1000)}, {"memory_mb": 400}, 2),
        ({"nodes": 9, "rules": Rules(max_launches=5)}, {"ranks": 2}, 5),
        ({"node": node(threads=2), "rules": Rules(share_cores=True)}, {"cores": 0}, 8),
        ({"nodes": 7, "node": node(cores=3)}, {}, 21),
    ],
)
def test_the_scarcest_resource_limits_a_job(bench, job, fields, at_once):
    bench.job(**job)
    bench.many("t", 30, **fields)
    assert counts(bench.step()) == {1: at_once}


def test_a_task_goes_to_its_pool_or_to_a_joined_job_without_one(bench):
    bench.job(pool="b")
    bench.job(pool="b", joined=True)
    bench.many("t", 12, pool="a")
    assert bench.step() == {}
    bench.job(pool="a")
    bench.job(pool="a", joined=True)
    bench.job(joined=True)
    assert counts(bench.step()) == {3: 4, 4: 4, 5: 4}


def test_tasks_that_fit_anywhere_leave_room_for_those_that_do_not(bench):
    bench.job(nodes=2)
    bench.job()
    bench.add(task("small", cores=4), task("wide", ranks=8))
    assert bench.step() == {1: ["wide"], 2: ["small"]}


def test_gpu_nodes_go_to_gpu_tasks_first_and_their_other_cores_to_the_rest(bench):
    bench.job(node=GPU_NODE)
    bench.job()
    bench.many("c", 10)
    bench.many("g", 2, gpus=1)
    assert bench.step() == {1: ["c4", "c5", "g0", "g1"], 2: ["c0", "c1", "c2", "c3"]}


def test_priority_counts_for_more_than_keeping_gpu_nodes(bench):
    bench.job(node=GPU_NODE)
    bench.job()
    bench.add(*(with_priority(task(f"c{i}", cores=4), 1) for i in range(2)), task("g", gpus=1))
    assert bench.step() == {1: ["c1"], 2: ["c0"]}


def test_a_job_that_is_closing_or_suspended_gets_nothing(bench):
    closing, suspended = bench.job(), bench.job()
    bench.state.apply(records.JobClosing(0, "idle", job=closing.number))
    bench.report(suspended, records.JobSuspended(0, job=2))
    bench.add(task("t"))
    assert bench.step() == {}
    bench.report(suspended, records.JobContinued(0, job=2))
    assert bench.step() == {2: ["t"]}


@pytest.mark.parametrize(
    "record",
    [
        records.NodeLost(0, "n0", job=1),
        records.NodesReleased(0, ("n1",), job=1),
        records.JobShrinking(0, 2, job=1),
    ],
)
def test_only_the_nodes_that_a_job_keeps_count(bench, record):
    bench.job(nodes=3)
    bench.add(task("first"))
    bench.run()
    bench.state.apply(record)
    bench.add(task("wide", ranks=12))
    bench.many("t", 20)
    assert bench.step() == {1: [f"t{i}" for i in range(7)]}


def test_a_shape_that_a_job_returns_as_unfit_goes_to_another(bench):
    bench.job()
    bench.add(task("t", cores=4))
    bench.step()
    bench.give_back("t", unfit=True)
    assert bench.step() == {}
    bench.job()
    assert bench.step() == {2: ["t"]}


def test_the_first_overtaken_task_of_each_shape_goes_along(bench):
    bench.job()
    bench.add(
        task("first"), task("wide", cores=4), task("wide too", cores=4), task("wider", ranks=4), task("small")
    )
    assert bench.step() == {1: ["first", "wide", "wider", "small"]}
    bench.add(task("later"))
    assert bench.step() == {1: ["later"]}


def test_an_overtaken_task_goes_to_a_job_with_room_if_there_is_one(bench):
    bench.job()
    bench.add(task("first"))
    bench.run()
    bench.job()
    bench.add(task("wide", cores=4), task("small"))
    assert bench.step() == {1: ["small"], 2: ["wide"]}


def test_small_tasks_fill_the_gaps_in_which_a_held_one_has_not_started(bench):
    bench.job(nodes=2)
    bench.add(task("a", cores=3), task("b", cores=3))
    bench.many("pair", 3, cores=2)
    bench.many("one", 5)
    assert bench.step() == {1: ["a", "b", "pair0"]}
    bench.start("a", "b")
    assert bench.step(10) == {1: ["pair1", "one0", "one1"]}
    bench.start("one0", "one1")
    assert bench.step(1000) == {}


def held_after_waves(bench, seconds, trip, waves=8):
    """Returns how many tasks a job of four cores holds, once so many rounds of them have run for so long."""
    job = bench.job()
    bench.many("t", 2000)
    for _ in range(waves):
        bench.step()
        bench.step(trip)
        names = [each.spec.name for each in bench.assignment.held_by(job)]
        for first in range(0, min(len(names), 4 * max(1, int(trip / seconds))), 4):
            bench.start(*names[first : first + 4])
            bench.context.now += seconds
            bench.end(*names[first : first + 4])
    bench.step()
    return len(bench.assignment.held_by(job))


@pytest.mark.parametrize(
    ("seconds", "trip", "least", "most"),
    [(3600, 1, 4, 4), (30, 1, 5, 5), (0.02, 1, 200, 1000), (1, 0.3, 5, 12), (1, 20, 80, 400)],
)
def test_the_backlog_follows_the_turnover_and_the_round_trip(bench, seconds, trip, least, most):
    assert least <= held_after_waves(bench, seconds, trip) <= most


def stalled_pair(bench):
    """Leaves a task waiting in job 1, for which there is room only by sums."""
    bench.job(nodes=2)
    bench.add(task("a", cores=3), task("b", cores=3), task("pair", cores=2))
    bench.step()
    bench.start("a", "b")


def test_a_task_that_waits_is_recalled_once_and_only_for_an_idle_job(bench):
    stalled_pair(bench)
    bench.step(100)
    assert bench.recalled == {}
    bench.job()
    bench.step()
    assert bench.recalled == {1: ["pair"]}
    bench.step(100)
    assert bench.recalled == {}
    bench.give_back("pair")
    assert bench.step() == {2: ["pair"]}


def test_no_more_is_recalled_than_the_idle_job_can_start(bench):
    bench.job(nodes=5)
    bench.many("t", 20)
    bench.step()
    bench.job()
    bench.step(0.5)
    assert bench.recalled == {}
    bench.step(10)
    assert counts(bench.recalled) == {1: 4}
    bench.step(1)
    assert bench.recalled == {}


def test_a_task_that_starts_nowhere_is_moved_ever_more_rarely(bench):
    bench.job()
    bench.job()
    bench.add(task("t"))
    moves = 0
    for _ in range(1000):
        bench.step(5)
        if bench.recalled:
            moves += 1
            bench.give_back("t")
    assert 5 <= moves <= 10


def test_a_returned_task_keeps_its_turn(bench):
    bench.job()
    bench.many("t", 3, cores=4)
    bench.step()
    bench.give_back("t0")
    assert bench.step() == {1: ["t0"]}


@pytest.mark.parametrize("clock", [-5000, 0, 5000])
def test_a_task_needs_its_time_by_the_clock_of_the_job(bench, clock):
    bench.context.now = 10_000
    bench.job(seconds=1000, clock=clock)
    bench.step()
    warned = task("warned")
    warned = replace(warned, recipe=replace(warned.recipe, checkpoint_signal="USR1", checkpoint_before=950))
    bench.add(task("long", duration=901), warned, task("short", duration=899))
    assert bench.step(100) == {1: ["short"]}


def test_a_task_that_comes_back_too_late_stays_until_the_deadline_moves(bench):
    job = bench.job(seconds=1000)
    bench.add(task("t", duration=990))
    bench.step()
    bench.give_back("t", time=20)
    assert bench.step() == {}
    bench.report(job, records.DeadlineChanged(21, 2000, job=1))
    assert bench.step() == {1: ["t"]}


def test_many_durations_make_few_classes_with_the_longest_of_each(bench):
    bench.add(*(task(f"t{i}", duration=60 + i * 1.77) for i in range(2000)))
    classes = bench.assignment.ready_classes()
    assert len(classes) <= 25
    assert sum(classes.values()) == 2000
    assert max(each.seconds for each in classes) == 3599


def test_the_tasks_of_a_label_go_to_one_job_and_stay_there(bench):
    bench.job()
    bench.job()
    bench.add(*(task(f"{label}{i}", cores=2, colocate=label) for i in range(3) for label in "xyz"))
    bench.step()
    bench.step(100)
    bench.step(100)
    holders = {label: {bench.holder(f"{label}{i}").number for i in range(3)} for label in "xyz"}
    assert holders == {"x": {1}, "y": {1}, "z": {2}}
    bench.job()
    bench.step(100)
    assert bench.recalled == {}


@pytest.mark.parametrize("by_uid", [False, True])
@pytest.mark.parametrize("hands_over", [False, True])
def test_a_task_follows_one_that_has_ended_while_that_job_lasts(bench, by_uid, hands_over):
    first = task("first", colocate="" if by_uid else "label")
    bench.job(seconds=5000)
    bench.add(first)
    bench.run()
    bench.job()
    bench.step(3600)
    bench.end("first")
    if hands_over:
        bench.hand_over()
    bench.add(task("second", colocate=first.uid if by_uid else "label"))
    assert bench.step() == {1: ["second"]}
    bench.state.apply(records.JobClosing(0, "own", job=1))
    bench.add(task("third", colocate=first.uid if by_uid else "label"))
    assert bench.step() == {2: ["third"]}


def test_a_task_takes_along_the_ready_ones_that_it_names(bench):
    bench.job()
    bench.job()
    first = task("first", cores=4)
    second = task("second", cores=2, colocate=first.uid)
    bench.add(task("third", colocate=second.uid), task("other", cores=4), second, first)
    assert bench.step() == {1: ["third", "second", "first"], 2: ["other"]}


def test_a_label_moves_on_as_a_whole_when_its_job_has_too_little_time(bench):
    bench.job(seconds=100)
    bench.add(task("first", colocate="x"))
    bench.run()
    bench.job()
    bench.job()
    bench.many("t", 3, cores=4, colocate="x", duration=500)
    assert bench.step() == {2: ["t0", "t1", "t2"]}


def test_a_task_is_not_recalled_while_its_inputs_are_staged(bench):
    bench.job()
    bench.add(task("t", inputs=(Transfer("copy", FilePlace("origin", "a"), FilePlace("task", "a")),)))
    bench.step()
    bench.job()
    bench.step(100)
    assert bench.recalled == {}
    bench.report(bench.holder("t"), records.InputsStaged(100, bench.tasks["t"].spec.uid))
    bench.step(1)
    assert bench.recalled == {}
    bench.step(10)
    assert bench.recalled == {1: ["t"]}


def test_tasks_that_wait_for_their_label_do_not_keep_others_from_the_other_nodes(bench):
    bench.job(nodes=2)
    bench.many("x", 100, cores=4, colocate="x")
    bench.add(task("free", cores=4))
    bench.step()
    bench.start("x0")
    assert "free" in bench.step(10)[1]


def test_outputs_are_staged_by_any_job_and_take_no_place(bench):
    bench.job(node=GPU_NODE, pool="a")
    bench.add(task("g", cores=4, gpus=1, pool="a"), task("next", cores=4, gpus=1))
    bench.run()
    bench.job(pool="b")
    bench.many("t", 4, pool="b")
    bench.run(3600)
    bench.report(bench.holder("g"), records.OutputsDue(3600, bench.tasks["g"].spec.uid, AttemptEnd()))
    assert bench.step() == {1: ["next"]}
    bench.state.apply(records.JobClosing(0, "own", job=1))
    bench.give_back("g")
    assert bench.step() == {2: ["g"]}


def test_a_pause_before_a_retry_leaves_the_place_to_another(bench):
    bench.job()
    bench.many("t", 3, cores=4, retries=1, retry_pause=50)
    bench.run()
    bench.step(3600)
    retried = records.TaskRetried(3600, bench.tasks["t0"].spec.uid, AttemptEnd(1, FAILURE))
    bench.report(bench.holder("t0"), retried)
    assert bench.run() == {1: ["t1"]}
    bench.step(3600)
    bench.end("t1")
    assert bench.step() == {}


def test_a_successor_knows_the_load_from_the_state(bench):
    job = bench.job()
    bench.many("t", 6)
    bench.step()
    bench.start("t0", "t1", "t2")
    bench.hand_over()
    assert bench.step() == {}
    asks = class_of(bench.tasks["t0"])
    assert len(bench.assignment.held_by(job)) == 4
    assert bench.assignment.ready_classes() == {asks: 2}
    assert bench.assignment.may_take(job, asks)
    assert not bench.assignment.may_take(job, asks._replace(pool="a"))


def test_a_withdrawn_task_is_not_assigned(bench):
    bench.many("t", 3)
    bench.assignment.withdraw(bench.tasks["t1"])
    bench.job()
    assert bench.step() == {1: ["t0", "t2"]}


def test_a_successor_counts_time_from_its_first_step(bench):
    bench.context.now = 1e9
    bench.job(seconds=1000)
    bench.add(task("held"))
    bench.step()
    bench.job(seconds=50)
    bench.hand_over()
    bench.add(task("timed", duration=900))
    assert bench.step() == {1: ["timed"]}
    assert bench.recalled == {}


def test_a_successor_issues_later_turns_than_the_jobs_hold(bench):
    bench.job()
    bench.many("t", 5)
    bench.run()
    bench.hand_over()
    bench.end("t0")
    bench.step()
    assert bench.context.actions[0].turns == (5,)
