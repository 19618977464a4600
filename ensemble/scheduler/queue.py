"""Which waiting task starts next.

Tasks are tried by priority, then by age, and any task that fits may overtake one that does not. That
costs the first in line nothing while earlier tasks are in its way. From the moment that only its
overtakers are, the nodes that it needs are drained. So it waits at most for one more round of them.
"""

import heapq
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import NamedTuple

from ensemble.scheduler.node import Grain, Hardware, hardware_of
from ensemble.scheduler.pool import NodePool, Placement
from ensemble.scheduler.search import Search, Terms
from ensemble.scheduler.shape import Rules, Shape
from ensemble.scheduler.waiting import Ticket, Waiting, unranked
from launch_methods.layout import Layout
from resource_configs.topology import Topology


class _Fit(NamedTuple):
    """How a shape lies on the idle job."""

    terms: Terms
    placement: Placement


class _Drain:
    """The place that is being cleared for the first task in line."""

    def __init__(self, ticket: Ticket, placement: Placement) -> None:
        self.ticket, self.placement = ticket, placement
        self._awaited = list(placement.held)

    def is_clear(self, pool: NodePool) -> bool:
        # Nodes that were seen clear are left out, or each task that ends would cost a walk over all.
        while self._awaited and pool.has(*self._awaited[-1], self.placement.launched):
            self._awaited.pop()
        return not self._awaited and pool.admits(self.placement)


