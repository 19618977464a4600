"""`ensemble status`, on journals that the real core has written."""

import json

import msgspec
import pytest

from ensemble.model.task import FilePlace, RunningLimit, Transfer
from ensemble.pilot.core import events
from ensemble.scheduler.rules import Rules
from ensemble.session.messages import Request, Update
from ensemble.views.status import StatusView
from tests.support.simulator.played_session import Simulation
from tests.support.simulator.specs import after, bag, node, pipeline, stage, task
from tests.support.simulator.workers import FAILURE, Fate

COPY = (Transfer("copy", FilePlace("origin", "a"), FilePlace("task", "a")),)


def facts(played, *names):
    chosen = [played.named(name).spec.uid for name in names]
    observer = played.observer()
    found = StatusView(observer, played.now).as_json([observer.state.tasks[uid] for uid in chosen])
    return json.loads(msgspec.json.encode(found))


def text(played):
    return StatusView(played.observer(), played.now).text()


def why(played, name):
    waits = facts(played, name)["tasks"][0]["waits"]
    return waits and (waits["kind"], waits["message"])


def test_a_task_waits_for_the_queue_the_start_up_and_its_earlier_stage():
    played = Simulation([pipeline("p", stage("one", task("a"), task("b")), stage("two", task("c")))])
    assert why(played, "a")[0] == "queue"
    played.start(nodes={})
    assert why(played, "a")[0] == "start_up"
    played.tell(events.NodesJoined({"n": node()}, Rules()))
    assert why(played, "a") is None
    assert why(played, "c") == ("earlier_stage", "the earlier stage p/one has 2 unfinished tasks")


def test_a_task_waits_for_those_that_it_comes_after_and_for_its_copies():
    groups, runs = {}, [task(f"run-{i}", limit=RunningLimit("run", 2)) for i in range(4)]
    played = Simulation(bag(task("mean", after=after(*runs, groups=groups)), *runs), groups=groups)
    assert why(played, "mean") == ("queue", "the batch job has not started; it also comes after *")
    played.start()
    assert why(played, "run-2") == (
        "max_running",
        "`max_running` is 2, and so many of its copies are running",
    )
    assert "p/s/run-2 and 1 more: `max_running` is 2" in text(played)
    played.run(15)
    assert "p/s/mean: it comes after p/s/run-2, which is running, and 1 more unfinished task" in text(played)
    assert why(played, "mean")[0] == "after"


@pytest.mark.parametrize("restriction", ["after", "max_running"])
def test_the_estimate_heeds_tasks_that_have_to_run_in_turn(restriction):
    tasks = []
    for number in range(6):
        fields = {"after": after(tasks[-1]) if tasks else ()}
        tasks.append(
            task(f"t{number}", **(fields if restriction == "after" else {"limit": RunningLimit("t", 1)}))
        )
    played = Simulation([each for one in tasks for each in bag(one)]).start().run(14)
    assert facts(played)["finish"]["time"] == pytest.approx(played.run().state.ended, abs=0.01)


def test_a_task_waits_for_a_callback_and_for_a_suspended_pipeline():
    made = pipeline("p", stage("one", task("a"), callback=True), stage("two", task("b")))
    played = Simulation([made, pipeline("q", stage("s", task("long")))], lambda t: Fate(1 + 99 * t.index))
    played.start().run(5)
    assert why(played, "b") == ("callback", "the script has to answer the callback of p/one")
    assert "the script does not seem to run" in text(played)
    played.tell(Request("script", 1, Update(suspended={made.uid: True}, answered=made.uid)))
    assert why(played, "b")[0] == "suspended"


@pytest.mark.parametrize(
    ("running", "wanted", "message"),
    [
        ({"ranks": 7}, {"cores": 2}, "it needs 2 cores, and 1 core is free"),
        ({"ranks": 3, "gpus": 1}, {"gpus": 2}, "it needs 1 core and 2 GPUs, and 5 cores and 1 GPU are free"),
        ({"ranks": 2, "cores": 3}, {"cores": 2}, "2 cores are free, but not together"),
        (
            {"ranks": 2, "memory_mb": 700},
            {"memory_mb": 400},
            "400 MB of memory per rank, and no node has more than 300",
        ),
    ],
)
def test_a_shortage_is_given_in_numbers(running, wanted, message):
    played = Simulation(bag(task("first", **running), task("second", **wanted)))
    played.start(2, node(4, gpus=2, memory_mb=1000))
    assert why(played, "second")[0] == "resources"
    assert message in why(played, "second")[1]


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        (Rules(max_launches=1), "1 call of srun at once"),
        (Rules(max_launches_per_node=1), "1 call of srun on a node"),
    ],
)
def test_the_launcher_s_cap_is_named(rules, words):
    played = Simulation(bag(task("a", ranks=2), task("b", ranks=2))).start(1, rules=rules)
    assert why(played, "b") == ("launcher_cap", f"it would fit, but the machine allows only {words}")


def test_the_network_s_cap_is_named():
    played = Simulation(bag(task("a", ranks=5), task("b", ranks=5)))
    played.start(3, node(4), rules=Rules(max_multi_node=1))
    cap = "it would fit, but the machine's network allows only 1 task on a node to span several nodes"
    assert why(played, "b") == ("launcher_cap", cap)


def test_a_task_that_its_node_s_worker_starts_is_not_under_the_cap():
    played = Simulation(bag(task("local", ranks=2), task("wide", ranks=5), task("next", ranks=5)))
    played.start(4, rules=Rules(max_launches=1, node_local_mpi=True))
    assert why(played, "next")[0] == "launcher_cap"
    assert (played.named("local").state, played.named("wide").state) == ("RUNNING", "RUNNING")


