"""A quick test that rules out most tasks of a busy job without a search. It never rules out one that fits."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ensemble.scheduler.node import Grain
from ensemble.scheduler.pool import Shelf
from ensemble.scheduler.shape import WHOLE_GPU, RankShape, Shape


class Need(NamedTuple):
    """The least that a shape takes, however it is laid out."""

    rank_threads: int
    """Of its largest rank."""
    threads: int
    gpus: int
    groups: tuple[RankShape, ...]

    @classmethod
    def of(cls, shape: Shape) -> "Need":
        groups = shape.groups
        return cls(
            max(rank.cores or rank.threads for rank in groups),
            sum(rank.count * (rank.cores or rank.threads) for rank in groups),
            sum(rank.count * rank.gpus for rank in groups),
            groups,
        )


class Supply:
    """What some shelves hold at one moment. It stays an upper bound while tasks only start."""

    def __init__(self, shelves: Mapping[Shelf, Collection[int]]) -> None:
        self._rooms = [(shelf.room, len(nodes)) for shelf, nodes in shelves.items()]
        self._rooms.sort(key=lambda pair: -pair[0].threads)
        self._node_threads = self._rooms[0][0].threads if self._rooms else 0
        self._threads = sum(room.threads * nodes for room, nodes in self._rooms)
        self._gpus = sum((room.gpus * WHOLE_GPU + sum(room.shares)) * nodes for room, nodes in self._rooms)
        self._places: dict[tuple[int, int, int, int, int, Grain], int] = {}

    def covers(self, need: Need) -> bool:
        """By the sums alone."""
        return (
            need.rank_threads <= self._node_threads
            and need.threads <= self._threads
            and need.gpus <= self._gpus
        )

    def has_places(self, need: Need, grain: Grain) -> bool:
        """Whether each group would fit, if it were the only one."""
        return all(rank.count <= self._places_for(rank, grain) for rank in need.groups)

    def _places_for(self, rank: RankShape, grain: Grain) -> int:
        key = rank.cores, rank.threads, rank.gpus, rank.memory_mb, rank.scratch_mb, grain
        if (places := self._places.get(key)) is None:
            places, least = 0, rank.cores or rank.threads
            for room, nodes in self._rooms:
                if room.threads < least:
                    break
                places += nodes * room.places(rank, grain)
            self._places[key] = places
        return places
