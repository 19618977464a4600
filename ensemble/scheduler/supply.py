"""Rules out most tasks of a busy job by quick tests, without a search. They never rule out one that fits."""

from collections.abc import Collection, Mapping
from math import inf

from ensemble.model.shape import WHOLE_GPU, RankShape, Shape
from ensemble.scheduler.node import Grain
from ensemble.scheduler.pool import Bucket


class Need:
    """Sums up the least that a shape takes, however it is laid out."""

    __slots__ = ("gpus", "groups", "largest", "threads")

    def __init__(self, shape: Shape) -> None:
        self.groups = shape.groups
        self.largest = max(shape.groups, key=lambda rank: rank.cpus)
        self.threads = shape.cpus
        self.gpus = shape.gpus


class Supply:
    """Sums up what some buckets hold at one moment."""

    def __init__(self, buckets: Mapping[Bucket, Collection[int]]) -> None:
        self._rooms = [(bucket.room, len(nodes)) for bucket, nodes in buckets.items()]
        self._threads = sum(room.threads * nodes for room, nodes in self._rooms)
        self._gpus = sum((room.gpus * WHOLE_GPU + sum(room.shares)) * nodes for room, nodes in self._rooms)
        self._most: dict[tuple[int, int], tuple[float, float]] = {}
        self._places: dict[tuple[int, int, int, int, int, Grain], int] = {}

    def covers(self, need: Need) -> bool:
        """Returns whether the need may be met.

        It goes by sums and maxima alone, since this is asked for every waiting shape whenever a task ends.
        """
        if need.threads > self._threads or need.gpus > self._gpus:
            return False
        rank = need.largest
        memory_mb, scratch_mb = self._most.get((rank.cores, rank.threads)) or self._most_beside(rank)
        return rank.memory_mb <= memory_mb and rank.scratch_mb <= scratch_mb

    def has_places(self, need: Need, grain: Grain) -> bool:
        """Returns whether each group would fit, if it were the only one."""
        return all(rank.count <= self.places_for(rank, grain) for rank in need.groups)

    def _most_beside(self, rank: RankShape) -> tuple[float, float]:
        """Returns the most memory and scratch on a node that has the CPUs for the rank; -1 if none has."""
        cores, threads = rank.cores, rank.cpus
        rooms = [room for room, _ in self._rooms if room.cores >= cores and room.threads >= threads]
        most = self._most[rank.cores, rank.threads] = (
            max([room.memory_mb if room.hardware.memory_mb else inf for room in rooms], default=-1),
            max([room.scratch_mb if room.hardware.scratch_mb else inf for room in rooms], default=-1),
        )
        return most

    def places_for(self, rank: RankShape, grain: Grain) -> int:
        key = rank.cores, rank.threads, rank.gpus, rank.memory_mb, rank.scratch_mb, grain
        if (places := self._places.get(key)) is None:
            least = rank.cpus
            rooms = (pair for pair in self._rooms if pair[0].threads >= least)
            places = self._places[key] = sum(nodes * room.places(rank, grain) for room, nodes in rooms)
        return places
