"""Tasks that come after others: when the core releases them, and when it skips them."""

import random

import pytest

from ensemble.journal import records
from ensemble.journal.outlook import Outlook
from ensemble.journal.queries import has_work
from ensemble.model.task import Dependency, FilePlace, Transfer
from ensemble.session.messages import Cancel, Request, Update
from tests.support.simulator.played_session import Simulation
from tests.support.simulator.specs import after, bag, pipeline, stage, task
from tests.support.simulator.workers import FAILURE, Fate


def play(pipelines, groups=None, on_failure="stop_pipeline", **config):
    """Tasks whose names start with `bad` fail at their first attempt. Those with `slow` take 100 s, and others 10."""

    def fate(each):
        fails = each.spec.name.startswith("bad") and each.attempts == 1
        return Fate(100 if "slow" in each.spec.name else 10, FAILURE if fails else None)

    return Simulation(pipelines, fate, began=0, groups=groups, on_failure=on_failure, **config)


def states(played):
    return {each.spec.name: each.state for each in played.state.tasks.values()}


def ask(played, message):
    return played.tell(Request("user", played.state.answered.get("user", 0) + 1, message))


def test_a_task_stays_pending_and_unstaged_until_all_before_it_have_ended():
    groups, first, slow = {}, task("first"), task("slow")
    inputs = (Transfer("copy", FilePlace("origin", "a"), FilePlace("task", "a")),)
    gather = task("gather", after=after(first, slow, groups=groups), inputs=inputs)
    played = play([*bag(gather, first), *bag(slow)], groups).start().run(50)
    assert states(played) == {"gather": "PENDING", "first": "DONE", "slow": "RUNNING"}
    assert played.workers.staging == []
    played.run(50)
    assert (played.named("gather").state, played.workers.staging) == ("WAITING", [gather.uid])


def test_a_task_waits_for_its_stage_too():
    other = task("other")
    late = pipeline("p", stage("one", task("slow")), stage("two", task("late", after=after(other))))
    assert play([late, *bag(other)]).start().run().named("late").started == 100


def test_a_failure_skips_a_long_chain_at_once_and_is_named():
    chain = [task("bad")]
    for number in range(3000):
        chain.append(task(f"t{number}", after=after(chain[-1])))
    played = play(bag(*chain, task("slow"))).start().run(20)
    assert played.state.counts["CANCELED"] == 3000
    assert played.named("t0").cause.message == "it comes after p/s/bad, which failed"
    assert played.named("t9").cause.message == "it comes after p/s/t8, which was skipped since p/s/bad failed"
    assert played.run().named("slow").state == "DONE"


@pytest.mark.parametrize(("on_failure", "expected"), [("continue", "DONE"), ("stop_pipeline", "CANCELED")])
def test_on_failure_decides_what_follows_a_failure_or_a_cancel(on_failure, expected):
    bad, slow = task("bad"), task("slow")
    tasks = bag(bad, slow, task("a", after=after(bad)), task("b", after=after(slow)))
    played = ask(play(tasks, on_failure=on_failure).start(), Cancel("asked", (slow.uid,))).run()
    assert states(played) == {"bad": "FAILED", "slow": "CANCELED", "a": expected, "b": expected}


def test_a_fatal_failure_skips_even_under_continue_and_after_a_resume():
    bad = task("bad", fatal=True)
    tasks = bag(bad, task("slow"), task("a", after=after(bad)), task("b", after=after(bad), at_least=0))
    played = play(tasks, on_failure="continue").start().run().resume().start().run()
    assert states(played) == {"bad": "FAILED", "slow": "DONE", "a": "CANCELED", "b": "CANCELED"}


@pytest.mark.parametrize("on_failure", ["continue", "stop_pipeline"])
def test_at_least_counts_distinct_tasks_once_all_have_ended(on_failure):
    groups, bad, good, slow = {}, task("bad"), task("good"), task("slow")
    overlapping = after(bad, good, slow, groups=groups) + after(good, slow, groups=groups) + after(good)
    counting = (task(f"needs-{n}", after=overlapping, at_least=n) for n in (1, 2, 3))
    played = play(bag(bad, good, slow, *counting), groups, on_failure).start().run()
    assert [played.named(f"needs-{n}").started for n in (1, 2, 3)] == [100, 100, None]
    assert played.named("needs-3").cause.message == (
        "after_at_least asks for 3 tasks, and of those that it comes after 2 are done"
    )