class Scheduler:
    def __init__(self, nodes: Mapping[str, Topology], rules: Rules) -> None:
        self._rules = rules
        self._names = list(nodes)
        self._hardware = _hardware(nodes)
        self._idle = self._new_pool()
        self._fits: dict[Shape, _Fit | None] = {}
        self._waiting = Waiting()
        self._untried: set[Shape] = set()
        self._try_all = False
        self._running: dict[int, Placement] = {}
        self._launches = 0
        self._overtakers: dict[int, Ticket] = {}
        """The running tasks that `_due` leaves out. Every task starts as one; `_catch_up` corrects that."""
        self._overtaker_heap: list[Ticket] = []
        self._drain: _Drain | None = None

    # Made on first use, since sizing a job builds many schedulers only to ask them what fits.
    @cached_property
    def _pool(self) -> NodePool:
        return self._new_pool()

    @cached_property
    def _due(self) -> NodePool:
        """What would be free if nothing had overtaken the first in line."""
        return self._new_pool()

    def _new_pool(self) -> NodePool:
        return NodePool(self._hardware, self._rules.max_launches_per_node)

    def idle_layout(self, shape: Shape) -> Layout | None:
        """Where the task would run if it had the job to itself; None if it can never run."""
        fit = self._fit(unranked(shape))
        return fit.placement.layout if fit else None

    def fits(self, shape: Shape, only: frozenset[str] | None = None) -> bool:
        return self._fit(unranked(shape)) is not None

    def occupy(self, shape: Shape) -> Layout | None:
        """Takes a place for good, before any task is submitted. None if there is none."""
        if (fit := self._fit(unranked(shape))) is None:
            return None
        for pool in (self._pool, self._idle, self._due):
            pool.take(fit.placement)
        self._fits.clear()
        return fit.placement.layout

    def submit(
        self, task: int, shape: Shape, only: frozenset[str] | None = None, avoid: Collection[str] = ()
    ) -> None:
        """The shape must be one that `fits`. A task that has been released or withdrawn may come again."""
        if ticket := self._waiting.add(task, shape):
            self._untried.add(ticket.shape)

    def withdraw(self, task: int) -> None:
        """Takes a task out of line, if it waits."""
        if self._waiting.heads and self._waiting.heads[0].task == task:
            self._try_all = True  # The next in line may be due a drain.
        if self._drain and self._drain.ticket.task == task:
            self._stop_draining()
        self._waiting.remove(task)

    def release(self, task: int) -> None:
        placement = self._running.pop(task)
        self._launches -= placement.launched
        self._pool.give_back(placement)
        if self._overtakers.pop(task, None) is None:
            self._due.give_back(placement)
        self._try_all = True

    def remove_node(self, name: str) -> list[int]:
        """Returns the waiting tasks that no longer fit the job; they are out of line.

        Tasks that run on the node keep their other nodes until they are released.
        """
        self._stop_draining()
        node = self._names.index(name)
        for pool in (self._pool, self._idle, self._due):
            pool.remove(node)
        self._fits.clear()
        self._try_all = True
        shapes = [ticket.shape for ticket in self._waiting.heads if not self.fits(ticket.shape)]
        stranded = [task for shape in shapes for task in self._waiting.tasks(shape)]
        for task in stranded:
            self._waiting.remove(task)
        return stranded

    def schedule(self) -> list[tuple[int, Layout]]:
        """Places all that can start now."""
        if not (self._try_all or self._untried):
            return []
        started = []
        heads, passed = self._waiting.heads, 0
        # When a task starts, the next of its line joins `heads`, never before the ones already passed.
        while passed < len(heads):
            ticket, leading = heads[passed], passed == 0
            worth_trying = self._try_all or ticket.shape in self._untried
            if worth_trying and (placement := self._place(ticket, leading)):
                self._start(ticket, placement)
                started.append((ticket.task, placement.layout))
                continue
            if leading and worth_trying:
                self._hold(ticket)
            if worth_trying and self._pool.is_full():
                break
            passed += 1
        self._try_all = False
        self._untried.clear()
        return started

    def _fit(self, shape: Shape) -> _Fit | None:
        if shape not in self._fits:
            self._fits[shape] = None
            # Ranks of one task share a core only if the task cannot fit otherwise.
            exactness = (True, False) if shape.ranks_per_node else (False,)
            for terms in (Terms(grain, exact) for exact in exactness for grain in Grain):
                if placement := self._search(self._idle, shape, terms, use_reserved=True):
                    self._fits[shape] = _Fit(terms, placement)
                    break
        return self._fits[shape]

    def _search(self, pool: NodePool, shape: Shape, terms: Terms, use_reserved: bool) -> Placement | None:
        carved = Search(pool, self._rules, shape, terms, use_reserved).run()
        if not carved:
            return None
        layout = Layout.from_nodes((self._names[node], carving.slots) for node, carving in carved)
        held = tuple((node, carving.held) for node, carving in carved)
        return Placement(layout, held, self._rules.launches(shape))

    def _find(self, pool: NodePool, shape: Shape, use_reserved: bool) -> Placement | None:
        fit = self._fit(shape)
        assert fit is not None, "only tasks that fit are submitted"
        placement = self._search(pool, shape, fit.terms, use_reserved)
        if placement is None and fit.terms.grain is Grain.CORES and self._rules.share_cores:
            placement = self._search(pool, shape, fit.terms._replace(grain=Grain.THREADS), use_reserved)
        # The search is greedy for mixed groups and may miss what it once found; no task may wait for ever.
        others = len(self._running) - (len(self._overtakers) if pool is self._due else 0)
        return fit.placement if placement is None and use_reserved and not others else placement

    def _is_capped(self, shape: Shape, kept: int = 0) -> bool:
        return 0 < self._rules.max_launches <= self._launches + kept and self._rules.launches(shape)

    def _place(self, ticket: Ticket, leading: bool) -> Placement | None:
        drain = self._drain
        # A drain keeps a launch for its task too, or the cleared nodes would wait for one.
        if self._is_capped(ticket.shape, kept=bool(drain and drain.placement.launched and not leading)):
            return None
        placement = self._find(self._pool, ticket.shape, use_reserved=leading)
        if placement is None and drain and drain.ticket is ticket and drain.is_clear(self._pool):
            return drain.placement
        return placement

    def _start(self, ticket: Ticket, placement: Placement) -> None:
        self._waiting.remove(ticket.task)
        self._pool.take(placement)
        self._running[ticket.task] = placement
        self._launches += placement.launched
        self._overtakers[ticket.task] = ticket
        heapq.heappush(self._overtaker_heap, ticket)
        if len(self._overtaker_heap) > 2 * len(self._overtakers) + 64:
            self._overtaker_heap = sorted(self._overtakers.values())
        if self._drain and self._drain.ticket is ticket:
            self._stop_draining()
        elif self._drain and self._drain.ticket > ticket:
            self._try_all = True  # It may have taken the place that was being cleared.

    def _hold(self, ticket: Ticket) -> None:
        """The first in line cannot start. Drains nodes for it if only its overtakers are in the way."""
        moved = self._catch_up(ticket)
        capped = self._is_capped(ticket.shape)
        if (drain := self._drain) is not None:
            if drain.ticket is ticket and not capped and (not moved or self._due.admits(drain.placement)):
                return
            self._stop_draining()
        if self._overtakers and not capped and (placement := self._find(self._due, ticket.shape, True)):
            self._drain = _Drain(ticket, placement)
            self._pool.reserve(node for node, _ in placement.held)

    def _catch_up(self, first: Ticket) -> bool:
        """Moves the running tasks that were in line before `first` into `_due`. True if there were any."""
        moved = False
        while self._overtaker_heap and self._overtaker_heap[0] < first:
            ticket = heapq.heappop(self._overtaker_heap)
            if self._overtakers.get(ticket.task) is ticket:
                del self._overtakers[ticket.task]
                self._due.take(self._running[ticket.task])
                moved = True
        return moved

    def _stop_draining(self) -> None:
        if self._drain:
            self._drain = None
            self._pool.reserve(())
            self._try_all = True


def _hardware(nodes: Mapping[str, Topology]) -> list[Hardware]:
    # Thousands of nodes usually share one topology object, which is slow to hash.
    distinct = {id(topology): topology for topology in nodes.values()}
    by_identity = {identity: hardware_of(topology) for identity, topology in distinct.items()}
    return [by_identity[id(topology)] for topology in nodes.values()]
