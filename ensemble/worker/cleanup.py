"""Ends processes that do not descend from the worker: what launched ranks, or an earlier pilot, have left."""

import math
import signal
import time
from collections.abc import Callable, Iterable

from ensemble.worker import process_tags, process_tree
from ensemble.worker.memory import MemoryKills
from ensemble.worker.protocol import DYING_SECONDS, CleanUp, Swept

_LOOK_SECONDS = 0.02
_TERM_SECONDS = 2
_LINGER_SECONDS = 1
_RAREST_LOOK_SECONDS = 30


class RankCleanup:
    def __init__(self, node: str | None, memory: MemoryKills) -> None:
        self._node, self._memory = node, memory
        self._open: dict[int, tuple[CleanUp, float]] = {}

    @property
    def pause(self) -> float | None:
        return _LOOK_SECONDS if self._open else None

    def add(self, order: CleanUp) -> None:
        self._open[order["id"]] = order, time.monotonic()

    def step(self) -> list[Swept]:
        if not self._open:
            return []
        found = process_tags.find(self._open.__contains__, self._node)
        process_tree.send(process_tree.trees(process.pid for process in found), signal.SIGKILL)
        left = {mark for process in _living(found) for mark in process.marks}
        answers = []
        for mark, (order, asked) in list(self._open.items()):
            if mark not in left or time.monotonic() > asked + DYING_SECONDS:
                del self._open[mark]
                oom = order["killed"] and self._memory.claim(since=asked - order["seconds"])
                answers.append(Swept(op="swept", id=mark, oom=oom, stuck=mark in left))
        return answers


class BackgroundProcesses:
    """A launcher waits for whatever holds a rank's output open, such as a monitor in the background.

    So that is ended once all of the task's ranks on this node have. The looks grow rare as tasks grow old.
    """

    def __init__(self, node: str | None) -> None:
        self._node = node
        self._since: dict[int, float] = {}
        self._suspects: set[int] = set()
        self._due = 0.0

    @property
    def pause(self) -> float | None:
        return self._due - time.monotonic() if self._since else None

    def expect(self, mark: int) -> None:
        now = time.monotonic()
        self._due = min(self._due if self._since else math.inf, now + _LINGER_SECONDS)
        self._since[mark] = now

    def forget(self, mark: int) -> None:
        self._since.pop(mark, None)

    def step(self) -> None:
        if not self._since or (now := time.monotonic()) < self._due:
            return
        found = [
            each for each in _living(process_tags.find(self._since.__contains__, self._node)) if each.wrapper
        ]
        at_work = {mark for each in found if not each.has_outlived_its_rank() for mark in each.marks}
        left = [each for each in found if not each.marks & at_work]
        # Only at the second look: a filter behind the command may be writing its last lines.
        process_tree.send(
            process_tree.trees(each.pid for each in left if each.marks & self._suspects), signal.SIGKILL
        )
        self._suspects = {mark for each in left for mark in each.marks}
        youngest = 0 if left else now - max(self._since.values())
        self._due = now + min(max(youngest / 10, _LINGER_SECONDS), _RAREST_LOOK_SECONDS)


def end_earlier_epochs(epoch: int, node: str | None) -> None:
    spared = process_tree.ancestors()  # The resume may have been started by one of those tasks.

    def leftovers() -> list[process_tags.Process]:
        found = process_tags.find(lambda mark: process_tags.is_from_other_epoch(mark, epoch), node)
        return [each for each in found if each.pid not in spared and epoch not in each.marks]

    _end(leftovers)


def end_ranks(epoch: int, node: str) -> None:
    """Not the launchers: those on the pilot's node serve other nodes too."""
    _end(
        lambda: [
            p
            for p in process_tags.find(lambda mark: process_tags.is_attempt(mark, epoch), node)
            if p.is_rank()
        ]
    )


def _end(find: Callable[[], list[process_tags.Process]]) -> None:
    """With TERM first, which a launcher passes on to other nodes."""
    began, found = time.monotonic(), _living(find())
    process_tree.send((process.pid for process in found), signal.SIGTERM, signal.SIGCONT)
    while found and (waited := time.monotonic() - began) < DYING_SECONDS:
        time.sleep(_LOOK_SECONDS)
        found = _living(find())
        if waited > _TERM_SECONDS:
            process_tree.send((process.pid for process in found), signal.SIGKILL)


def _living(processes: Iterable[process_tags.Process]) -> list[process_tags.Process]:
    return [each for each in processes if (status := process_tree.status(each.pid)) and status.alive]
