"""Which jobs a session with pools requests, ends and shrinks."""

import pytest

from ensemble.coordinator.core.policy import Policy
from ensemble.journal import records
from ensemble.journal.pools import JobSize
from ensemble.model.states import DONE, FAILED
from ensemble.model.task import RunningLimit
from tests.support.scaling_bench import Bench, pool
from tests.support.simulator.specs import after, bag, node, pipeline, stage, task

GPU_NODE = node(cores=4, gpus=2)


def many(count, name="t", **fields):
    return [task(f"{name}{number}", **fields) for number in range(count)]


def at_once(job):
    return 0


def notices(bench):
    return [each.message for each in bench.state.notices]


@pytest.mark.parametrize(
    ("tasks", "fields", "nodes"),
    [
        (many(9), {"nodes": 8}, [3]),
        (many(100), {"nodes": 8}, [8, 8, 8, 1]),
        (many(1000), {"nodes": 8}, [8, 8, 8, 8]),
        (many(3, cores=3), {"nodes": 8}, [3]),
        (many(3, ranks=8), {"nodes": 5}, [4, 2]),
        (many(1), {"nodes": 8, "least_nodes": 3}, [3]),
        (many(1), {"nodes": 8, "min_nodes": 2}, [2]),
        (many(2, gpus=1) + many(2), {"nodes": 8, "node": GPU_NODE}, [1]),
        (many(100, limit=RunningLimit("t", 6)), {"nodes": 8}, [2]),
    ],
)
def test_jobs_are_as_many_and_as_large_as_the_ready_work(tasks, fields, nodes):
    bench = Bench(bag(*tasks), pool(max_jobs=4, **fields)).step()
    assert [job.size.nodes for job in bench.jobs] == nodes
    assert bench.hold() == ("max_jobs" if len(tasks) == 1000 else "enough")
    bench.hand_over()
    written = len(bench.records)
    assert len(bench.step(1000).records) == written


def test_backfill_is_offered_no_less_than_a_task_needs():
    tasks = [task("wide", ranks=12), task("long", duration=1500), *many(50)]
    bench = Bench(bag(*tasks), pool(nodes=8, min_nodes=2, min_minutes=10)).step()
    assert [job.size for job in bench.jobs] == [JobSize(8, 60, min_nodes=3, min_minutes=26)]


def test_a_job_that_has_got_less_than_it_asked_for_is_followed_by_another():
    bench = Bench(bag(*many(16)), pool(nodes=4, min_nodes=1, max_jobs=2)).step()
    assert bench.start(1, nodes=1).step().sizes() == [("", 4), ("", 3)]


def test_the_only_job_of_a_pool_is_large_enough_for_the_later_stages():
    stages = stage("a", task("a")), stage("b", *many(12)), stage("c", *many(8, "c"))
    assert Bench([pipeline("p", *stages)], pool(nodes=8)).step().sizes() == [("", 3)]
    assert Bench([pipeline("p", *stages)], pool(nodes=8, max_jobs=2)).step().sizes() == [("", 1)]


def test_the_last_allocation_holds_the_widest_task_to_come():
    stages = stage("a", *many(16)), stage("b", task("wide", ranks=12))
    bench = Bench([pipeline("p", *stages)], pool(nodes=3, max_jobs=3), max_allocations=2).step()
    assert bench.sizes() == [("", 3), ("", 3)]


def test_an_idle_job_waits_while_the_files_of_an_edit_are_moved_aside():
    bench = Bench(bag(*many(8)), pool(max_jobs=2), queue_seconds=at_once)
    bench.state.replaced_count = 1
    assert bench.run(200).closings() == {}
    bench.state.apply(records.MovedAside(bench.now, 1))
    assert (bench.run().state.state, len(bench.jobs)) == (DONE, 2)


def test_work_for_any_pool_goes_to_one_without_gpus_until_its_job_is_overdue():
    bench = Bench(bag(*many(4)), pool("gpu", node=GPU_NODE), pool("cpu")).run(20)
    assert bench.sizes() == [("cpu", 1)]
    assert bench.run(200).sizes() == [("cpu", 1), ("gpu", 1)]
    assert bench.closings() == {}
    assert bench.start(2).step().closings() == {1: "unneeded"}


