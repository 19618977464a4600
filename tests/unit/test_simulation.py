"""Whole sessions in the simulator, under faults of every kind. docs/architecture.md says what is checked."""

from collections import Counter
from functools import cache
from itertools import filterfalse

import pytest

from tests.support.simulator.faults import KINDS
from tests.support.simulator.pools import has_pools
from tests.support.simulator.world import World

BATCHES = [tuple(filterfalse(has_pools, range(first, first + 85))) for first in range(0, 340, 85)]
WITH_POOLS = tuple(filter(has_pools, range(280)))
WITH_RARE_FAULTS = (737,)
FAILED_BEFORE = {
    89: "a request's rename is repeated",
    147: "a crash empties session.json",
    353: "a client dies before it has committed its job's id",
    541: "the script seems silent after a suspension",
    569: "a task is colocated with one that has too little time",
    698: "a resume is overtaken by another",
    740: "the rename that ends a job is repeated after a client has committed",
    7199: "the disk fills as the next job is submitted",
    13931: "a task is canceled after it was stopped for the job's end",
    23774: "the job's end cuts off a task of a failed pipeline",
    37022: "the client before overwrites the heartbeat of the one that has resumed",
    53655: "the pilot meets an error after it has accepted a task's cancel",
    69810: "one hidden segment follows another",
    73687: "tasks and their session are canceled at once",
    75297: "a submitter that was taken for dead submits its rival's script",
    123950: "a pilot's segment stays hidden for longer than a cancel waits",
}
"""Seeds that have shown a fault. Each fault has a direct test too, since a seed's course can change."""


@cache
def faults_in(seeds):
    counts = Counter()
    for seed in seeds:
        world = World(seed)
        try:
            world.play()
        except Exception as error:
            raise AssertionError(f"see `python -m tests.support.simulator --replay {seed}`") from error
        counts += world.faults.counts
    return counts


@pytest.mark.parametrize("seeds", BATCHES, ids=lambda seeds: f"from {seeds[0]}")
def test_the_invariants_hold(seeds):
    assert faults_in(seeds)["start by a worker"] > len(seeds) / 6, "hardly any task was prefetched"


def test_the_invariants_hold_with_pools():
    assert faults_in(WITH_POOLS)["jobs side by side"] > len(WITH_POOLS) / 4


@pytest.mark.parametrize("seed", FAILED_BEFORE, ids=FAILED_BEFORE.get)
def test_a_seed_that_has_failed_before(seed):
    World(seed).play()


def test_every_kind_of_fault_happens():
    missing = KINDS.difference(*map(faults_in, [*BATCHES, WITH_POOLS, WITH_RARE_FAULTS]))
    # Any change can give the quick seeds other courses, which lack a rare kind.
    for seed in range(550, 1500):
        missing -= faults_in((seed,)).keys() if missing else set()
    assert not missing


def test_a_seed_takes_the_same_course_each_time():
    def course(seed):
        lines = []
        World(seed, trace=lines.append).play()
        return lines

    for seed in (0, 1, 11):
        assert course(seed) == course(seed) != course(seed + 1)
