"""The report's account of idle time, its chain, and the advice that rests on them."""

import random
import shutil
from pathlib import Path

import pytest

from ensemble.journal import records
from ensemble.model.attempt import Usage
from ensemble.model.task import FilePlace, RunningLimit, Transfer
from ensemble.pilot.core import events
from ensemble.scheduler.rules import Rules
from ensemble.session.directory import Session
from ensemble.views.report.findings import next_time
from ensemble.views.report.findings.facts import Facts
from tests.support import product
from tests.support.pooled_records import PooledRecords, overlapping_jobs
from tests.support.report_runs import by_name, facts_of, in_slurm
from tests.support.simulator.played_session import Simulation
from tests.support.simulator.specs import after, bag, node, pipeline, stage, sweep, task
from tests.support.simulator.workers import FAILURE, Fate


def idle_in(facts):
    """Returns the idle node seconds by reason, once it has seen that they and the chain add up."""
    nodes = facts.accounts.nodes
    assert nodes.start_up + nodes.busy + sum(facts.idle.values()) == pytest.approx(nodes.total, abs=1e-3)
    assert min(facts.idle.values(), default=0) >= 0
    if (chain := facts.chain) and not chain.was_resumed:
        assert chain.seconds == pytest.approx(chain.links[-1].span.ended - chain.submission.time, abs=0.05)
    return {reason: round(seconds, 2) for reason, seconds in facts.idle.items() if seconds > 0.005}


def idle(played):
    return idle_in(facts_of(played))


def advice(played):
    return {each.kind: f"{each.finding} {each.remedy}" for each in next_time.advise(facts_of(played))}


def test_a_full_job_has_no_idle_time_and_gets_no_advice():
    played = (
        in_slurm(bag(sweep("t-#", 80)), lambda _: Fate(100, usage=Usage(99, 10))).start(2, start_up=1).run()
    )
    assert (idle(played), advice(played)) == ({}, {})


def test_a_long_task_that_starts_last_is_a_tail():
    played = in_slurm(
        bag(*(task(f"short-{i}", cores=4) for i in range(4)), task("long", cores=4)),
        by_name(short=50, long=200),
    )
    assert idle(played.start(2).run()) == {"tail": 200}
    assert "long, ran for 3 min 20 s but started only after 1 min 40 s" in advice(played)["tail"]


def test_a_job_that_was_too_large_is_told_its_size_but_a_laptop_and_a_brief_trial_are_not():
    tasks = bag(task("a", cores=4), task("b", cores=4))
    assert "ask for 2 nodes" in advice(in_slurm(tasks, nodes=8).start(8).run())["tail"]
    assert advice(Simulation(tasks, name="laptop").start(8).run()) == {}
    assert advice(in_slurm(tasks, lambda _: Fate(2), name="brief").start(8, start_up=3).run()) == {}


def test_waiting_tasks_claim_only_what_they_would_have_filled():
    first = task("first", cores=4)
    played = in_slurm(bag(first, task("then", cores=2, after=after(first))), by_name(first=100, then=10))
    assert idle(played.start(3).run()) == {"dependencies": 50, "tail": 150 + 25}


def test_a_barrier_between_stages_is_dependencies():
    stages = (stage(name, task(f"slow-{name}", cores=4), task(f"fast-{name}", cores=4)) for name in "abc")
    played = in_slurm([pipeline("p", *stages)], by_name(slow=100, fast=20)).start(2).run()
    assert idle(played) == {"dependencies": 160, "tail": 80}
    assert "use `after` in place of stages" in advice(played)["dependencies"]
    assert [link.span.task.spec.name for link in facts_of(played).chain.links] == [
        "slow-a",
        "slow-b",
        "slow-c",
    ]


@pytest.mark.parametrize("rules", [Rules(max_launches=2), Rules(max_launches_per_node=1)])
def test_a_launchers_cap_is_blamed_for_the_room_that_tasks_would_have_used(rules):
    played = in_slurm(bag(*(task(f"t{i}", ranks=2) for i in range(8)))).start(2, rules=rules).run()
    assert idle(played) == {"launcher_cap": 30, "tail": 10}
    assert "The machine allows only" in advice(played)["launcher_cap"]


def test_a_cap_is_not_blamed_where_no_task_would_have_fitted():
    tasks = bag(*(task(f"t{i}", ranks=3, ranks_per_node=3) for i in range(8)))
    played = in_slurm(tasks, lambda _: Fate(100)).start(2, rules=Rules(max_launches=2)).run()
    assert idle(played) == {"packing": 150, "tail": 50}
    assert "Only 2 tasks like p/s/t0 can run at once, which fills 75% of the job" in advice(played)["packing"]


def test_max_running_a_pause_and_staging_each_get_their_part():
    limit = RunningLimit("entry", 1)
    played = in_slurm(bag(*(task(f"t{i}", cores=4, limit=limit) for i in range(3)))).start(2).run()
    assert idle(played) == {"max_running": 20, "tail": 10}
    assert "Raise `max_running`" in advice(played)["max_running"]
    flaky = bag(task("t", cores=2, retries=1, retry_pause=7))
    played = (
        Simulation(flaky, lambda t: Fate(10, FAILURE if t.attempts == 1 else None), name="flaky")
        .start(1)
        .run()
    )
    assert idle(played) == {"retry_pause": 7, "tail": 10}
    assert [link[1:] for link in facts_of(played).chain.links] == [(0, 0, 0, 10), (0, 7, 0, 10)]
    staged = task("t", cores=4, inputs=(Transfer("copy", FilePlace("origin", "a"), FilePlace("task", "a")),))
    played = (
        Simulation(bag(staged), name="staged").start(1).run(30).tell(events.Staged(staged.uid, None)).run()
    )
    assert idle(played) == {"staging": 30}


