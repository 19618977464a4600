"""The coordinator's core together with the pilots' cores, while orders and reports take their time."""

import random
from collections import Counter

import pytest

from ensemble.journal import records
from ensemble.journal.pools import Pools
from ensemble.model.states import DONE
from tests.support.simulator.many_jobs import Grant, ManyJobs, pool
from tests.support.simulator.specs import bag, node, task
from tests.support.simulator.workers import Fate


def span(state):
    tasks = state.tasks.values()
    return max(each.ended for each in tasks) - min(each.started for each in tasks)


@pytest.mark.parametrize(("seconds", "slowest"), [(0.25, 1), (2, 1), (5, 15)])
def test_a_backlog_keeps_the_cores_busy_with_short_tasks(seconds, slowest):
    rng, pools = random.Random(0), Pools((pool("", node(2), 1, minutes=600),))
    session = ManyJobs(
        bag(*(task(f"t{i}") for i in range(800))),
        pools,
        lambda _: Fate(seconds),
        delay=lambda: rng.uniform(0.1, 1) * slowest,
    )
    assert session.run(36_000).state == DONE
    assert 400 * seconds / span(session.state) > 0.9


def test_long_tasks_in_the_backlog_of_one_job_go_to_one_that_starts_later():
    short, long = [task(f"short{i}") for i in range(100)], [task(f"long{i}") for i in range(8)]
    session = ManyJobs(
        bag(*short, *long),
        Pools((pool("", node(4), 1, max_jobs=2),)),
        lambda each: Fate(600 if each.spec.name.startswith("long") else 0.5),
        lambda job: Grant(wait=1 if job.number == 1 else 60, clock=300 * job.number),
    )
    recalled = []
    session.listeners.append(
        lambda record: isinstance(record, records.TasksRecalled) and recalled.append(record)
    )
    state = session.run(700)
    assert state.state == DONE
    assert Counter(state.tasks[each.uid].job for each in long) == {1: 4, 2: 4}
    assert [(len(record.uids), record.job) for record in recalled] == [(4, 1)]


def test_a_job_keeps_the_order_of_the_session_for_tasks_that_come_to_it_late():
    """Small tasks wait in the job while it drains for the first wide one. The second is older than they are."""
    small, wide = [task(f"small{i}") for i in range(9)], [task(f"wide{i}", cores=4) for i in range(2)]
    seconds = {"small0": 1000, "small1": 1500, "small2": 1500, "small3": 1500}
    session = ManyJobs(
        bag(small[0], *wide, *small[1:]),
        Pools((pool("", node(4), 1, minutes=600),)),
        lambda each: Fate(seconds.get(each.spec.name, 1000)),
        step_seconds=2,
    )
    started = [each.spec.name for each in sorted(session.run().tasks.values(), key=lambda each: each.started)]
    assert started[4:7] == ["wide0", "wide1", "small4"]
