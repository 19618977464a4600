"""Patterns and the search for cycles, against plain definitions of both."""

import random
import re

import pytest

from ensemble.exceptions import Refused
from ensemble.workflow import cycles
from ensemble.workflow.patterns import Names
from ensemble.workflow.task_index import find_tasks
from tests.support.yaml_reading import read


@pytest.mark.parametrize("size", [10, 1500])
def test_a_pattern_finds_what_a_regular_expression_does(size):
    chance = random.Random(size)

    def text(longest):
        return "".join(chance.choices("ab-*[", k=chance.randint(0, longest)))

    items = [(text(7), number) for number in range(size)]
    names, found = Names(items), 0
    for _ in range(200):
        pattern = tuple(text(2) for _ in range(chance.randint(1, 4)))
        matches = re.compile(".*".join(map(re.escape, pattern))).fullmatch
        expected = [number for name, number in items if matches(name)]
        assert names.matching(pattern) == expected, pattern
        found += bool(expected)
    assert found > 20


def test_many_stars_do_not_backtrack():
    assert Names([("a" * 5000, 1)]).matching(("", *"a" * 200, "b", "")) == []


def test_components_are_the_sets_of_nodes_that_reach_each_other():
    chance = random.Random(1)
    for _ in range(300):
        nodes = list("abcdefgh")
        edges = {node: chance.sample([n for n in nodes if n != node], chance.randint(0, 2)) for node in nodes}
        reach = {node: set(edges[node]) for node in nodes}
        for _ in nodes:
            reach = {node: found.union(*(reach[each] for each in found)) for node, found in reach.items()}
        expected = {frozenset(b for b in reach[a] if a in reach[b]) for a in nodes} - {frozenset()}
        assert set(map(frozenset, cycles.components(nodes, edges.get))) == expected
        for start in map(min, expected):
            way = cycles.shortest_cycle(start, edges.get)
            assert way[0] == start
            assert all(b in edges[a] for a, b in zip(way, [*way[1:], start], strict=True))


def test_a_cycle_may_be_longer_than_the_limit_of_recursion():
    def edges(node):
        return [str((int(node) + 1) % 20_000)]

    assert list(map(len, cycles.components(["0"], edges))) == [20_000]
    assert len(cycles.shortest_cycle("0", edges)) == 20_000


def test_a_command_s_pattern_may_mean_any_stage_and_pipeline():
    stages = [{"name": name, "tasks": [{"name": "md", "command": "x"}]} for name in ("one", "two")]
    document = {"pipelines": [{"name": "p{{n}}", "sweep": {"n": [1, 2]}, "stages": stages}]}
    pipelines = read(document).workflow.pipelines
    found = find_tasks(pipelines, ["m*", "two/md", "p2/*/md", "task.000002"])
    assert [[int(uid[-1]) for uid in uids] for uids in found] == [[0, 1, 2, 3], [1, 3], [2, 3], [2]]
    with pytest.raises(Refused, match=r"twoo/md: there is no stage 'twoo'\. Did you mean 'two'"):
        find_tasks(pipelines, ["twoo/md"])