def test_a_retry_pause_ends_when_status_says_so():
    played = Simulation(bag(task("t", retries=3, retry_pause=8)), lambda _: Fate(1, FAILURE)).start().run(12)
    assert why(played, "t") == ("retry_pause", "attempt 2 failed; the next is due in 14.0 s")
    assert (played.run(13.9).named("t").attempts, played.run(0.2).named("t").attempts) == (2, 3)


def test_staging_too_little_walltime_and_colocation():
    lead = task("lead", inputs=COPY)
    tasks = lead, task("beside", colocate=lead.uid), task("long", duration=500), task("out", outputs=COPY)
    tasks += task("big", cores=4, colocate="x"), task("small", colocate="x")
    played = (
        Simulation(bag(*tasks), lambda t: Fate(1 if t.spec.outputs else 50)).start(3, walltime=100).run(10)
    )
    assert why(played, "lead") == ("staging", "its inputs are being staged")
    assert why(played, "beside") == ("colocation", "it has to run beside p/s/lead, which has not started")
    assert why(played, "long")[0] == "walltime"
    assert "8 min 20 s, and 1 min 30 s of the walltime" in why(played, "long")[1]
    where = played.named("big").layout.node_of(0)
    assert (
        why(played, "small")[1] == f"it is confined to {where}, where it needs 1 core, and 0 cores are free"
    )
    assert facts(played)["cores"] == {"held": 4, "total": 12}  # `out` has given its core back.


def test_cores_and_gpus_in_use_count_shares_and_leave_out_lost_nodes():
    played = Simulation(bag(task("a", cores=0, gpus=0.25), task("b", cores=2, gpus=0.25)))
    played.start(3, node(4, gpus=2, threads=2), Rules(share_cores=True))
    played.tell(events.NodeLost("n2"))
    found = facts(played)
    assert (found["cores"], found["gpus"]) == ({"held": 2.5, "total": 8}, {"held": 0.5, "total": 4})
    assert "lost: n2" in text(played)


def test_nodes_may_differ():
    played = Simulation(bag(task("a", cores=6))).start(
        {"small": node(2), "large": node(8, gpus=1), "same": node(2)}
    )
    assert (facts(played)["cores"], facts(played)["gpus"]["total"]) == ({"held": 6, "total": 12}, 1)


def test_there_is_no_estimate_without_a_basis():
    played = Simulation(bag(task("a"), task("b"))).start().run(5)
    assert facts(played)["finish"] is None
    assert "no estimate" in text(played)


@pytest.mark.parametrize("rules", [Rules(), Rules(max_launches=2)])
@pytest.mark.parametrize("after", [11, 25, 38])
def test_the_estimate_is_exact_for_tasks_of_one_length(after, rules):
    played = Simulation(bag(*(task(f"t{i}", ranks=3) for i in range(17)))).start(3, rules=rules).run(after)
    finish = facts(played)["finish"]
    assert "similar tasks that finished" in finish["basis"]
    assert not finish["at_least"]
    assert finish["time"] == pytest.approx(played.run().state.ended, abs=0.01, rel=0)


def test_the_estimate_heeds_the_cap_on_tasks_across_nodes():
    played = Simulation(bag(*(task(f"t{i}", ranks=2, ranks_per_node=1) for i in range(9))))
    finish = facts(played.start(2, node(4), rules=Rules(max_multi_node=2)).run(11))["finish"]
    assert finish["time"] == pytest.approx(played.run().state.ended, abs=0.01, rel=0)


def test_the_estimate_follows_a_chain_of_stages_and_knows_what_it_lacks():
    stages = [stage(f"cycle-{i}", task("md")) for i in range(5)]
    played = Simulation([pipeline("p", *stages, stage("last", task("new", command="./other")))])
    finish = facts(played.start(walltime=45).run(14))["finish"]
    assert finish["time"] == pytest.approx(played.began + 50, abs=0.01, rel=0)
    assert finish["at_least"]
    assert "nothing to go by for 1 task" in finish["basis"]
    assert "no less than 36 s" in text(played)
    assert "after the walltime" in text(played)


def test_a_declared_duration_is_a_basis_until_it_is_far_exceeded():
    played = Simulation(bag(task("a", duration=30)), lambda _: Fate(500)).start().run(10)
    assert facts(played)["finish"]["basis"] == "from the `duration` of 1 task"
    assert "in about 20 s" in text(played)
    assert facts(played.run(100))["finish"] is None


def test_many_pipelines_and_stages_make_a_short_page_with_the_failures_on_it():
    pipelines = [
        pipeline(f"p{i}", stage(f"prepare-{i}", task("a")), stage("solve", task("b"))) for i in range(500)
    ]
    played = Simulation(pipelines, lambda t: Fate(10, FAILURE if t.index == 6 else None)).start().run(25)
    shown = text(played)
    assert len(shown.splitlines()) < 35
    assert "prepare-*" in shown
    assert "of 500 pipelines: 492 waiting, 8 running" in shown
    assert "p3/prepare-3/a: [exit] it exited with code 1" in shown.partition("Recent failures:")[2]
    assert [row["counts"]["DONE"] for row in facts(played)["stages"]] == [15, 0]


def test_a_resumed_session_shows_its_present_job():
    played = Simulation(bag(*(task(f"t{i}") for i in range(9)))).start(1).run(15).stop().resume(after=60)
    assert (facts(played)["state"], facts(played)["cores"]) == ("QUEUED", None)
    assert facts(played.start(3))["cores"] == {"held": 5, "total": 12}
