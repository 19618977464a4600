"""Asks the scheduler what a job's nodes can run, and shares out the work among jobs by those answers."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from math import inf

from ensemble.coordinator.core.scaler.backlog import Kind, Work
from ensemble.journal.jobs import Job
from ensemble.journal.pools import Pool
from ensemble.model.job import closing_seconds
from ensemble.model.shape import Shape
from ensemble.scheduler.idle_job import IdleJob
from ensemble.scheduler.rules import Rules
from resource_configs.topology import Topology

_ROUNDING = 1e-9


class Nodes:
    """Remembers what the scheduler says of each shape on some nodes."""

    def __init__(self, nodes: Mapping[str, Topology], rules: Rules) -> None:
        self.count = len(nodes)
        self._node, self._share_cores = next(iter(nodes.values()), None), rules.share_cores
        # The cap on launches is no reason for more nodes, nor for fewer.
        self._idle = IdleJob(nodes, rules._replace(max_launches=0)) if nodes else None
        self._at_once: dict[Shape, int] = {}
        self._worths: dict[Shape, tuple[float, ...]] = {}

    def at_once(self, shape: Shape) -> int:
        """Returns how many such tasks can run at one time; 0 if none fits."""
        if (most := self._at_once.get(shape)) is None:
            idle = self._idle
            most = self._at_once[shape] = max(1, idle.at_once(shape)) if idle and idle.fits(shape) else 0
        return most

    def worth(self, shape: Shape) -> tuple[float, ...]:
        """Returns how many nodes' worth of cores, of GPUs and of memory such a task takes."""
        if (worth := self._worths.get(shape)) is None:
            worth = shape.nodes_worth(self._node, self._share_cores) if self._node else (0, 0, 0)
            # Where nodes differ, the sums for the first of them may allow fewer tasks than the scheduler does.
            excess = max(1, max(worth) * self.at_once(shape) / max(1, self.count))
            worth = self._worths[shape] = tuple(each / excess for each in worth)
        return worth


def nodes_of(job: Job) -> Nodes:
    """Returns the nodes that a job has left, of those that it has reported."""
    gone = job.lost.keys() | job.released.keys()
    hardware = {place: node for node, places in job.hardware for place in places}
    nodes = {name: hardware[i] for i, name in enumerate(job.nodes) if i in hardware and name not in gone}
    return Nodes(nodes, job.rules or Rules())


class Room:
    """Tracks what is free in one job, by sums, while work is shared out."""

    def __init__(
        self, nodes: Nodes, pool: str | None, seconds: float, accepts: Callable[[Kind], bool] | None = None
    ) -> None:
        """A job without a `pool` takes any task that it `accepts`. It has so many `seconds` left."""
        self.nodes, self._pool, self.seconds, self._accepts = nodes, pool, seconds, accepts
        self._free = [float(nodes.count)] * 3
        self._shapes: dict[Shape, int] = {}
        self._fits: dict[tuple[str, Shape], bool] = {}

    def suits(self, kind: Kind) -> bool:
        """Returns whether the job could run such a task if it had no other."""
        if kind.seconds > self.seconds:
            return False
        if (fits := self._fits.get(key := (kind.pool, kind.shape))) is None:
            is_allowed = self._pool is None or kind.pool in ("", self._pool)
            fits = is_allowed and self.nodes.at_once(kind.shape) > 0
            fits = self._fits[key] = fits and (self._accepts is None or self._accepts(kind))
        return fits

    def fill(self, work: Work, sign: int = 1) -> None:
        """Counts tasks that run in the job; or with a `sign` of -1, takes them out again."""
        by_shape: Counter[Shape] = Counter()
        for kind, number in work.items():
            by_shape[kind.shape] += number
        for shape, number in by_shape.items():
            self._add(shape, sign * number)

    def take(self, work: Work) -> Work:
        """Removes from `work` what the job could start at once, and returns that.

        Tasks that name its pool go first, and then the large and long ones.
        Colocated ones wait for it even without room.
        """
        taken, worth = Work(), self.nodes.worth
        has_places = cache(self._places)
        suited = [kind for kind in work if self.suits(kind) and (kind.is_colocated or has_places(kind.shape))]
        full: set[Shape] = set()
        for kind in sorted(suited, key=lambda kind: (not kind.pool, -max(worth(kind.shape)), -kind.seconds)):
            number = 0 if kind.shape in full else min(work[kind], self._places(kind.shape))
            if number:
                self._add(kind.shape, number)
                taken[kind] = number
            if kind.is_colocated or number == work[kind]:
                del work[kind]
            else:
                work[kind] -= number
                full.add(kind.shape)
        return taken

    def _places(self, shape: Shape) -> int:
        places = self.nodes.at_once(shape) - self._shapes.get(shape, 0)
        if self._shapes.keys() - {shape}:
            for free, need in zip(self._free, self.nodes.worth(shape), strict=True):
                if need:
                    places = min(places, int(free / need + _ROUNDING))
        return max(0, places)

    def _add(self, shape: Shape, number: int) -> None:
        self._shapes[shape] = self._shapes.get(shape, 0) + number
        if not self._shapes[shape]:
            del self._shapes[shape]
        for resource, need in enumerate(self.nodes.worth(shape)):
            self._free[resource] -= number * need


class NewJobs:
    """Says what jobs of one pool could run, before they have started."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._nodes = lru_cache(maxsize=64)(self._build)

    def room(self, nodes: int | None = None, minutes: int | None = None) -> Room:
        """Returns the room in an empty job, which is the pool's largest but for what is given."""
        largest = self.pool.settings.job
        seconds = self._usable_seconds(minutes or largest.minutes)
        return Room(self._nodes(nodes or largest.nodes), self.pool.name, seconds)

    def nodes_for(self, work: Work, least: int = 1) -> int:
        """Returns the fewest nodes, from `least` on, that run all this at once; or the pool's, if none do."""

        def is_enough(nodes: int) -> bool:
            return Room(self._nodes(nodes), None, inf).take(work.copy()).total() == work.total()

        return least + bisect_left(range(least, self.pool.settings.job.nodes), True, key=is_enough)

    def nodes_for_each(self, work: Work, least: int) -> int:
        """Returns the fewest nodes, from `least` on, that each of these tasks fits by itself."""

        def is_enough(nodes: int) -> bool:
            return all(self._nodes(nodes).at_once(kind.shape) for kind in work)

        if is_enough(least):
            return least
        return least + bisect_left(range(least, self.pool.settings.job.nodes), True, key=is_enough)

    def minutes_for(self, seconds: float) -> int:
        """Returns the shortest walltime that leaves a task more than so many seconds."""
        minutes = max(1, int(seconds / 60))
        while self._usable_seconds(minutes) <= seconds:
            minutes += 1
        return minutes

    def _usable_seconds(self, minutes: int | None) -> float:
        if not minutes:
            return inf
        is_local = self.pool.settings.job.system == "local"
        return 60 * minutes - (0 if is_local else closing_seconds(60 * minutes))

    def _build(self, nodes: int) -> Nodes:
        return Nodes({f"node{i}": self.pool.node for i in range(nodes)}, self.pool.rules)
