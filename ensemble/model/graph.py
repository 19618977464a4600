"""Says which tasks come after which, in a size that goes with the number of tasks.

A task waits for *groups*: the stage before its own, and those that its `after` names. So N producers and M consumers
cost N + M edges.
"""

import hashlib
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from ensemble.model.copies import models_in
from ensemble.model.task import PipelineSpec

Groups = Mapping[str, Sequence[str]]
"""The uids of each group's members, by the group's name. A group of one is not listed, and its name is that uid."""


def group_name(members: Sequence[str]) -> str:
    """Returns the name of the group of these uids, which is the same in whatever order they come."""
    if len(members) == 1:
        return members[0]
    return "#" + hashlib.sha256("\n".join(sorted(members)).encode()).hexdigest()[:20]


def members_of(group: str, groups: Groups) -> Sequence[str]:
    return groups.get(group, (group,))


class Awaited(NamedTuple):
    """Stands for one pattern or reference of an entry, with the number of tasks that it matches over all copies."""

    pattern: str
    tasks: int
    implied: bool


class EntryOrder(NamedTuple):
    """Says what the copies of one entry come after."""

    entry: str
    tasks: int
    after: Sequence[Awaited]


class Graph:
    """Holds the order of a workflow. Its nodes are the uids of tasks and stages, and the names of groups.

    A member of a group that is not among the `pipelines` is a node with nothing before it.
    """

    def __init__(self, pipelines: Iterable[PipelineSpec], groups: Groups) -> None:
        self.before: dict[str, Sequence[str]] = {}
        """For each node, those that it directly waits for."""
        for pipeline in pipelines:
            earlier: tuple[str, ...] = ()
            for stage in pipeline.stages:
                members: list[str] = []
                for task, uids in models_in(stage):
                    members += uids
                    named = [dependency.group for dependency in task.after]
                    self.before.update(dict.fromkeys(uids, (*named, *earlier) if named else earlier))
                    self.before.update((name, groups[name]) for name in named if name in groups)
                self.before[stage.uid] = [*members, *earlier]
                earlier = (stage.uid,)

    @cached_property
    def after(self) -> Mapping[str, Sequence[str]]:
        """Returns for each node those that directly wait for it, if there are any."""
        found: dict[str, list[str]] = {}
        for node, awaited in self.before.items():
            for each in awaited:
                found.setdefault(each, []).append(node)
        return found

    def in_order(self) -> list[str]:
        """Returns the nodes, each after all that it waits for. Those in a cycle, or after one, are left out."""
        awaited = {node: len(before) for node, before in self.before.items() if before}
        order = [node for node in {**self.after, **self.before} if node not in awaited]
        for node in order:  # It grows as it is read.
            for follower in self.after.get(node, ()):
                awaited[follower] -= 1
                if not awaited[follower]:
                    order.append(follower)
        return order

    def longest_ways(self, seconds: Mapping[str, float]) -> dict[str, float]:
        """Returns, for the nodes that take these `seconds`, the time from their start to the end of all after them."""
        ways: dict[str, float] = {}
        for node in reversed(self.in_order()):
            rest = max([ways.get(follower, 0) for follower in self.after.get(node, ())], default=0)
            ways[node] = seconds.get(node, 0) + rest
        return {node: ways.get(node, own) for node, own in seconds.items()}

    def downstream(self, roots: Iterable[str], unless: Container[str] = ()) -> dict[str, str]:
        """Returns the nodes that come after any of the `roots`, each with a nearest root. Ways end before `unless`."""
        return _reached(roots, self.after, unless)

    def upstream(self, roots: Iterable[str], unless: Container[str] = ()) -> dict[str, str]:
        """Does as `downstream`, in the other direction."""
        return _reached(roots, self.before, unless)


def _reached(
    roots: Iterable[str], edges: Mapping[str, Sequence[str]], unless: Container[str]
) -> dict[str, str]:
    found: dict[str, str] = {}
    line = [(root, root) for root in roots]
    for node, root in line:  # It grows as it is read.
        for neighbour in edges.get(node, ()):
            if neighbour not in found and neighbour not in unless:
                found[neighbour] = root
                line.append((neighbour, root))
    return found