@pytest.mark.parametrize("fails", [False, True])
def test_a_pool_submits_only_once_its_work_is_ready(fails):
    first = task("first", pool="a")
    tasks = bag(first, task("second", pool="b", after=after(first)))
    bench = Bench(tasks, pool("a"), pool("b"), policy=Policy("stop_pipeline"), queue_seconds=at_once)
    bench.failing = {"first"} if fails else set()
    assert (bench.run(90).sizes(), bench.hold("b")) == ([("a", 1)], "no_work")
    assert bench.run().sizes() == ([("a", 1)] if fails else [("a", 1), ("b", 1)])
    assert bench.state.state == (FAILED if fails else DONE)


@pytest.mark.parametrize("by_stage", [False, True])
def test_a_job_is_requested_in_time_for_what_follows_tasks_of_known_duration(by_stage):
    first = task("first", pool="a", duration=1000)
    second = task("second", pool="b", after=() if by_stage else after(first))
    tasks = [pipeline("p", stage("a", first), stage("b", second))] if by_stage else bag(first, second)
    bench = Bench(tasks, pool("a"), pool("b"), queue_seconds=lambda job: 200).run()
    assert [(job.submitted, job.started) for job in bench.jobs] == [(0, 200), (1000, 1200)]


def test_a_successor_is_requested_in_time_for_what_a_job_will_leave():
    bench = Bench(
        bag(task("t")), pool(minutes=20, max_jobs=2), max_allocations=2, queue_seconds=lambda job: 200
    )
    bench.seconds["t"] = 5000
    first, second = bench.run().jobs
    assert first.ended - 200 <= second.submitted < first.ended - 180
    assert "max_allocations of 2" in bench.state.cause.message


def test_a_successor_keeps_its_place_in_the_queue_from_one_task_to_the_next():
    stages = (stage(f"s{n}", task(f"t{n}")) for n in range(13))
    bench = Bench([pipeline("p", *stages)], pool(minutes=20, max_jobs=2), queue_seconds=lambda job: 400).run()
    assert (bench.state.state, len(bench.jobs)) == (DONE, 2)


def test_no_job_is_requested_for_what_a_running_one_starts_before_it_could():
    bench = Bench(bag(*many(4, duration=100)), pool(max_jobs=2), queue_seconds=lambda job: 200).run(200)
    bench.state.apply(records.PipelineAdded(0, *bag(*many(4, "later"))))
    bench.hand_over()
    assert bench.run().sizes() == [("", 1)]


def test_a_queued_job_is_canceled_when_the_running_ones_have_taken_its_work():
    bench = Bench(bag(*many(8)), pool(max_jobs=2)).step().start(1).run(90)
    assert bench.closings() == {}
    assert bench.run(10).closings() == {2: "unneeded"}


def test_an_idle_job_ends_at_once_unless_work_is_to_come():
    def ends(*later):
        long = task("long", pool="a")
        tasks = bag(
            long, task("short", pool="b"), *(task(name, pool="b", after=after(long)) for name in later)
        )
        bench = Bench(tasks, pool("a"), pool("b"), idle_seconds=300, queue_seconds=at_once)
        bench.seconds["long"] = 1000
        return [job.ended for job in bench.run().jobs if job.pool == "b"]

    assert ends() == [100]
    assert ends("later") == [400, 1100]


def test_no_idle_job_waits_for_a_gather_that_a_busy_one_can_take():
    parts, groups = many(9), {}
    tasks = bag(*parts, task("gather", after=after(*parts, groups=groups)))
    bench = Bench(tasks, pool(max_jobs=3), groups=groups, idle_seconds=600, queue_seconds=at_once)
    bench.seconds["t0"] = 500
    assert sorted(job.ended for job in bench.run().jobs) == [100, 100, 600]


