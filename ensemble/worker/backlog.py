"""Keeps the tasks that this worker has prefetched, to take the places of those that succeed.

The first ones of a task class are on offer: they are in a socket, from which helpers take them by themselves. The
worker takes them back by reading that socket too, so each goes to exactly one process, even if a helper stalls or dies.
"""

import contextlib
import marshal
import socket
import time
from collections import defaultdict, deque
from itertools import takewhile
from typing import NamedTuple

from ensemble.worker import progress, runner
from ensemble.worker.protocol import PREFETCH_SECONDS, Returned, RunCommand

BATCH_SECONDS = PREFETCH_SECONDS / 3
"""How often the worker and the pilot hear what the helpers have taken. Each time costs as much as a whole task."""


class _Entry(NamedTuple):
    deadline: float
    order: RunCommand


class _Queue:
    """Holds the prefetched tasks of one task class."""

    sockets: tuple[socket.socket, socket.socket] | None = None
    """The offer's sender and receiver, while it has `takers`."""
    takers: int = 0
    is_suspended: bool = False
    """Whether its present takers are to get no more."""

    def __init__(self) -> None:
        self.offered: dict[int, _Entry] = {}
        """By tag, those in the socket, and those that a helper has taken and has yet to tell of."""
        self.waiting: deque[_Entry] = deque()
        """Those that come after them."""

    def offer(self) -> None:
        while self.sockets and self.waiting and not runner.needs_worker(order := self.waiting[0].order):
            if len(data := marshal.dumps(dict(order))) > progress.MOST_BYTES:
                return
            try:
                self.sockets[0].send(data, socket.MSG_DONTWAIT)
            except OSError:  # It is full.
                return
            self.offered[order["id"]] = self.waiting.popleft()

    def recall_one(self) -> _Entry | None:
        if self.sockets and self.offered:
            with contextlib.suppress(BlockingIOError):
                return self.offered.pop(marshal.loads(self.sockets[1].recv(progress.MOST_BYTES))["id"])
        return None

    def recall(self) -> None:
        self.waiting.extendleft(reversed(list(iter(self.recall_one, None))))


class Backlog:
    """Holds prefetched commands in one queue a task class, each until it is taken, withdrawn or overdue."""

    def __init__(self) -> None:
        self._queues: dict[int, _Queue] = defaultdict(_Queue)
        self._unwanted: set[int] = set()
        """The tags of those that a helper had just taken when they were withdrawn."""

    @property
    def has_offers(self) -> bool:
        return any(queue.offered for queue in self._queues.values())

    @property
    def pause(self) -> float | None:
        """Returns the seconds until a task is overdue, or until it is time to see what the helpers have taken."""
        if self.has_offers:
            return BATCH_SECONDS
        deadlines = [queue.waiting[0].deadline for queue in self._queues.values() if queue.waiting]
        return min(deadlines) - time.monotonic() if deadlines else None

    def add(self, order: RunCommand) -> None:
        self._queues[order["task_class"]].waiting.append(_Entry(time.monotonic() + PREFETCH_SECONDS, order))

    def take(self, task_class: int) -> RunCommand | None:
        if (queue := self._queues.get(task_class)) is None:
            return None
        entry = queue.recall_one() or (queue.waiting.popleft() if queue.waiting else None)
        return entry.order if entry else None

    def add_taker(self, task_class: int) -> int | None:
        """Returns the descriptor from which a helper can take tasks until `remove_taker`; None if there are none."""
        if (queue := self._queues.get(task_class)) is None or queue.is_suspended:
            return None
        queue.sockets = queue.sockets or progress.packet_pair()
        queue.takers += 1
        return queue.sockets[1].fileno()

    def remove_taker(self, task_class: int) -> list[Returned]:
        """Notes that a helper takes no more, and that all its notes have been read."""
        queue = self._queues[task_class]
        queue.takers -= 1
        if queue.takers:
            return []
        for each in queue.sockets or ():
            each.close()
        # This includes any that a helper had taken just before it was killed.
        unwanted = self._unwanted & queue.offered.keys()
        self._unwanted -= unwanted
        queue.waiting.extendleft(
            entry for tag, entry in reversed(queue.offered.items()) if tag not in unwanted
        )
        queue.sockets, queue.offered, queue.is_suspended = None, {}, False
        return [Returned(op="returned", id=tag) for tag in unwanted]

    def offer(self) -> None:
        """Fills the offers."""
        for queue in self._queues.values():
            if not queue.is_suspended:
                queue.offer()

    def suspend_offers(self) -> None:
        """Sees to it that the present takers get no more tasks."""
        for queue in self._queues.values():
            queue.recall()
            queue.is_suspended = queue.takers > 0

    def on_taken(self, task_class: int, tag: int) -> tuple[RunCommand, bool]:
        """Removes a task that a helper has taken. Returns it, and whether it is unwanted."""
        is_unwanted = tag in self._unwanted
        self._unwanted.discard(tag)
        return self._queues[task_class].offered.pop(tag).order, is_unwanted

    def overdue(self) -> list[Returned]:
        """Removes the tasks that have waited for too long, and returns the news that gives them back."""
        now, late = time.monotonic(), []
        for task_class, queue in list(self._queues.items()):
            for _ in list(takewhile(lambda entry: entry.deadline <= now, queue.offered.values())):
                if entry := queue.recall_one():
                    late.append(entry)
            while queue.waiting and queue.waiting[0].deadline <= now:
                late.append(queue.waiting.popleft())
            if not (queue.waiting or queue.takers):
                del self._queues[task_class]
        return [Returned(op="returned", id=entry.order["id"]) for entry in late]

    def withdraw(self, tag: int | None, is_unwanted: bool) -> list[Returned]:
        """Removes one task, or with None all, and returns the news that gives them back.

        For one that a helper has just taken it is too late. `on_taken` will say if it `is_unwanted`.
        """
        returned = []
        for queue in self._queues.values():
            queue.recall()
            if is_unwanted:
                self._unwanted.update(each for each in queue.offered if tag in (None, each))
            for entry in [entry for entry in queue.waiting if tag in (None, entry.order["id"])]:
                queue.waiting.remove(entry)
                returned.append(Returned(op="returned", id=entry.order["id"]))
        return returned
