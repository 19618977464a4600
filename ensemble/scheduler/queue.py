"""Decides which waiting task starts next.

Tasks are tried by priority, then by the way that they still have to go, then by age, and any task that fits may
overtake one that does not. That costs the first in line nothing while earlier tasks are in its way. From the moment
that only its overtakers are, the nodes that it needs are drained. So it waits at most for one more round of them.
"""

import heapq
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property

from ensemble.model.shape import Shape
from ensemble.scheduler.carve import carve_flawless
from ensemble.scheduler.idle_job import IdleJob
from ensemble.scheduler.needs import Needs
from ensemble.scheduler.node import Free, Grain, bits
from ensemble.scheduler.pool import NodePool, Placement
from ensemble.scheduler.rules import Rules
from ensemble.scheduler.waiting import Line, Ticket, Waiting, unranked
from launch_methods.layout import Layout, NodeRun
from resource_configs.topology import Topology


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
    - `idle` is the job without its removed nodes and the places that `occupy` has taken. `_pool` is `idle`
      without the places in `_running` and `_freed`, so no CPU, share of a GPU, memory or scratch is given to two
      tasks at once.
    - `_without_overtakers`, once it has taken the places in `_unsettled`, is `_pool` with the overtakers' places
      given back.
    - There is at most one drain. While it lasts, `schedule` gives its nodes only to the first task in line.
    - `schedule` places nothing on a removed node.

    The last two do not bind `pass_place`, which only notes what a worker has done already.
    """

    def __init__(self, nodes: Mapping[str, Topology], rules: Rules) -> None:
        self._rules = rules
        self.idle = IdleJob(nodes, rules)
        """For asking what fits. Only the scheduler changes it."""
        self._waiting = Waiting(rules)
        self._needs: Needs | None = None
        """Is made when tasks may first overtake. `_current_needs` brings it up to date."""
        self._has_new_head = False
        self._changed = False
        """Whether a task that could not start at the last `schedule` might now."""
        self._opened: set[int] = set()
        """The nodes that have had more to offer since then."""
        self._running: dict[int, Placement] = {}
        self._freed: list[tuple[Ticket | None, Placement]] = []
        """Places that the next in line may take as they are; with the ticket if it was an overtaker."""
        self._prefetched: dict[int, Ticket] = {}
        self._launches = 0
        self._overtakers: dict[int, Ticket] = {}
        """The running tasks that have passed the first in line. Each starts as one, until `_update_overtakers`."""
        self._overtaker_heap: list[Ticket] = []
        self._unsettled: dict[int, Placement] = {}
        """By `id`, the places that `_without_overtakers` has yet to take. While one line waits, it need not."""
        self._drain: _Drain | None = None

    # Made on first use, since sizing a job builds many schedulers that the tasks turn out not to fit.
    @cached_property
    def _pool(self) -> NodePool:
        return self.idle.new_pool()

    @cached_property
    def _without_overtakers(self) -> NodePool:
        """Returns what would be free if nothing had overtaken the first in line."""
        return self.idle.new_pool()

    def occupy(self, shape: Shape) -> Layout | None:
        """Takes a place for good, and its launch. Returns None if there is no place."""
        assert not (self._running or self._waiting.heads), "places are occupied before any task is submitted"
        if (placement := self.idle.occupy(shape)) is None:
            return None
        self._pool.take(placement)
        self._without_overtakers.take(placement)
        self._launches += placement.launched
        return placement.layout

    def free(self) -> list[Free]:
        """Returns what is free on each node that has not been removed."""
        self._give_back_freed()
        return self._pool.all_free()

    def submit(
        self,
        task: int,
        shape: Shape,
        only: frozenset[str] | None = None,
        avoid: Collection[str] = (),
        way: float = 0,
        turn: int = 0,
    ) -> None:
        """Puts a task in line: before those of its priority with a shorter `way`, and as old as its `turn`, if any.

        The task must be one that fits `idle`. One that has been released or withdrawn may come again.

        It stays off the nodes that are now in `avoid`, unless it could never run without them.
        """
        zone = bounds = None
        if only is not None or avoid or self._rules.node_local_mpi:
            shape, zone, bounds = self.idle.line_for(shape, only, avoid)
        if self._waiting.add(task, shape, zone, bounds, way, turn):
            self._has_new_head = True

    def issue_turn(self) -> int:
        """Returns the present turn, for one task that will be submitted later."""
        return self.issue_turns(1)

    def issue_turns(self, count: int) -> int:
        """Returns the first of so many consecutive turns, for tasks that will be submitted later."""
        first = self._waiting.next_turn
        self._waiting.next_turn += count
        return first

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
        if freed[1].suits:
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
        if overtaker is None and self._unsettled.pop(id(placement), None) is None:
            self._without_overtakers.give_back(placement)
        self._open(placement)

    def _give_back_freed(self) -> None:
        for freed in self._freed:
            self._give_back(*freed)
        self._freed.clear()

    def _reuse_freed(self) -> list[tuple[int, Layout]]:
        """Gives each freed place to the first in line if that can take it as it is, and else to the pool.

        This is the commonest case by far: a task ends, and the first in line is one like it, and had no room.
        """
        started, waiting, heads, removed = [], self._waiting, self._waiting.heads, self.idle.removed
        for overtaker, placement in self._freed:
            line = heads[0].line if heads and not self._drain else None
            if (
                line
                and (line.shape is placement.suits or line.shape == placement.suits)
                and not (line.awake or line.zone)
                and (not removed or removed.isdisjoint(node for node, _ in placement.held))
            ):
                ticket = heads[0]
                waiting.remove(ticket.task)
                self._running[ticket.task] = placement
                if overtaker:
                    self._add_overtaker(ticket)
                started.append((ticket.task, placement.layout))
                if not (heads and heads[0].line is line):
                    self._changed = True  # The new first may be due a drain.
            else:
                self._give_back(overtaker, placement)
        self._freed.clear()
        return started

    def hold_if_idle(self, node: int) -> bool:
        """Keeps all tasks off the node of this index until `end_hold`, if none is on it. Returns whether it does."""
        self._give_back_freed()
        empty = self.idle.hardware[node].empty
        if node in self.idle.removed or self._pool.free(node) != empty:
            return False
        # As if a task had had it from the start, under a number that no caller has.
        self._running[~node] = placement = Placement(Layout(()), ((node, empty),), False)
        self._pool.take(placement)
        self._unsettled[id(placement)] = placement
        self._stop_draining()
        return True

    def end_hold(self, node: int) -> None:
        self.release(~node)

    def remove_node(self, name: str) -> list[int]:
        """Removes a node. Returns the waiting tasks that no longer fit the job, or their part of it.

        Those are out of line. Tasks that run on the node keep their other nodes until they are released.
        """
        self._stop_draining()
        node = self.idle.remove_node(name)
        self._pool.remove(node)
        self._without_overtakers.remove(node)
        self._changed = True
        self._needs = None  # On fewer nodes, ranks may have to share cores.
        stranded = []
        for line in [head.line for head in self._waiting.heads]:
            if line.zone and node not in line.zone:
                continue
            if self.idle.fit(line.shape, line.zone):
                self._waiting.set_awake(line, True)  # On fewer nodes, it may insist on less.
                continue
            for ticket in self._waiting.tickets(line):
                if self.idle.fit(line.shape, ticket.bounds):
                    self._waiting.widen(ticket)
                else:
                    self._waiting.remove(ticket.task)
                    stranded.append(ticket.task)
        return stranded

    def schedule(self) -> list[tuple[int, Layout]]:
        """Places all that can start now."""
        if not self._waiting.heads:
            return []  # Freed places stay as they are until a task waits. At the end of a run none does.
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
        heads = self._waiting.heads
        while heads and (self._changed or heads[0].line.awake):
            ticket = heads[0]
            if (placement := self._place_first(ticket)) is None:
                self._drain_for(ticket)
                self._waiting.set_awake(ticket.line, self._is_capped(ticket.line))
                return
            self._start(ticket, placement)
            yield ticket.task, placement.layout
            line = ticket.line
            if not (line.shape.launched or line.launched or line.zone or self._drain):
                yield from self._fill_node(placement, line)

    def _start_overtakers(self) -> Iterator[tuple[int, Layout]]:
        """Tries, in order, the lines that are awake and the sleeping ones that may have room now."""
        waiting, needs = self._waiting, self._current_needs()
        waiting.wake_at(self._opened)
        # A drain keeps a launch for its task too, or the cleared nodes would wait for one.
        kept = bool(self._drain and self._drain.placement.launched)
        passed = waiting.heads[0]
        while True:
            can_launch = not 0 < self._rules.max_launches <= self._launches + kept
            ticket = waiting.first_awake(can_launch)
            if self._changed and needs.any_may_fit():
                ticket = self._first_that_may_fit(needs, waiting.polled(passed, ticket)) or ticket
            if ticket is None:
                return
            passed, line = ticket, ticket.line
            if not (line.nodes or needs.may_fit(line)):
                waiting.set_awake(line, False)
            elif line.launched and not can_launch:
                waiting.set_awake(line, True)
            elif placement := self._find(self._pool, line, use_reserved=False):
                self._start(ticket, placement)
                yield ticket.task, placement.layout
                if self._pool.is_full():
                    return
            else:
                waiting.set_awake(line, False)

    def _first_that_may_fit(self, needs: Needs, asleep: list[Ticket]) -> Ticket | None:
        opened = None
        for ticket in needs.that_may_fit(asleep):
            if (zone := ticket.line.zone) is None:
                return ticket
            opened = bits(self._opened) if opened is None else opened
            if zone.mask & opened:
                return ticket
        return None

    def _current_needs(self) -> Needs:
        """Returns the index of the lines that no node wakes, brought up to date."""
        changes = self._waiting.come_or_gone
        if self._needs is None or self._needs.is_stale:
            self._needs = Needs(self._pool, self._grain_of)
            changes.clear()
            changes.update((head.line, True) for head in self._waiting.heads if not head.line.nodes)
        for line, has_come in changes.items():
            if has_come:
                self._needs.add(line)
            else:
                self._needs.remove(line)
        changes.clear()
        return self._needs

    def _grain_of(self, line: Line) -> Grain:
        """Returns the finest grain on which the line's tasks are placed."""
        return self.idle.terms_to_try(self.idle.known_fit(line.shape, line.zone))[-1].grain

    def _find(self, pool: NodePool, line: Line, use_reserved: bool) -> Placement | None:
        fit = self.idle.known_fit(line.shape, line.zone)
        for terms in self.idle.terms_to_try(fit):
            if placement := self.idle.search(pool, line.shape, line.zone, terms, use_reserved):
                return placement
        # The search is greedy for mixed groups and may miss what it once found; no task may wait for ever.
        others = len(self._running) - (len(self._overtakers) if pool is self._without_overtakers else 0)
        return fit.placement if use_reserved and not others else None

    def _is_capped(self, line: Line) -> bool:
        return line.launched and 0 < self._rules.max_launches <= self._launches

    def _fill_node(self, last: Placement, line: Line) -> list[tuple[int, Layout]]:
        """Starts more single ranks of this line on the node of the last one, while they are first and sit well there.

        This spares the search while a node is being filled with like ranks: it was the fullest, and is fuller now.
        """
        node, shape, heads = last.held[0][0], line.shape, self._waiting.heads
        if not (heads and heads[0].line is line):
            return []
        if not shape.groups[0].gpus and self.idle.has_gpus(node):
            return []  # They may have to leave the node's other cores to the GPUs.
        grain, names = self.idle.known_fit(shape, None).terms.grain, last.layout.runs[0].nodes
        started, free = [], self._pool.free(node)
        while heads and heads[0].line is line:
            if (step := carve_flawless(free, shape.groups[0], grain, self._rules.share_cores)) is None:
                break
            (slots, held, _), free = step
            ticket, layout = heads[0], self.idle.shared(Layout((NodeRun(names, slots),)))
            self._waiting.remove(ticket.task)
            self._running[ticket.task] = Placement(layout, ((node, held),), False, shape)
            self._add_overtaker(ticket)
            started.append((ticket.task, layout))
        if started:
            self._pool.set_free(node, free)
        return started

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
                and (not moved or self._settled().admits(drain.placement))
            ):
                return
            self._stop_draining()
        if (
            self._overtakers
            and not capped
            and (placement := self._find(self._settled(), ticket.line, use_reserved=True))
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
                placement = self._running[ticket.task]
                self._unsettled[id(placement)] = placement
                moved = True
        if len(self._waiting.heads) > 1:  # Overtaking is likely, so the work would only pile up.
            self._settled()
        return moved

    def _settled(self) -> NodePool:
        """Returns `_without_overtakers`, brought up to date."""
        for placement in self._unsettled.values():
            self._without_overtakers.take(placement)
        self._unsettled.clear()
        return self._without_overtakers

    def _stop_draining(self) -> None:
        if self._drain:
            self._open(self._drain.placement)
            self._drain = None
            self._pool.reserve(())

    def _open(self, placement: Placement) -> None:
        self._opened.update(node for node, _ in placement.held)
        self._changed = True
