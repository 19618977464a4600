"""The order among ready tasks, `max_running`, `retry_memory` and `max_failures`, in the core."""

import pytest
from msgspec.structs import replace

from ensemble.client.repairs import repairs
from ensemble.model.task import RunningLimit
from ensemble.scheduler.rules import Rules
from ensemble.session.config import Sizing
from ensemble.session.messages import Cancel, Request, Update
from ensemble.session.sizing import nodes_for
from tests.support.simulator.played_session import Simulation
from tests.support.simulator.specs import after, bag, node, pipeline, stage, task
from tests.support.simulator.workers import FAILURE, OUT_OF_MEMORY, Fate

ONE, TWO = RunningLimit("entry", 1), RunningLimit("entry", 2)


def play(pipelines, cause=None, **config):
    return Simulation(pipelines, lambda each: Fate(each.spec.duration or 10, cause), began=0, **config)


def starts(played):
    return [each.started for each in played.state.tasks.values()]


def chain(length, **fields):
    tasks = []
    for number in range(length):
        tasks.append(task(f"link-{number}", after=after(tasks[-1]) if tasks else (), **fields))
    return tasks


def with_priority(spec):
    return replace(spec, shape=replace(spec.shape, priority=1))


def test_the_longest_way_goes_first_and_so_the_run_takes_no_longer_than_its_chain():
    played = play(bag(*(task(f"short-{i}") for i in range(30)), *chain(10))).start(1).run()
    assert played.state.ended == 100


def test_a_way_goes_by_durations_and_stages_and_yields_to_priority():
    staged = pipeline("q", stage("one", task("staged", duration=1)), stage("two", task("long", duration=50)))
    tasks = *chain(3, duration=5), task("single", duration=20), with_priority(task("urgent", duration=1))
    played = play([*bag(*tasks), staged]).start(1, node(1)).run()
    order = sorted(played.state.tasks.values(), key=lambda each: each.started)
    assert [each.spec.name for each in order][:5] == ["urgent", "staged", "long", "single", "link-0"]


def test_without_dependencies_tasks_keep_their_order():
    long = pipeline("q", stage("one", task("first", duration=50)), stage("two", task("second")))
    assert starts(play([*bag(task("short", duration=1)), long]).start(1, node(1)).run()) == [0, 1, 51]


def test_a_chain_that_is_added_later_goes_first_too():
    played = play(bag(task("a"), task("b"))).start(1, node(1))
    played.tell(Request("script", 1, Update(added=tuple(bag(*chain(2))))))
    assert played.run().named("link-0").started == 10


def test_copies_keep_to_their_limit_across_pipelines_and_others_use_the_rest():
    copies = [each for i in range(5) for each in bag(task(f"c{i}", limit=TWO))]
    assert starts(play([*copies, *bag(task("other"))]).start().run()) == [0, 0, 10, 10, 20, 0]


def test_a_held_copy_keeps_its_turn_and_its_priority():
    copies = task("a", limit=ONE), task("b", limit=ONE), with_priority(task("c", limit=ONE))
    played = play(bag(*copies, *(task(f"t{i}") for i in range(6)))).start(1, node(2)).run()
    assert starts(played)[:3] == [10, 20, 0]


def test_a_copy_that_is_canceled_deferred_or_pausing_makes_room():
    tasks = (
        task("a", limit=ONE),
        task("long", limit=ONE, duration=500),
        task("b", limit=ONE, retries=1, retry_pause=50),
    )
    played = play(bag(*tasks, task("c", limit=ONE)), FAILURE).start(walltime=100)
    played.tell(Request("user", 1, Cancel("asked", (tasks[0].uid,)))).run()
    assert starts(played) == [0, None, 60, 10] and played.state.cause.kind == "walltime"


def test_a_copy_that_awaits_its_neighbour_does_not_keep_it_out():
    leader = task("leader", limit=ONE)
    played = play(bag(task("follower", limit=ONE, colocate=leader.uid), leader)).start().run()
    assert starts(played) == [10, 0]


def memory_of_attempts(played):
    return [each.shape.memory_mb for each in played.named("t").all_attempts]


@pytest.mark.parametrize(
    ("retries", "amounts", "words"),
    [(1, [300, 600], "at 600 MB. Raise that"), (9, [300, 600, 1000], "at 1,000 MB, and the job has no room")],
)
def test_memory_grows_until_the_retries_or_the_node_are_used_up(retries, amounts, words):
    played = play(bag(task("t", memory_mb=300, retries=retries, retry_memory=2)), OUT_OF_MEMORY)
    failed = played.start(2, node(memory_mb=1000)).run().named("t")
    assert memory_of_attempts(played) == amounts
    assert failed.cause.kind == "out_of_memory" and words in failed.cause.message


def test_another_failure_leaves_the_memory_as_it_is():
    played = play(bag(task("t", memory_mb=300, retries=1, retry_memory=2)), FAILURE).start().run()
    assert memory_of_attempts(played) == [300, 300]


def test_the_memory_reached_outlasts_the_job_and_is_no_change_of_the_task():
    written = task("t", memory_mb=300, retries=2, retry_memory=1.5)
    played = play(bag(written), OUT_OF_MEMORY).start().run(10.5).stop().resume()
    played.state = played.observer().state
    assert memory_of_attempts(played.start().run()) == [300, 450, 675]
    assert repairs(played.session, [(played.named("t"), written)]) == []


def test_max_failures_stops_the_run_and_is_counted_anew_by_a_resume():
    played = play(bag(*(task(f"t{i}", retries=1, retry_pause=0) for i in range(5))), FAILURE, max_failures=2)
    played.start(1, node(1)).run()
    assert (played.state.state, played.state.cause.message) == (
        "FAILED",
        "2 tasks failed, and max_failures is 2",
    )
    assert played.state.counts["FAILED"] == 2
    assert played.resume().start(1, node(1)).run().state.counts["FAILED"] == 4


def test_max_failures_counts_on_in_a_further_job():
    played = play(bag(*(task(f"t{i}") for i in range(5))), FAILURE, max_failures=2, max_allocations=3)
    played.start(1, node(1)).run(15).stop()
    assert played.submit().start(1, node(1)).run().state.counts["FAILED"] == 2


@pytest.mark.parametrize(
    ("tasks", "nodes"),
    [
        ([task(f"t{i}", cores=4) for i in range(6)], 6),
        ([task(f"t{i}", cores=4, limit=TWO) for i in range(6)], 2),
        (chain(6, cores=4), 1),
        ([*chain(3, cores=4), *chain(3, cores=4)], 2),
    ],
)
def test_a_further_job_is_as_large_as_what_can_run_at_once(tasks, nodes):
    played = play(bag(*tasks), sizing=Sizing(node(), Rules(), 1))
    config = played.session.config()
    assert nodes_for(played.state, replace(config, job=replace(config.job, nodes=10))) == nodes
