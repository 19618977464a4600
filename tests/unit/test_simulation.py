"""Whole sessions in the simulator, under faults of every kind. docs/architecture.md says what is checked."""

from collections import Counter
from functools import cache

import pytest

from tests.support.simulator.faults import KINDS
from tests.support.simulator.world import World

BATCHES = [range(first, first + 100) for first in range(0, 400, 100)]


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


@pytest.mark.parametrize("seeds", BATCHES, ids=str)
def test_the_invariants_hold(seeds):
    assert faults_in(seeds)["start by a worker"] > len(seeds) / 4, "hardly any task was prefetched"


def test_these_seeds_have_every_kind_of_fault():
    assert sum(map(faults_in, BATCHES), Counter()).keys() == KINDS


def test_a_seed_takes_the_same_course_each_time():
    def course(seed):
        lines = []
        World(seed, trace=lines.append).play()
        return lines

    for seed in range(5):
        assert course(seed) == course(seed) != course(seed + 1)
