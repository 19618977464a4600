"""What the assignment promises for any jobs and tasks. Each job has a real scheduler, and its orders are late."""

import random
from collections import deque
from math import inf

import pytest
from msgspec.structs import replace

from ensemble.coordinator.core.ready_tasks import ReadyTasks
from ensemble.journal import records
from ensemble.model.states import DONE, RUNNING
from ensemble.scheduler.queue import Scheduler
from tests.support.assignment_bench import RULES, Bench, with_priority
from tests.support.cost import lines_run
from tests.support.simulator.specs import node, task

NODES = node(4), node(8, memory_mb=1000), node(4, gpus=2)


class PlayedJob:
    """Starts its tasks where a scheduler places them, and returns those that are recalled or too late."""

    def __init__(self, bench, nodes, kind, pool="", seconds=None, lag=0):
        self.bench, self.lag = bench, lag
        self.job = bench.job(nodes, kind, pool, seconds)
        self.scheduler = Scheduler(dict.fromkeys(self.job.nodes, kind), RULES)
        self.orders, self.waiting, self.ends = deque(), {}, {}

    def could_run(self, each, time=None):
        spec, time = each.spec, self.bench.context.now if time is None else time
        has_time = time + spec.duration <= (self.job.deadline or inf)
        return spec.pool in ("", self.job.pool) and has_time and self.scheduler.idle.fits(spec.shape)

    def play(self, seconds_of):
        bench, now = self.bench, self.bench.context.now
        for name in [name for name, end in self.ends.items() if end <= now]:
            del self.ends[name]
            self.scheduler.release(bench.tasks[name].index)
            bench.end(name)
        while self.orders and self.orders[0][0] + self.lag <= now:
            _, assigned, recalled = self.orders.popleft()
            for each in map(bench.tasks.get, assigned):
                self.waiting[each.index] = each
                self.scheduler.submit(each.index, each.spec.shape)
            for each in map(bench.tasks.get, recalled):
                if self.waiting.pop(each.index, None):
                    self.scheduler.withdraw(each.index)
                    bench.give_back(each.spec.name)
        for index, _ in self.scheduler.schedule():
            name = (each := self.waiting.pop(index)).spec.name
            if self.could_run(each):
                bench.start(name)
                self.ends[name] = now + seconds_of(name)
            else:
                self.scheduler.release(index)
                bench.give_back(name)

    def die(self):
        self.bench.state.apply(records.JobClosing(0, "own", job=self.job.number))
        if held := [each.spec.name for each in self.bench.assignment.held_by(self.job)]:
            self.bench.give_back(*held)
        self.bench.state.apply(records.JobEnded(self.bench.context.now, job=self.job.number))


def step(bench, jobs, seconds_of):
    """Plays a second, and checks that each task goes only where it can run."""
    given = bench.step(1)
    for played in jobs:
        assigned = given.pop(played.job.number, [])
        assert all(played.could_run(bench.tasks[name], played.job.heard.latest) for name in assigned)
        played.orders.append((bench.context.now, assigned, bench.recalled.get(played.job.number, [])))
    assert not given
    for played in jobs:
        if not bench.assignment.held_by(played.job):
            free = (each for each in bench.tasks.values() if each.state != DONE and not each.holder)
            assert not any(map(played.could_run, free))
    for played in jobs:
        played.play(seconds_of)


def random_task(rng, name):
    fields = rng.choice(
        [{}, {}, {"cores": 3}, {"cores": 2}, {"ranks": 8}, {"gpus": 1}, {"gpus": 0.5}, {"memory_mb": 600}]
    )
    fields |= rng.choice(
        [{}, {}, {"pool": "a"}, {"duration": rng.randint(1, 40)}, {"colocate": rng.choice("xy")}]
    )
    return with_priority(task(name, **fields), rng.choice([0, 0, 0, 1]))


