"""Describes where each rank of a task runs."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from msgspec import Struct


class Slot(Struct, frozen=True, array_like=True, gc=False, cache_hash=True):
    """One rank's share of a node: operating-system CPU ids and node-level GPU ids."""

    cpus: tuple[int, ...]
    gpus: tuple[int, ...] = ()
    group: int = 0
    """Which of the task's programs the rank runs."""


class NodeRun(Struct, frozen=True, array_like=True, gc=False):
    """Nodes that follow one another in rank order and share one pattern of slots."""

    nodes: tuple[str, ...]
    slots: tuple[Slot, ...]

    @property
    def size(self) -> int:
        return len(self.nodes) * len(self.slots)

    @property
    def gpus(self) -> tuple[int, ...]:
        """Returns all of the task's GPUs on one of these nodes."""
        return tuple(sorted({gpu for slot in self.slots for gpu in slot.gpus}))


class Rank(NamedTuple):
    rank: int
    node: str
    slot: Slot


class Layout(Struct, frozen=True, array_like=True, gc=False):
    """Gives the node and the slot of every rank of a task.

    It is stored as runs, since a task may have 75,000 ranks in one pattern. No node appears twice.
    """

    runs: tuple[NodeRun, ...]

    @classmethod
    def from_nodes(cls, nodes: Iterable[tuple[str, tuple[Slot, ...]]]) -> "Layout":
        patterns = groupby(nodes, key=lambda node: node[1])
        return cls(tuple(NodeRun(tuple(name for name, _ in group), slots) for slots, group in patterns))

    @property
    def size(self) -> int:
        return sum(run.size for run in self.runs)

    @property
    def counts(self) -> list[int]:
        """Returns the number of ranks on each node."""
        return [len(slots) for _, slots in self.nodes()]

    @property
    def node_names(self) -> list[str]:
        return [node for run in self.runs for node in run.nodes]

    def nodes(self) -> Iterator[tuple[str, tuple[Slot, ...]]]:
        return ((node, run.slots) for run in self.runs for node in run.nodes)

    def ranks(self) -> Iterator[Rank]:
        places = ((node, slot) for node, slots in self.nodes() for slot in slots)
        return (Rank(rank, node, slot) for rank, (node, slot) in enumerate(places))

    def node_of(self, rank: int) -> str | None:
        for run in self.runs:
            if rank < run.size:
                return run.nodes[rank // len(run.slots)]
            rank -= run.size
        return None
