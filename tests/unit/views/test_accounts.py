"""Where the node-hours went."""

import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ensemble.journal.queries import ended_early
from ensemble.model.cause import Cause
from ensemble.model.task import FilePlace, Transfer
from ensemble.pilot.core import events
from ensemble.scheduler.rules import Rules
from ensemble.views.accounts import in_all, settle
from ensemble.views.spans import spans
from tests.support.simulator.played_session import Simulation
from tests.support.simulator.specs import bag, node, task
from tests.support.simulator.workers import FAILURE, Fate


def accounts(played):
    """For nodes, cores and GPUs: start-up, work, failed work and idle."""
    observer = played.observer()
    settled = in_all(
        settle(observer.state, *spans(observer.state, observer.config, played.now), played.now).values()
    )
    found = [(each.start_up, each.work, each.failed, each.idle) for each in settled]
    assert [sum(parts) for parts in found] == pytest.approx([each.total for each in settled], abs=1e-3)
    return [tuple(round(part, 3) for part in parts) for parts in found]


def test_two_jobs_with_a_retry_and_a_cut_off_task():
    fates = {
        ("whole", 1): Fate(10, FAILURE),
        ("whole", 2): Fate(20),
        ("half", 1): Fate(99),
        ("half", 2): Fate(30),
    }
    tasks = task("whole", cores=4, retries=1, retry_pause=2), task("half", cores=2)
    played = Simulation(bag(*tasks), lambda t: fates[t.spec.name, t.attempts])
    played.start(3, start_up=5, queue=1000).run(40).stop()
    played.resume(after=5000).start(1, start_up=3, queue=700).run()
    nodes, cores, gpus = accounts(played)
    # 3 nodes for 45 s and 1 for 33 s. Work: 20 + 30 / 2. Failed: 10 + 40 / 2.
    assert nodes == (18, 35, 30, 168 - 18 - 35 - 30)
    assert cores == tuple(4 * part for part in nodes)
    assert gpus == (0, 0, 0, 0)


def test_a_node_is_full_when_its_gpus_are_and_never_more_than_full():
    alone = Simulation(bag(task("gpu", gpus=2)), name="alone").start(1, node(8, gpus=2)).run()
    assert accounts(alone) == [(0, 10, 0, 0), (0, 10, 0, 70), (0, 20, 0, 0)]
    both = Simulation(
        bag(task("gpu", gpus=2), task("cpu", cores=4)), lambda t: Fate(9, FAILURE if t.index else None)
    )
    assert accounts(both.start(1, node(8, gpus=2)).run())[0] == (0, 6, 3, 0)


def test_a_rank_pays_for_its_whole_core_unless_cores_are_shared():
    for name, rules, work in (("own", Rules(), 10), ("shared", Rules(share_cores=True), 2.5)):
        played = Simulation(bag(task("t", cores=0)), name=name).start(1, node(2, threads=4), rules).run()
        assert accounts(played)[1] == (0, work, 0, 20 - work)


@pytest.mark.parametrize(("problem", "expected"), [(None, (0, 10, 0, 5)), ("no space", (0, 0, 10, 5))])
def test_staging_holds_no_cores_but_its_failure_loses_the_work(problem, expected):
    copy = Transfer("copy", FilePlace("task", "a"), FilePlace("origin", "a"))
    played = Simulation(bag(made := task("t", cores=4, outputs=(copy,)))).start(1).run(15)
    assert accounts(played.tell(events.Staged(made.uid, problem)))[0] == expected


def test_a_live_session_counts_up_to_now():
    assert accounts(Simulation(bag(task("t", cores=4))).start(2, start_up=1).run(4))[0] == (2, 4, 0, 4)


def test_a_job_whose_workers_never_came_is_all_start_up():
    played = Simulation(bag(task("t")), topology=node(4)).start({})
    played.record(*ended_early(played.state, played.now + 300, Cause("pilot", "no worker came"), 1))
    assert accounts(played)[:2] == [(600, 0, 0, 0), (2400, 0, 0, 0)]


@pytest.mark.parametrize(("ended", "lost"), [(25, 25), (-0.01, 0)])
def test_an_attempt_that_is_cut_off_is_failed_work_until_its_jobs_end(ended, lost):
    played = Simulation(bag(task("t", cores=4)), lambda t: Fate(1000)).start(1, start_up=2)
    played.record(*ended_early(played.state, played.now + ended, Cause("pilot", "it has gone"), 1))
    assert accounts(played)[0][1:] == (0, lost, 0)
    assert played.named("t").ended - played.named("t").started == lost


SHAPES = st.tuples(
    st.integers(1, 3), st.integers(1, 4), st.sampled_from([0, 0.5, 1]), st.integers(1, 9), st.booleans()
)


@settings(max_examples=40)
@given(st.lists(SHAPES, min_size=1, max_size=12))
def test_the_sums_agree_with_the_tasks_own_and_with_a_count_second_by_second(kinds):
    tasks = [task(f"t{i}", ranks, cores, gpus) for i, (ranks, cores, gpus, _, _) in enumerate(kinds)]
    with tempfile.TemporaryDirectory() as home:
        played = Simulation(
            bag(*tasks),
            lambda t: Fate(kinds[t.index][3], FAILURE if kinds[t.index][4] else None),
            began=1e9,
            home=home,
        )
        nodes, cores, gpus = accounts(played.start(3, node(4, gpus=2), start_up=2).run())
    for account, column in ((cores, 1), (gpus, 2)):
        for part, fails in ((1, False), (2, True)):
            assert account[part] == sum(
                kind[0] * kind[column] * kind[3] for kind in kinds if kind[4] == fails
            )
    busy = 0
    for second in range(round(played.began), round(played.now)):
        running = [each for each in played.state.tasks.values() if each.started <= second < each.ended]
        for name in played.state.nodes:
            here = [
                kinds[each.index] for each in running for rank in each.layout.ranks() if rank.node == name
            ]
            busy += max(sum(kind[1] for kind in here) / 4, sum(kind[2] for kind in here) / 2)
    assert nodes[1] + nodes[2] == pytest.approx(busy, abs=0.002)
