"""Decides which waiting task starts next.

Tasks are tried by priority, then by age, and any task that fits may overtake one that does not. That costs the
first in line nothing while earlier tasks are in its way. From the moment that only its overtakers are, the
nodes that it needs are drained. So it waits at most for one more round of them.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from ensemble.model.shape import WHOLE_GPU, Shape
from ensemble.scheduler.carve import carve
from ensemble.scheduler.holding import held_by
from ensemble.scheduler.node import Free, Grain, Hardware, bits, hardware_of
from ensemble.scheduler.obstacles import Amount, Cap, Obstacle, Turn, shortage
from ensemble.scheduler.pool import NodePart, NodePool, Placement
from ensemble.scheduler.rules import Rules
from ensemble.scheduler.search import Search, Terms
from ensemble.scheduler.supply import Supply
from ensemble.scheduler.waiting import Line, Ticket, Waiting, unranked
from ensemble.scheduler.zone import Zone, Zones
from launch_methods.layout import Layout, NodeRun
from resource_configs.topology import Topology


class _Fit(NamedTuple):
    """Describes how a shape lies on the idle job."""

    terms: Terms
    placement: Placement


class _Drain:
    """Holds the place that is being cleared for the first task in line."""

    def __init__(self, ticket: Ticket, placement: Placement) -> None:
        self.ticket, self.placement = ticket, placement
        self._awaited = list(placement.held)

    def is_clear(self, pool: NodePool) -> bool:
        # Nodes that were seen clear are left out, or each task that ends would cost a walk over all.
        while self._awaited and pool.has(*self._awaited[-1], self.placement):
            self._awaited.pop()
        return not self._awaited and pool.admits(self.placement)


class Scheduler:
    """Queues tasks, and gives each its nodes, CPUs and GPUs. A task is known by a number of the caller's.

    The caller submits only tasks that fit and that are neither running nor prefetched.

    Invariants:
    - A task is in at most one of `_waiting`, `_prefetched` and `_running`.
    - Every waiting task fits the idle job. `remove_node` takes out those that no longer do.
    - `_idle` is the job without its removed nodes and the places that `occupy` has taken. `_pool` is `_idle`
      without the places in `_running` and `_freed`, so no CPU, share of a GPU, memory or scratch is given to two
      tasks at once.
    - `_without_overtakers` is `_pool` with the overtakers' places given back.
    - There is at most one drain. While it lasts, `schedule` gives its nodes only to the first task in line.
    - `schedule` places nothing on a removed node.

    The last two do not bind `pass_place`, which only notes what a worker has done already.
    """

    def __init__(self, nodes: Mapping[str, Topology], rules: Rules) -> None:
        self._rules = rules
        self._names = list(nodes)
        self._hardware = _hardware(nodes)
        self._idle = self._new_pool()
        self._zones = Zones(self._names)
        self._fits: dict[tuple[Shape, Zone | None], _Fit | None] = {}
        self._waiting = Waiting(rules)
        self._has_new_head = False
        self._changed = False
        """Whether a task that could not start at the last `schedule` might now."""
        self._opened: set[int] = set()
        """The nodes that have had more to offer since then."""
        self._running: dict[int, Placement] = {}
        self._freed: list[tuple[Ticket | None, Placement]] = []
        """Places of one rank that the next in line may take as they are; with the ticket if it was an overtaker."""
        self._prefetched: dict[int, Ticket] = {}
        self._removed: set[int] = set()
        self._launches = self._lasting_launches = 0
        self._overtakers: dict[int, Ticket] = {}
        """The running tasks that have passed the first in line. Each starts as one, until `_update_overtakers`."""
        self._overtaker_heap: list[Ticket] = []
        self._drain: _Drain | None = None

    # Made on first use, since sizing a job builds many schedulers only to ask them what fits.
    @cached_property
    def _pool(self) -> NodePool:
        return self._new_pool()

    @cached_property
    def _without_overtakers(self) -> NodePool:
        """Returns what would be free if nothing had overtaken the first in line."""
        return self._new_pool()

    def _new_pool(self) -> NodePool:
        return NodePool(self._hardware, self._rules)

    def idle_layout(self, shape: Shape) -> Layout | None:
        """Returns where the task would run if it had the job to itself; None if it can never run."""
        fit = self._fit(unranked(shape), None)
        return fit.placement.layout if fit else None

    def fits(self, shape: Shape, only: frozenset[str] | None = None) -> bool:
        """Returns whether the shape could run on the idle job, or on the nodes in `only`.

        Names in `only` that are not the job's, or no longer, count for nothing.
        """
        if only is None and self._fits.get((shape, None)):
            return True
        return self._fit(unranked(shape), self._zones.of(only)) is not None

    def is_node_local(self, shape: Shape, zone: Zone | None = None) -> bool:
        """Returns whether the task is kept to one node, and so spared the launcher."""
        fit = self._fit(unranked(shape), zone) if self._rules.node_local_mpi and shape.launched else None
        return fit is not None and len(fit.placement.held) == 1

    def occupy(self, shape: Shape) -> Layout | None:
        """Takes a place for good, and its launch. Returns None if there is no place."""
        assert not (self._running or self._waiting.heads), "places are occupied before any task is submitted"
        if (fit := self._fit(unranked(shape), None)) is None:
            return None
        for pool in (self._pool, self._idle, self._without_overtakers):
            pool.take(fit.placement)
        self._launches += fit.placement.launched
        self._lasting_launches += fit.placement.launched
        self._fits.clear()
        return fit.placement.layout

    def adopt(self, running: Sequence[tuple[Shape, Sequence[Layout]]], for_good: bool = False) -> None:
        """Takes the places that another scheduler of this job has given out, so that `why_waits` can be asked.

        They cannot be released, and no task is submitted afterwards. `for_good` is for those of `occupy`.
        """
        rules, index = self._rules, {name: node for node, name in enumerate(self._names)}
        hardware, may_be_node_local = self._hardware, rules.node_local_mpi and not for_good
        parts: defaultdict[int, list[NodePart]] = defaultdict(list)
        launches = 0
        # `status` waits for this, with tens of thousands of tasks. Most of them hold like parts of like nodes.
        for shape, layouts in running:
            known: dict[tuple[object, ...], NodePart] = {}
            shape_is_launched = shape.launched
            for layout in layouts:
                runs = layout.runs
                multi_node = len(runs) != 1 or len(runs[0].nodes) > 1
                launched = rules.launch_all or (shape_is_launched and (multi_node or not may_be_node_local))
                launches += launched
                for run in runs:
                    for name in run.nodes:
                        if (node := index.get(name)) is None:
                            continue
                        if (part := known.get(key := (run.slots, hardware[node], multi_node))) is None:
                            held = held_by(shape, run.slots, hardware[node], rules.share_cores)
                            part = known[key] = NodePart(held, launched, multi_node)
                        parts[node].append(part)
        self._pool.take_all(parts)
        self._launches += launches
        if for_good:
            self._idle.take_all(parts)
            self._lasting_launches += launches
            self._fits.clear()

    def why_waits(
        self, shape: Shape, only: frozenset[str] | None = None, avoid: Collection[str] = ()
    ) -> Obstacle:
        """Returns what keeps a task that was submitted with these arguments from starting now.

        It searches as `schedule` does, without the launcher's caps at first, and then with one more each time.
        """
        shape, zone, bounds = self._line_for(shape, only, avoid)
        shape, rules = unranked(shape), self._rules
        uncapped = rules._replace(max_launches_per_node=0, max_multi_node=0)
        if not self._has_room(shape, bounds, uncapped):
            return shortage(shape, self.needs(shape), self._pool.all_free(bounds))
        if rules.launches(shape) and 0 < rules.max_launches <= self._launches:
            return Cap("max_launches", rules.max_launches)
        if (most := rules.max_launches_per_node) and not self._has_room(
            shape, bounds, uncapped._replace(max_launches_per_node=most)
        ):
            return Cap("max_launches_per_node", most)
        if rules.max_multi_node and not self._has_room(shape, bounds, rules):
            return Cap("max_multi_node", rules.max_multi_node)
        return Turn(avoids_the_room=zone != bounds and not self._has_room(shape, zone, rules))

    def free(self) -> list[Free]:
        """Returns what is free on each node that has not been removed."""
        return self._pool.all_free()

    def needs(self, shape: Shape) -> Amount:
        """Returns the cores and the GPUs that such a task takes on the idle job, or would need if it does not fit."""
        if (fit := self._fit(unranked(shape), None)) is None:
            return Amount(
                shape.cores(self._hardware[0].narrowest, self._rules.share_cores), shape.gpus / WHOLE_GPU
            )
        return Amount(sum(held.cores for _, held in fit.placement.held), shape.gpus / WHOLE_GPU)

    def uses_launcher(self, shape: Shape) -> bool:
        """Returns whether such a task counts against the launcher's caps."""
        return self._rules.launches(self._line_for(shape, None, ())[0])

    def at_once(self, shape: Shape) -> int:
        """Returns the most such tasks that the idle job and the launcher's caps allow at one time, by sums."""
        if (fit := self._fit(unranked(shape), None)) is None:
            return 0
        rules, supply = self._rules, Supply(self._idle.buckets(launched=False, use_reserved=True))
        grain = Grain.THREADS if rules.share_cores else fit.terms.grain
        most = [supply.places_for(rank, grain) // rank.count for rank in shape.groups]
        if self.uses_launcher(shape):
            nodes, spread = len(self._names) - len(self._removed), len(fit.placement.held)
            on_a_node = rules.max_launches_per_node, rules.max_multi_node if spread > 1 else 0
            most += filter(None, (rules.max_launches, *(cap * nodes // spread for cap in on_a_node)))
        return min(most)

    def submit(
        self, task: int, shape: Shape, only: frozenset[str] | None = None, avoid: Collection[str] = ()
    ) -> None:
        """Puts a task in line.

        The task must be one that `fits`. One that has been released or withdrawn may come again.

        It stays off the nodes that are now in `avoid`, unless it could never run without them.
        """
        self._has_new_head |= self._waiting.add(task, *self._line_for(shape, only, avoid))

    def _line_for(
        self, shape: Shape, only: frozenset[str] | None, avoid: Collection[str]
    ) -> tuple[Shape, Zone | None, Zone | None]:
        """Returns the shape as which a task waits, the zone in which it looks for room, and the one it must keep to."""
        zone = bounds = None if only is None else self._zones.of(only)
        if self._rules.node_local_mpi and self.is_node_local(shape, zone):
            shape = replace(shape, on_one_node=True)
        if avoid and self._fit(unranked(shape), outside := self._zones.of(only, avoid)):
            zone = outside
        return shape, zone, bounds

    def withdraw(self, task: int) -> None:
        """Takes a task out of line, if it waits."""
        if self._waiting.heads and self._waiting.heads[0].task == task:
            self._changed = True  # The next in line may be due a drain.
        if self._drain and self._drain.ticket.task == task:
            self._stop_draining()
        self._waiting.remove(task)

    def release(self, task: int) -> None:
        """Frees a running task's place, for the next `schedule`."""
        freed = self._overtakers.pop(task, None), self._running.pop(task)
        if freed[1].alone:
            self._freed.append(freed)
        else:
            self._give_back(*freed)

    def first_if_like(self, shape: Shape) -> int | None:
        """Returns the first in line, if it can take the place of any task of this shape."""
        heads = self._waiting.heads
        if (
            heads
            and not self._drain
            and (line := heads[0].line).zone is None
            and line.shape == unranked(shape)
        ):
            return heads[0].task
        return None

    def prefetch(self, task: int) -> None:
        """Takes the task, which must be the first in line, out of it until `pass_place` or `take_back`."""
        self._prefetched[task] = ticket = self._waiting.heads[0]
        self._waiting.remove(task)
        self._changed |= not self._waiting.leads(ticket.line)

    def pass_place(self, task: int, successor: int) -> None:
        """Gives the place of a task that has ended to a prefetched one."""
        ticket = self._prefetched.pop(successor)
        self._running[successor] = self._running.pop(task)
        if self._overtakers.pop(task, None) is not None:
            self._add_overtaker(ticket)

    def take_back(self, task: int, waits: bool) -> None:
        """Takes back a prefetched task that has not started. If it `waits`, it has its old turn again."""
        ticket = self._prefetched.pop(task)
        if waits:
            self._waiting.rejoin(ticket)
            self._changed = True

    def _give_back(self, overtaker: Ticket | None, placement: Placement) -> None:
        self._launches -= placement.launched
        self._pool.give_back(placement)
        if overtaker is None:
            self._without_overtakers.give_back(placement)
        self._open(placement)

    def _reuse_freed(self) -> list[tuple[int, Layout]]:
        """Gives each freed place to the first in line if that can take it as it is, and else to the pool.

        This is the commonest case by far: a small task ends, and the first in line is one like it, and had no
        room.
        """
        started, waiting, heads = [], self._waiting, self._waiting.heads
        for overtaker, placement in self._freed:
            line = heads[0].line if heads and not self._drain else None
            if (
                line
                and (line.shape is placement.alone or line.shape == placement.alone)
                and not (line.awake or line.zone or placement.held[0][0] in self._removed)
            ):
                ticket = heads[0]
                waiting.remove(ticket.task)
                self._running[ticket.task] = placement
                if overtaker:
                    self._add_overtaker(ticket)
                started.append((ticket.task, placement.layout))
                self._changed |= not waiting.leads(line)  # The new first may be due a drain.
            else:
                self._give_back(overtaker, placement)
        self._freed.clear()
        return started

    def remove_node(self, name: str) -> list[int]:
        """Removes a node. Returns the waiting tasks that no longer fit the job, or their part of it.

        Those are out of line. Tasks that run on the node keep their other nodes until they are released.
        """
        self._stop_draining()
        node = self._names.index(name)
        self._removed.add(node)
        for pool in (self._pool, self._idle, self._without_overtakers):
            pool.remove(node)
        self._fits = {
            (shape, zone): fit for (shape, zone), fit in self._fits.items() if zone and node not in zone
        }
        self._changed = True
        stranded = []
        for line in [head.line for head in self._waiting.heads]:
            if line.zone and node not in line.zone:
                continue
            if self._fit(line.shape, line.zone):
                self._waiting.set_awake(line, True)  # On fewer nodes, it may insist on less.
                continue
            for ticket in self._waiting.tickets(line):
                if self._fit(line.shape, ticket.bounds):
                    self._waiting.widen(ticket)
                else:
                    self._waiting.remove(ticket.task)
                    stranded.append(ticket.task)
        return stranded

    def schedule(self) -> list[tuple[int, Layout]]:
        """Places all that can start now."""
        started = self._reuse_freed() if self._freed else []
        if not (self._changed or self._has_new_head):
            return started
        started += self._start_in_turn()
        if len(self._waiting.heads) > 1 and not self._pool.is_full():
            started += self._start_overtakers()
        self._changed = self._has_new_head = False
        self._opened.clear()
        return started

    def _start_in_turn(self) -> Iterator[tuple[int, Layout]]:
        """Starts tasks from the front of the line, until one has no room."""
        heads, placement = self._waiting.heads, None
        while heads and (self._changed or heads[0].line.awake):
            ticket = heads[0]
            beside = placement and self._place_beside(placement, ticket.line)
            placement = beside or self._place_first(ticket)
            if placement is None:
                self._drain_for(ticket)
                self._waiting.set_awake(ticket.line, self._is_capped(ticket.line))
                return
            self._start(ticket, placement)
            yield ticket.task, placement.layout

    def _start_overtakers(self) -> Iterator[tuple[int, Layout]]:
        """Tries, in order, the lines that are awake and the polled ones that may have room now."""
        waiting = self._waiting
        waiting.wake_at(self._opened)
        # A drain keeps a launch for its task too, or the cleared nodes would wait for one.
        kept = bool(self._drain and self._drain.placement.launched)
        passed, supply = waiting.heads[0], None
        while True:
            can_launch = not 0 < self._rules.max_launches <= self._launches + kept
            ticket = waiting.first_awake(can_launch)
            if self._changed and (asleep := waiting.polled(passed, ticket)):
                supply = supply or Supply(self._pool.buckets(launched=False, use_reserved=False))
                ticket = self._first_that_may_fit(asleep, supply) or ticket
            if ticket is None:
                return
            passed, line = ticket, ticket.line
            if line.launched and not can_launch:
                waiting.set_awake(line, True)
            elif placement := self._find(self._pool, line, use_reserved=False):
                self._start(ticket, placement)
                yield ticket.task, placement.layout
                if self._pool.is_full():
                    return
                supply = None
            else:
                waiting.set_awake(line, False)

    def _first_that_may_fit(self, asleep: list[Ticket], supply: Supply) -> Ticket | None:
        opened = None
        for ticket in asleep:
            line = ticket.line
            if not supply.covers(line.need):
                continue
            if line.zone:
                opened = bits(self._opened) if opened is None else opened
                if not line.zone.mask & opened:
                    continue
            grain = Grain.THREADS if self._rules.share_cores else self._fit_of(line).terms.grain
            if supply.has_places(line.need, grain):
                return ticket
        return None

    def _fit(self, shape: Shape, zone: Zone | None) -> _Fit | None:
        """Returns how the shape lies on the idle job, on the strictest terms that it can; None if it cannot."""
        if 0 < self._rules.max_launches <= self._lasting_launches and self._rules.launches(shape):
            return None
        key = shape, zone
        if key not in self._fits:
            self._fits[key] = None
            # Ranks of one task share a core only if the task cannot fit otherwise.
            exactness = (True, False) if shape.ranks_per_node else (False,)
            for terms in (Terms(grain, exact) for exact in exactness for grain in Grain):
                if placement := self._search(self._idle, shape, zone, terms, use_reserved=True):
                    self._fits[key] = _Fit(terms, placement)
                    break
        return self._fits[key]

    def _fit_of(self, line: Line) -> _Fit:
        fit = self._fits.get((line.shape, line.zone)) or self._fit(line.shape, line.zone)
        assert fit is not None, "only tasks that fit are submitted"
        return fit

    def _search(
        self, pool: NodePool, shape: Shape, zone: Zone | None, terms: Terms, use_reserved: bool
    ) -> Placement | None:
        carved = Search(pool, self._rules, shape, zone, terms, use_reserved).run()
        if not carved:
            return None
        layout = Layout.from_nodes((self._names[node], carving.slots) for node, carving in carved)
        held = tuple((node, carving.held) for node, carving in carved)
        return Placement(layout, held, self._rules.launches(shape), None if shape.launched else shape)

    def _find(self, pool: NodePool, line: Line, use_reserved: bool) -> Placement | None:
        fit = self._fit_of(line)
        for terms in self._terms_to_try(fit):
            if placement := self._search(pool, line.shape, line.zone, terms, use_reserved):
                return placement
        # The search is greedy for mixed groups and may miss what it once found; no task may wait for ever.
        others = len(self._running) - (len(self._overtakers) if pool is self._without_overtakers else 0)
        return fit.placement if use_reserved and not others else None

    def _has_room(self, shape: Shape, zone: Zone | None, rules: Rules) -> bool:
        """Returns whether a search under these rules finds a place now, drained nodes included."""
        fit = self._fit(shape, zone)
        return fit is not None and any(
            Search(self._pool, rules, shape, zone, terms, use_reserved=True).run()
            for terms in self._terms_to_try(fit)
        )

    def _terms_to_try(self, fit: _Fit) -> tuple[Terms, ...]:
        if fit.terms.grain is Grain.CORES and self._rules.share_cores:
            return fit.terms, fit.terms._replace(grain=Grain.THREADS)
        return (fit.terms,)

    def _is_capped(self, line: Line) -> bool:
        return line.launched and 0 < self._rules.max_launches <= self._launches

    def _place_beside(self, last: Placement, line: Line) -> Placement | None:
        """Places a single rank on the node of the last one, if it is like that and sits well there.

        This spares the search while a node is being filled with like ranks: it was the fullest, and is fuller
        now.
        """
        shape = line.shape
        if last.alone != shape or line.zone or line.launched or self._drain:
            return None
        node, rank = last.held[0][0], shape.groups[0]
        if not rank.gpus and self._idle.room(node).gpus:
            return None  # It may have to leave the node's other cores to the GPUs.
        free = self._pool.free(node)
        carving = carve(free, ((0, rank, 1),), self._fit_of(line).terms.grain, self._rules.share_cores)
        if carving is None or any(carving.flaws):
            return None
        if carving.held.memory_mb > free.memory_mb or carving.held.scratch_mb > free.scratch_mb:
            return None  # `carve` looks only at CPUs and GPUs.
        return Placement(
            Layout((NodeRun(last.layout.runs[0].nodes, carving.slots),)),
            ((node, carving.held),),
            False,
            shape,
        )

    def _place_first(self, ticket: Ticket) -> Placement | None:
        if self._is_capped(ticket.line):
            return None
        placement = self._find(self._pool, ticket.line, use_reserved=True)
        drain = self._drain
        if placement is None and drain and drain.ticket is ticket and drain.is_clear(self._pool):
            return drain.placement
        return placement

    def _start(self, ticket: Ticket, placement: Placement) -> None:
        self._waiting.remove(ticket.task)
        self._pool.take(placement)
        self._running[ticket.task] = placement
        self._launches += placement.launched
        self._add_overtaker(ticket)
        if self._drain and self._drain.ticket is ticket:
            self._stop_draining()
        elif self._drain and self._drain.ticket > ticket:
            self._changed = True  # It may have taken the place that was being cleared.

    def _add_overtaker(self, ticket: Ticket) -> None:
        self._overtakers[ticket.task] = ticket
        heapq.heappush(self._overtaker_heap, ticket)
        if len(self._overtaker_heap) > 2 * len(self._overtakers) + 64:
            self._overtaker_heap = sorted(self._overtakers.values())

    def _drain_for(self, ticket: Ticket) -> None:
        """Drains nodes for the first in line, which cannot start, if only its overtakers are in the way."""
        moved = self._update_overtakers(ticket)
        capped = self._is_capped(ticket.line)
        if (drain := self._drain) is not None:
            if (
                drain.ticket is ticket
                and not capped
                and (not moved or self._without_overtakers.admits(drain.placement))
            ):
                return
            self._stop_draining()
        if (
            self._overtakers
            and not capped
            and (placement := self._find(self._without_overtakers, ticket.line, use_reserved=True))
        ):
            self._drain = _Drain(ticket, placement)
            self._pool.reserve(node for node, _ in placement.held)

    def _update_overtakers(self, first: Ticket) -> bool:
        """Stops counting as overtakers the running tasks that were in line before `first`.

        Returns whether there were any.
        """
        moved = False
        while self._overtaker_heap and self._overtaker_heap[0] < first:
            ticket = heapq.heappop(self._overtaker_heap)
            if self._overtakers.get(ticket.task) is ticket:
                del self._overtakers[ticket.task]
                self._without_overtakers.take(self._running[ticket.task])
                moved = True
        return moved

    def _stop_draining(self) -> None:
        if self._drain:
            self._open(self._drain.placement)
            self._drain = None
            self._pool.reserve(())

    def _open(self, placement: Placement) -> None:
        self._opened.update(node for node, _ in placement.held)
        self._changed = True


def _hardware(nodes: Mapping[str, Topology]) -> list[Hardware]:
    # Thousands of nodes usually share one topology object, which is slow to hash.
    distinct = {id(topology): topology for topology in nodes.values()}
    by_identity = {identity: hardware_of(topology) for identity, topology in distinct.items()}
    return [by_identity[id(topology)] for topology in nodes.values()]