@pytest.mark.parametrize(
    ("fields", "limits"), [({"queue": "q", "max_submitted": 1}, {}), ({}, {"max_node_hours": 1.01})]
)
def test_an_idle_job_makes_way_for_one_that_is_needed(fields, limits):
    stages = (stage(name, task(name, pool=name[0])) for name in ("a1", "b1", "a2"))
    pools = pool("a", **fields), pool("b", **fields)
    bench = Bench([pipeline("p", *stages)], *pools, idle_seconds=900, queue_seconds=at_once, **limits).run()
    assert (bench.state.state, bench.state.ended) == (DONE, 300)


def test_an_idle_job_with_too_little_time_left_is_replaced_at_once():
    bench = Bench(
        bag(*many(2, cores=4, duration=2000)), pool(), idle_seconds=900, queue_seconds=at_once
    ).run()
    assert [(job.started, job.ended) for job in bench.jobs] == [(0, 2000), (2000, 4000)]


@pytest.mark.parametrize("fields", [{"max_jobs": 4}, {"nodes": 4, "shrink": True}])
def test_a_chain_of_tasks_keeps_only_one_node(fields):
    stages = stage("burst", *many(16)), *(stage(f"s{n}", task(f"s{n}", cores=4)) for n in range(5))
    bench = Bench([pipeline("p", *stages)], pool(**fields), idle_seconds=600, queue_seconds=at_once).run()
    assert 3600 * bench.node_hours == pytest.approx(4 * 100 + 5 * 100)


@pytest.mark.parametrize("fields", [{"max_jobs": 4}, {"nodes": 4, "shrink": True}])
def test_long_tasks_share_a_node(fields):
    tasks = [task(f"t{n}", duration=100 if n % 4 else 1000) for n in range(16)]
    bench = Bench(bag(*tasks), pool(**fields), queue_seconds=at_once).run()
    assert 3600 * bench.node_hours == pytest.approx(3 * 100 + 1000)


def test_a_job_shrinks_once_for_tasks_that_end_one_soon_after_the_other():
    bench = Bench(bag(*many(5, cores=4)), pool(nodes=5, shrink=True), queue_seconds=at_once)
    bench.seconds |= {"t0": 10, "t1": 12, "t2": 14}
    assert list(bench.run(30, tick=1).jobs[0].released.values()) == [17] * 3


def test_a_job_shrinks_in_the_tail_but_not_below_the_work_to_come():
    stages = stage("a", *many(16)), stage("b", task("wide", ranks=8), task("last"))
    bench = Bench([pipeline("p", *stages)], pool(nodes=4, shrink=True), queue_seconds=at_once)
    bench.seconds |= {"t0": 500, "last": 500}
    assert sorted(bench.run().jobs[0].released.values()) == [110, 600, 600]
    assert bench.state.ended == 1000


@pytest.mark.parametrize(
    ("budget", "fields", "sizes"),
    [
        (10, {}, [(4, 60), (4, 60), (2, 60)]),
        (1.5, {"min_nodes": 3}, [(3, 30)]),
        (1, {"node_share": 0.25}, [(4, 60)]),
    ],
)
def test_a_last_job_is_narrowed_or_shortened_to_the_budget(budget, fields, sizes):
    bench = Bench(bag(*many(100)), pool(nodes=4, max_jobs=9, **fields), max_node_hours=budget).step()
    assert [(job.size.nodes, job.size.minutes) for job in bench.jobs] == sizes
    assert bench.hold() == "max_node_hours"


def test_the_session_ends_when_the_budget_has_no_job_for_a_task():
    tasks = bag(*many(3, cores=4, duration=2000))
    bench = Bench(tasks, pool(), max_node_hours=1.5, queue_seconds=at_once).run()
    assert bench.state.counts[DONE] == 2
    assert "of max_node_hours (1.5) 0.389 are left; raise it" in bench.state.cause.message


@pytest.mark.parametrize(
    ("kind", "counts_every_job", "jobs"),
    [("preempted", False, 6), ("preempted", True, 2), ("canceled", False, 2)],
)
def test_which_jobs_count_as_allocations(kind, counts_every_job, jobs):
    bench = Bench(
        bag(task("t")), pool(), max_allocations=2, counts_every_job=counts_every_job, queue_seconds=at_once
    )
    for _ in range(5):
        bench.step().end(len(bench.jobs), kind).step(1)
    assert len(bench.jobs) == jobs
    assert (bench.state.cause and bench.state.cause.kind) == (kind if jobs == 2 else None)


