"""Follows what is free on a job's nodes as attempts come and go, and how much of that a launcher's caps keep idle."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Literal, NamedTuple

from ensemble.model.shape import WHOLE_GPU, Shape
from ensemble.scheduler.idle_job import IdleJob
from ensemble.views.job_nodes import Holding, NodeType
from ensemble.views.spans import AttemptSpan, JobSpan

_Fate = Literal["live", "lost", "released"]
_NOTHING = 1e-9


@dataclass(slots=True)
class _Node:
    kind: NodeType
    fate: _Fate = "live"
    cores: float = 0
    gpus: float = 0
    memory_mb: int = 0
    launches: int = 0
    spanning: int = 0
    """The launches that have other nodes too."""
    idle: float = 1
    room: "_Room | None" = None


class _Room(NamedTuple):
    """Stands for the nodes that have the same left."""

    idle: float
    cores: float
    gpus: float
    memory_mb: float
    is_at_cap: bool
    is_at_spanning_cap: bool


class JobRoom:
    """Holds the nodes of one job at one moment. Amounts are in nodes, and measured as in `views/accounts.py`."""

    def __init__(self, job: JobSpan) -> None:
        self._job, self._rules = job, job.rules
        self._nodes = {name: _Node(kind) for name, kind in job.nodes.items()}
        self.idle: dict[_Fate, float] = {"live": len(job.nodes), "lost": 0, "released": 0}
        self.attempts = self.nodes_in_use = self._launches = self._nodes_at_a_cap = 0
        self._rooms: Counter[_Room] = Counter()
        self._is_counting_rooms = False
        self._worths: dict[Shape, float] = {}

    @cached_property
    def empty(self) -> IdleJob:
        return IdleJob({name: kind.topology for name, kind in self._job.nodes.items()}, self._rules)

    @cached_property
    def _mean_node(self) -> tuple[float, float]:
        kinds = self._job.nodes.values()
        return sum(kind.cores for kind in kinds) / len(kinds), sum(kind.gpus for kind in kinds) / len(kinds)

    def worth(self, shape: Shape) -> float:
        """Returns how many nodes' worth such a task would keep busy, or 0 if it cannot run in this job."""
        if shape not in self._worths:
            needs, (cores, gpus) = self.empty.needs(shape), self._mean_node
            worth = max(needs.cores / cores, needs.gpus / (gpus or inf))
            self._worths[shape] = worth if self.empty.fits(shape) else 0
        return self._worths[shape]

    def has_cap_on(self, shape: Shape) -> bool:
        """Returns whether a cap can keep such a task waiting. Ask that before any attempt is added."""
        rules = self._rules
        has_cap = bool(rules.max_launches or rules.max_launches_per_node or rules.max_multi_node)
        if not (has_cap and self.empty.uses_launcher(shape)):
            return False
        if not self._is_counting_rooms:
            self._is_counting_rooms = True
            for node in self._nodes.values():
                self._recount(node)
        return True

    def add(self, span: AttemptSpan, sign: int) -> None:
        """Starts an attempt, or with -1 ends it."""
        shape, rules = span.attempt.shape, self._rules
        held = list(self._job.holdings(shape, span.attempt.layout))
        self.attempts += sign
        launches = 0
        if self._is_counting_rooms and (
            rules.launch_all or (shape.launched and (len(held) > 1 or not rules.node_local_mpi))
        ):
            launches = sign
            self._launches += sign
        for name, holding in held:
            node = self._nodes[name]
            self._take(node, holding, sign)
            if self._is_counting_rooms:
                node.memory_mb += sign * holding.exactly.memory_mb
                node.launches += launches
                node.spanning += launches * (len(held) > 1)
                self._recount(node)

    def give_up(self, name: str, fate: _Fate) -> None:
        if (node := self._nodes.get(name)) and node.fate != "released":
            self.idle[node.fate] -= node.idle
            self.idle[fate] += node.idle
            node.fate = fate
            if self._is_counting_rooms:
                self._recount(node)

    def kept_by_caps(self, ready: Mapping[Shape, int]) -> float:
        """Returns how much is idle that these launched tasks would fill, if the launcher had no caps."""
        is_at_cap = 0 < self._rules.max_launches <= self._launches
        if not (is_at_cap or self._nodes_at_a_cap):
            return 0
        most = wanted = 0.0
        for shape, tasks in ready.items():
            places = kept = 0.0
            for room, nodes in self._rooms.items():
                if ranks := self._ranks_in(room, shape):
                    places += ranks * nodes
                    if is_at_cap or room.is_at_cap or (room.is_at_spanning_cap and shape.ranks > 1):
                        kept += room.idle * nodes
            if kept:
                most = max(most, kept)
                wanted += min(tasks, places // shape.ranks) * self.worth(shape)
        return min(most, wanted)

    def _take(self, node: _Node, holding: Holding, sign: int) -> None:
        self.nodes_in_use -= node.cores > _NOTHING
        node.cores += sign * holding.cores
        node.gpus += sign * holding.gpus
        self.nodes_in_use += node.cores > _NOTHING
        idle = max(0, 1 - max(node.cores / node.kind.cores, node.gpus / (node.kind.gpus or 1)))
        self.idle[node.fate] += idle - node.idle
        node.idle = idle

    def _recount(self, node: _Node) -> None:
        if room := node.room:
            self._nodes_at_a_cap -= room.is_at_cap or room.is_at_spanning_cap
            self._rooms[room] -= 1
            if not self._rooms[room]:
                del self._rooms[room]
            node.room = None
        if node.fate == "live" and node.idle > _NOTHING:
            kind, rules = node.kind, self._rules
            node.room = room = _Room(
                round(node.idle, 9),
                round(kind.cores - node.cores, 6),
                round(kind.gpus - node.gpus, 6),
                (kind.topology.memory_mb or inf) - node.memory_mb,
                0 < rules.max_launches_per_node <= node.launches,
                0 < rules.max_multi_node <= node.spanning,
            )
            self._nodes_at_a_cap += room.is_at_cap or room.is_at_spanning_cap
            self._rooms[room] += 1

    def _ranks_in(self, room: _Room, shape: Shape) -> int:
        """Returns how many of a task's ranks fit there, by sums."""
        ranks = shape.ranks
        cores = shape.cores(self.empty.hardware[0].narrowest, self._rules.share_cores)
        pairs = (room.cores, cores), (room.gpus, shape.gpus / WHOLE_GPU), (room.memory_mb, shape.memory_mb)
        return int(min(free * ranks / needed for free, needed in pairs if needed) + 1e-6)