def test_tasks_that_no_longer_fit_the_time_left_are_not_called_packing():
    tasks = bag(task("long", cores=4), *(task(f"t-{i}", cores=4, duration=60) for i in range(2)))
    played = in_slurm(tasks, by_name(long=90, t=60)).start(2, walltime=100).run()
    assert idle(played) == {"walltime": 30}


def test_a_lost_node_and_a_live_session():
    played = Simulation(bag(task("t", cores=4)), lambda _: Fate(100)).start(2).run(10)
    played.record(records.NodeLost(played.now, "n1")).run(30)
    assert idle(played) == {"tail": 10, "lost": 30}


def test_pools_with_shrinking_shared_nodes_and_preemption():
    assert idle(overlapping_jobs()) == {"tail": 180 + 180}


def test_a_job_is_not_idle_for_the_tasks_of_another_pool():
    played = PooledRecords(bag(task("md", cores=4, pool="sim"), task("fit", cores=4, pool="post")))
    job = played.start("sim", "n0", "n1")
    played.wait(5).run(job, "md", "n0", range(4)).wait(100).finish("md").wait(20)
    played.add(records.JobSuspended, job=job).wait(500).add(records.JobContinued, job=job).end(job)
    assert idle(played) == {"packing": 10, "tail": 100, "no_tasks": 40}


def test_the_chain_divides_the_time_from_the_submission_to_the_end():
    first, groups = [task(f"{name}-0", cores=4) for name in ("quick", "slow")], {}
    tasks = bag(*first, task("fit", after=after(*first, groups=groups)))
    played = in_slurm(tasks, by_name(quick=10, slow=50, fit=5), groups=groups, nodes=1)
    chain = facts_of(played.start(1, start_up=3, queue=700).run()).chain
    steps = [(link.span.task.spec.name, *(round(part) for part in link[1:])) for link in chain.links]
    assert steps == [("slow-0", 703, 0, 10, 50), ("fit", 0, 0, 0, 5)]
    assert "used 1 min 8 s of its 60 min" in advice(played)["queue"]


def test_waiting_through_an_earlier_job_is_waiting_for_room_and_the_time_until_a_resume_is_left_out():
    tasks = bag(task("a", cores=4), task("b", cores=4), task("c", cores=4))
    played = in_slurm(tasks, lambda _: Fate(40), nodes=1).start(1, queue=10).run(50).stop()
    chain = facts_of(played.resume(after=5000).start(1, queue=20).run()).chain
    assert (chain.submission.number, chain.was_resumed) == (1, True)
    assert [link[1:] for link in chain.links] == [pytest.approx((30, 0, 90, 40), abs=0.01)]


def test_lost_work_and_unused_cores_and_memory_get_advice():
    tasks = bag(task("cut", cores=4), task("lazy", cores=4, memory_mb=4000))
    played = in_slurm(tasks, lambda t: Fate(100, usage=Usage(100, 300)) if t.index else Fate(999))
    found = advice(played.start(2, node(memory_mb=8000)).run(110).stop())
    assert "checkpoint_signal" in found["failed"]
    assert "p/s/lazy held 4 cores and used 1." in found["idle_cores"]
    assert "Lower `mem_per_process` to 400" in found["idle_memory"]
    (usage,) = facts_of(played).usage
    assert (usage.cores_held, usage.cores_used, usage.memory_asked_mb, usage.peak_mb) == pytest.approx(
        (4, 1, 4000, 300)
    )


@pytest.mark.parametrize("seed", range(12))
def test_the_parts_add_up_with_shared_gpus_caps_retries_and_several_jobs(seed):
    chance = random.Random(seed)

    def some(number):
        for i in range(number):
            shape = chance.randint(1, 3), chance.randint(1, 3), chance.choice([0, 0.25, 0.5, 1])
            limit = chance.choice([None, None, RunningLimit("entry", 2)])
            yield task(f"t{i}", *shape, retries=1, limit=limit, duration=chance.choice([0, 0, 20]))

    pipelines = [pipeline(f"p{i}", stage("a", *some(6)), stage("b", *some(3))) for i in range(3)]
    played = Simulation(
        pipelines, lambda _: Fate(chance.uniform(1, 20), FAILURE if chance.random() < 0.2 else None)
    )
    rules = Rules(max_launches=chance.choice([0, 2]), max_multi_node=chance.choice([0, 1]))
    played.start(3, node(4, gpus=2), rules, start_up=2, walltime=45).run(40).stop()
    played.resume(after=100).start(4, node(4, gpus=2), rules, start_up=1, queue=50).run(15)
    assert idle(played)
    assert idle(played.run())
    advice(played)


@pytest.mark.parametrize(
    "stored", sorted((product.ROOT / "tests/stored").glob("format-*")), ids=lambda path: path.name
)
def test_the_parts_of_a_stored_session_add_up(stored):
    facts = Facts(Session(Path(shutil.copytree(stored / "session", "session")).absolute()), 2e9)
    idle_in(facts)
    assert facts.accounts.nodes.work > 0 and facts.chain.links
    assert sum(len(entry.tasks) for entry in facts.entries.all) == len(facts.state.tasks)
    assert {task for each in facts.submissions for task in each.reasons} >= set(
        facts.state.tasks.values()
    ) - {
        task for task in facts.state.tasks.values() if task.stage.pipeline.spec.services or not task.attempts
    }