@pytest.mark.parametrize("duration", [0, 1000])
def test_a_queue_without_chains_gets_no_second_job(duration):
    tasks = bag(*many(200, duration=duration))
    bench = Bench(tasks, pool(queue="debug", allows_chains=False), queue_seconds=at_once).run(tick=100)
    assert len(bench.jobs) == 1
    assert "the queue debug does not allow one job to follow another" in bench.state.cause.message


def test_the_sites_limit_is_tried_with_growing_pauses_and_anew_after_an_end():
    bench = Bench(bag(*many(12)), pool(max_jobs=3), max_allocations=3)
    bench.refusal = lambda job: "limit" if job.number > 1 and bench.now < 1203 else ""
    bench.run(1200, tick=2)
    assert [job.submitted for job in bench.jobs] == [0, 0, 0, 2, 6, 14, 30, 62, 126, 254, 510, 810, 1110]
    assert (bench.hold(), notices(bench)) == ("site_limit", [])
    bench.start(1).step().end(1, "preempted").run(10, tick=1)
    assert [job.submitted for job in bench.state.live_jobs] == [1206] * 3


@pytest.mark.parametrize("fault", ["refused", "setup", "no_gpus"])
def test_a_pool_backs_off_and_is_paused_with_the_cause(fault):
    bench = Bench(bag(task("t", gpus=1)), pool("a", node=GPU_NODE))
    bench.refusal = lambda job: "other" if fault == "refused" else ""
    for _ in range(10):
        for job in bench.step().state.live_jobs:
            bench.end(job.number, "pilot") if fault == "setup" else bench.start(job.number, node=node())
        bench.step().step(1).hand_over()
    assert [job.submitted for job in bench.jobs] == [0, 2, 6]
    why = "its nodes could not run p/s/t" if fault == "no_gpus" else "it met with pilot"
    assert "pool a: it is paused after 3 failures in a row" in bench.state.cause.message
    assert [why in text for text in (*notices(bench), bench.state.cause.message)] == [True] * 4


def test_the_remedy_for_a_last_job_that_could_not_start_is_not_more_jobs():
    bench = Bench(bag(task("t")), pool(), max_allocations=1).step().start(1).end(1, "pilot").step()
    assert "fix the cause of that failure" in bench.state.cause.message


def test_a_clock_that_was_ahead_does_not_lengthen_a_pause():
    bench = Bench(bag(task("t")), pool()).step(1000).end(1, "pilot").step()
    bench.now = 0
    for _ in range(4):
        bench.hand_over()
        bench.step(1)
    assert [job.submitted for job in bench.jobs] == [1000, 3]


def test_another_pool_takes_the_work_of_one_that_is_paused():
    bench = Bench(bag(task("t")), pool("a"), pool("b"), queue_seconds=at_once)
    bench.refusal = lambda job: "other" if job.pool == "a" else ""
    assert bench.run().state.state == DONE


def test_jobs_are_queued_ahead_where_only_a_client_can_submit():
    first = task("first", pool="a")
    tasks = bag(first, *many(8, pool="b", after=after(first)))
    pools = (
        pool(name, nodes=4, max_jobs=most, submit_from_jobs=False) for name, most in (("a", 3), ("b", 2))
    )
    bench = Bench(tasks, *pools, queue_seconds=lambda job: 10).step()
    asked = [(job.pool, job.size.nodes, job.size.after) for job in bench.jobs]
    assert asked == [("a", 1, 0), ("a", 1, 1), ("a", 1, 2), ("b", 2, 3)]
    bench.refusal = lambda job: "limit"
    assert bench.run().state.state == DONE
    assert [job.number for job in bench.jobs if job.started] == [1, 4]


@pytest.mark.parametrize(
    ("pools", "words"), [((), "had joined the session have ended"), ((pool(),), "no pool has the nodes")]
)
def test_work_that_no_job_will_take_ends_the_session(pools, words):
    bench = Bench(bag(task("wide", ranks=8), task("small")), *pools, queue_seconds=at_once).run()
    assert words in bench.state.cause.message
    assert bench.state.counts[DONE] == len(pools)
