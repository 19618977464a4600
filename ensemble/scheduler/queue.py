"""Which waiting task starts next.

Tasks are tried by priority, then by age, and any task that fits may overtake one that does not. That
costs the first in line nothing while older tasks are in its way. From the moment that only its
overtakers are, the nodes that it needs are drained. So it waits at most for one more round of them.
"""

import heapq
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ensemble.scheduler.node import Free, Grain, Hardware
from ensemble.scheduler.pool import NodePool, Placement
from ensemble.scheduler.shape import Rules, Shape
from launch_methods.layout import Layout
from resource_configs.topology import Topology


class _Amount(NamedTuple):
    threads: int = 0
    gpus: int = 0
    memory_mb: int = 0

    @classmethod
    def of(cls, parts: Iterable[Free]) -> "_Amount":
        threads = gpus = memory_mb = 0
        for part in parts:
            threads += part.cpus.bit_count()
            gpus += sum(part.gpus)
            memory_mb += part.memory_mb
        return cls(threads, gpus, memory_mb)

    def plus(self, other: "_Amount", sign: int = 1) -> "_Amount":
        return _Amount(self[0] + sign * other[0], self[1] + sign * other[1], self[2] + sign * other[2])


class _Fit(NamedTuple):
    """How a shape lies on the idle job."""

    grain: Grain
    amount: _Amount
    nodes: Mapping[Hardware, int]


class _Blocked:
    """The first task in line, since it was found not to fit."""

    def __init__(self, task: int, free: _Amount) -> None:
        self.task = task
        self.due = free
        """What would be free if nothing had overtaken it."""
        self.overtakers: set[int] = set()
        self.draining = False


class Scheduler:
    def __init__(self, nodes: Mapping[str, Topology], rules: Rules) -> None:
        self._pool = NodePool(nodes, rules)
        self._idle = NodePool(nodes, rules)
        self._free = _Amount.of(self._pool.free().values())
        self._fits: dict[Shape, _Fit | None] = {}
        self._waiting: dict[Shape, deque[tuple[int, int]]] = {}
        self._untried: set[Shape] = set()
        self._released = False
        self._withdrawn: set[int] = set()
        self._running: dict[int, Placement] = {}
        self._blocked: _Blocked | None = None
        self._tickets = 0

    def idle_layout(self, shape: Shape) -> Layout | None:
        """Where the task would run if it had the job to itself; None if it can never run."""
        fit = self._fit(shape)
        placement = self._idle.find(shape, fit.grain) if fit else None
        return placement.layout if placement else None

    def fits(self, shape: Shape) -> bool:
        return self._fit(shape) is not None

    def submit(self, task: int, shape: Shape) -> None:
        """The shape must be one that `fits`."""
        if shape not in self._waiting:
            self._waiting[shape] = deque()
            self._untried.add(shape)
        self._waiting[shape].append((self._tickets, task))
        self._tickets += 1

    def withdraw(self, task: int) -> None:
        """Takes a waiting task out of line."""
        self._withdrawn.add(task)
        if self._blocked and self._blocked.task == task:
            self._unblock()

    def release(self, task: int) -> None:
        placement = self._running.pop(task)
        self._pool.give_back(placement)
        amount = _Amount.of(held for node, held in placement.held if node in self._pool.free())
        self._free = self._free.plus(amount)
        if self._blocked and task not in self._blocked.overtakers:
            self._blocked.due = self._blocked.due.plus(amount)
        elif self._blocked:
            self._blocked.overtakers.remove(task)
        self._released = True

    def remove_node(self, name: str) -> list[int]:
        """Returns the waiting tasks that no longer fit the job; they are out of line."""
        self._unblock()
        self._pool.remove(name)
        self._idle.remove(name)
        self._free = _Amount.of(self._pool.free().values())
        self._fits.clear()
        lines = [self._waiting.pop(shape) for shape in list(self._waiting) if not self.fits(shape)]
        return [task for line in lines for _, task in line if task not in self._withdrawn]

    def schedule(self) -> list[tuple[int, Layout]]:
        """Places all that can start now. Only the first task of each shape is ever tried."""
        if not (self._released or self._untried):
            return []
        started = []
        line = [entry for shape in list(self._waiting) if (entry := self._first(shape))]
        heapq.heapify(line)
        leading = True
        while line:
            _, _, task, shape = heapq.heappop(line)
            if leading and self._blocked and self._blocked.task != task:
                self._unblock()  # A task of higher priority has come.
            worth_trying = self._released or shape in self._untried
            if placement := self._find(shape, leading) if worth_trying else None:
                self._start(task, shape, placement, leading)
                started.append((task, placement.layout))
                if entry := self._first(shape):
                    heapq.heappush(line, entry)
            elif leading:
                self._block(task, shape)
                leading = False
        self._released = False
        self._untried.clear()
        return started

    def _fit(self, shape: Shape) -> _Fit | None:
        if shape not in self._fits:
            self._fits[shape] = None
            # Ranks of one task share a core only if the task cannot fit otherwise.
            for grain in Grain:
                if placement := self._idle.find(shape, grain):
                    parts = [held for _, held in placement.held]
                    self._fits[shape] = _Fit(grain, _Amount.of(parts), Counter(p.hardware for p in parts))
                    break
        return self._fits[shape]

    def _first(self, shape: Shape) -> tuple[int, int, int, Shape] | None:
        line = self._waiting[shape]
        while line and line[0][1] in self._withdrawn:
            self._withdrawn.remove(line.popleft()[1])
        if line:
            return -shape.priority, *line[0], shape
        del self._waiting[shape]
        return None

    def _find(self, shape: Shape, leading: bool) -> Placement | None:
        fit = self._fit(shape)
        assert fit is not None, "only tasks that fit are submitted"
        if not self._free.threads:
            return None
        placement = self._pool.find(shape, fit.grain, use_reserved=leading)
        if placement is None and fit.grain is Grain.CORES and self._pool.rules.share_cores:
            placement = self._pool.find(shape, Grain.THREADS, use_reserved=leading)
        return placement

    def _start(self, task: int, shape: Shape, placement: Placement, leading: bool) -> None:
        self._waiting[shape].popleft()
        self._pool.take(placement)
        self._running[task] = placement
        self._free = self._free.plus(_Amount.of(held for _, held in placement.held), -1)
        if self._blocked and leading:
            self._unblock()
        elif self._blocked:
            self._blocked.overtakers.add(task)

    def _block(self, task: int, shape: Shape) -> None:
        blocked = self._blocked = self._blocked or _Blocked(task, self._free)
        fit = self._fit(shape)
        assert fit is not None, "only tasks that fit are submitted"
        only_overtakers_run = len(blocked.overtakers) == len(self._running)
        its_turn = only_overtakers_run or all(
            due >= need for due, need in zip(blocked.due, fit.amount, strict=True)
        )
        # While nothing has overtaken it, the free resources are just scattered, and others may use them.
        if its_turn and blocked.overtakers and not blocked.draining:
            blocked.draining = True
            self._pool.reserve(self._pool.nearest_to_free(fit.nodes, gpus_first=fit.amount.gpus > 0))

    def _unblock(self) -> None:
        if self._blocked and self._blocked.draining:
            self._pool.reserve(())
            self._released = True
        self._blocked = None