@pytest.mark.parametrize(
    ("uncounted", "neighbours", "expected"),
    [
        ([], [], {"mean": "DONE", "plot": "DONE"}),
        ([], ["other"], {"mean": "DONE", "other": "CANCELED", "plot": "CANCELED"}),
        (["bad-too"], [], {"mean": "CANCELED", "plot": "CANCELED"}),
    ],
)
def test_a_failure_in_the_stage_before_spares_only_the_tasks_that_count_it(uncounted, neighbours, expected):
    groups, runs = {}, (task("bad"), task("good"))
    mean = task("mean", after=after(*runs, groups=groups), at_least=1)
    stages = (
        stage("run", *runs, *map(task, uncounted)),
        stage("gather", mean, *map(task, neighbours)),
        stage("show", task("plot")),
    )
    played = play([pipeline("p", *stages)], groups).start().run()
    assert expected.items() <= states(played).items()
    assert not has_work(played.resume().state, "stop_pipeline")


def test_a_resume_has_work_only_if_a_task_can_run():
    bad = task("bad")
    middle = task("middle", after=after(bad))
    elsewhere = pipeline("q", stage("one", task("far", after=after(middle))), stage("two", task("last")))
    played = play([*bag(bad, middle), elsewhere]).start().run().resume()
    assert played.state.counts["PENDING"] == 3 and not has_work(played.state, "stop_pipeline")
    played.start().run().resume(retry_failed=True)
    assert has_work(played.state, "stop_pipeline")
    assert played.start().run().state.state == "DONE"


def test_the_outlook_of_a_resume_has_exactly_the_tasks_that_then_run():
    skipped = ran = 0
    for seed in range(16):
        chance, groups, tasks, stages = random.Random(seed), {}, [], [[], [], []]
        for number in range(9):
            first = len(tasks)
            for _ in range(chance.randint(1, 2)):
                before = chance.sample(tasks, min(len(tasks), chance.choice([0, 1, 2, 3])))
                fields = (
                    {"after": after(*before, groups=groups), "at_least": chance.choice([None, 1])}
                    if before
                    else {}
                )
                tasks.append(task(chance.choice(["bad", "good", "good", "good"]), **fields))
            stages[number % 3].append(stage("", *tasks[first:]))
        on_failure = chance.choice(["continue", "stop_pipeline", "stop_pipeline"])
        played = play([pipeline("", *each) for each in stages], groups, on_failure, name=f"seed-{seed}")
        played.start().run(chance.choice([15, 25])).stop("canceled").resume()
        state, outlook = played.state, Outlook(played.state, on_failure)
        left = set(state.unfinished_tasks())
        ahead = {t for p in state.pipelines.values() for s in outlook.stages(p) for t in outlook.tasks(s)}
        played._fate = lambda each: Fate()
        played.start().run()
        assert {each for each in left if each.state == "DONE"} == ahead, seed
        skipped, ran = skipped + len(left - ahead), ran + len(ahead)
    assert skipped > 20 and ran > 20


def test_a_further_job_goes_on_from_what_has_ended():
    groups, first, slow = {}, task("first"), task("slow", duration=100)
    played = play(bag(first, slow, task("last", after=after(first, slow, groups=groups))), groups)
    played.start(walltime=50).run()
    assert played.state.cause.kind == "walltime" and "such as p/s/slow" in played.state.cause.message
    played.resume().start().run()
    assert (played.named("last").started, played.state.state) == (110, "DONE")


def test_tasks_that_are_added_later_go_by_those_that_have_ended():
    bad, good = task("bad"), task("good")
    played = play(bag(bad, good, task("slow"))).start().run(20)
    gone = (Dependency("task.gone", "gone"),)
    added = bag(task("a", after=after(bad)), task("b", after=after(good) + gone))
    ask(played, Update(added=tuple(added)))
    assert (played.named("a").state, played.named("b").state) == ("CANCELED", "RUNNING")


def test_a_task_that_a_script_removes_is_no_longer_awaited():
    dropped = task("dropped")
    source = pipeline("q", stage("one", task("slow")), stage("two", dropped))
    played = play([source, *bag(task("last", after=after(dropped)))]).start()
    assert ask(played, Update(revised={source.uid: ()})).named("last").state == "RUNNING"


def test_waiting_for_a_suspended_pipeline_ends_the_run_with_its_name():
    held = task("held")
    played = play([source := pipeline("q", stage("s", held)), *bag(task("last", after=after(held)))])
    played.record(records.PipelineSuspended(0, source.uid, True)).start()
    assert "is suspended (q) or waits for one that is" in played.state.cause.message


def test_tasks_that_wait_for_each_other_end_the_run():
    later = task("later")
    played = play(
        [pipeline("p", stage("one", task("early", after=after(later))), stage("two", later))]
    ).start()
    assert played.state.cause.message.endswith("p/one/early comes after later")