@pytest.mark.parametrize("seed", range(20))
def test_all_tasks_run_once_where_they_may_while_jobs_and_coordinators_come_and_go(seed):
    rng, bench, jobs = random.Random(seed), Bench(), []
    seconds = {f"t{i}": rng.choice([1, 1, 3, 25]) for i in range(80)}
    made = [random_task(rng, name) for name in seconds]
    arrivals = deque(
        replace(each, colocate=rng.choice(made).uid) if rng.random() < 0.1 else each for each in made
    )
    for _ in range(80):
        if arrivals and rng.random() < 0.2:
            bench.add(*(arrivals.popleft() for _ in range(min(20, len(arrivals)))))
        if rng.random() < 0.15:
            kind, pool, limit = rng.choice(NODES), rng.choice("ab"), rng.choice([None, 30])
            jobs.append(PlayedJob(bench, rng.randint(1, 3), kind, pool, limit, lag=rng.choice([0, 1, 9])))
        for played in list(jobs):
            if rng.random() < 0.02 or bench.context.now + 1 >= (played.job.deadline or inf):
                jobs.remove(played)
                played.die()
        if rng.random() < 0.03:
            bench.hand_over()
        step(bench, jobs, seconds.get)
    for played in [played for played in jobs if played.job.deadline]:
        jobs.remove(played)
        played.die()
    bench.add(*arrivals)
    jobs.append(PlayedJob(bench, 4, node(8, gpus=2), "a"))
    while bench.state.unfinished:
        assert bench.context.now < 1000
        step(bench, jobs, seconds.get)
    assert bench.state.counts[DONE] == 80
    assert bench.assignment.ready_classes() == {}
    # Nothing is left in the accounts, so each job gets just what it can start.
    bench.step(10_000)
    bench.many("probe", 400)
    given, one_core = bench.step(), bench.tasks["probe0"].spec.shape
    for played in jobs:
        assert len(given[played.job.number]) == played.scheduler.idle.at_once(one_core)


@pytest.mark.parametrize("seed", range(3))
def test_a_task_of_a_whole_job_starts_within_two_rounds_of_small_ones_and_the_other_job_stays_full(seed):
    rng, bench = random.Random(seed), Bench()
    jobs = [PlayedJob(bench, 3, node(), lag=1) for _ in range(2)]
    bench.many("before", 24)
    bench.add(task("whole", ranks=12))
    bench.many("after", 500)
    busy = []
    while bench.tasks["whole"].state != RUNNING:
        assert bench.context.now <= 2 * 40 + 5
        step(bench, jobs, lambda _: rng.randint(20, 40))
        busy.append(max(len(played.ends) for played in jobs))
    assert sum(busy[1:]) >= 0.9 * 12 * len(busy[1:])


@pytest.mark.parametrize("seed", range(5))
def test_a_line_gives_the_first_task_for_which_the_time_is_enough(seed):
    rng, bench, ready, expected = random.Random(seed), Bench(), ReadyTasks(), {}
    bench.add(*(task(f"t{i}", duration=rng.choice([0, 5, rng.randint(1, 99)])) for i in range(40)))
    for turn in range(400):
        each = rng.choice(list(bench.tasks.values()))
        if rng.random() < 0.6:
            ready.add(each, way := rng.randint(0, 3), turn)
            expected[each] = -way, turn
        else:
            ready.remove(each)
            expected.pop(each, None)
        time_left = rng.randint(0, 100)
        first = min((t for t in expected if t.spec.duration <= time_left), key=expected.get, default=None)
        found = [ticket.task for line in ready.lines.values() if (ticket := line.first(time_left))]
        assert found == ([first] if first else [])
        assert sum(ready.classes().values()) == len(ready) == len(expected)


@pytest.mark.parametrize("is_timed", [False, True])
def test_a_step_costs_no_more_with_more_ready_tasks(is_timed):
    def cost(count):
        rng, bench = random.Random(0), Bench()
        bench.job(seconds=5000)
        bench.add(*(task(f"t{i}", duration=is_timed * rng.uniform(60, 3600)) for i in range(count)))
        bench.run()
        bench.step(3000)
        bench.end("t0")
        return lines_run(bench.step)

    assert cost(5000) <= 1.2 * cost(50)
