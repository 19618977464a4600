"""Ends processes that do not descend from the worker: what launched ranks, or an earlier pilot, have left."""

import signal
import time
from collections.abc import Callable, Iterable

from ensemble.worker import family, marks
from ensemble.worker.memory import MemoryKills
from ensemble.worker.protocol import DYING_SECONDS, Sweep, Swept

_LOOK_SECONDS = 0.02
_TERM_SECONDS = 2


class Sweeps:
    def __init__(self, node: str | None, memory: MemoryKills) -> None:
        self._node, self._memory = node, memory
        self._open: dict[int, tuple[Sweep, float]] = {}

    @property
    def pause(self) -> float | None:
        return _LOOK_SECONDS if self._open else None

    def add(self, order: Sweep) -> None:
        self._open[order["id"]] = order, time.monotonic()

    def step(self) -> list[Swept]:
        if not self._open:
            return []
        found = marks.find(self._open.__contains__, self._node)
        family.send(family.trees(process.pid for process in found), signal.SIGKILL)
        left = {mark for process in _living(found) for mark in process.marks}
        answers = []
        for mark, (order, asked) in list(self._open.items()):
            if mark not in left or time.monotonic() > asked + DYING_SECONDS:
                del self._open[mark]
                oom = order["killed"] and self._memory.claim(since=asked - order["seconds"])
                answers.append(Swept(op="swept", id=mark, oom=oom, stuck=mark in left))
        return answers


def end_earlier_epochs(epoch: int, node: str | None) -> None:
    spared = family.ancestors()  # The resume may have been started by one of those tasks.

    def leftovers() -> list[marks.Process]:
        found = marks.find(lambda mark: marks.is_from_other_epoch(mark, epoch), node)
        return [each for each in found if each.pid not in spared and epoch not in each.marks]

    _end(leftovers)


def end_ranks(epoch: int, node: str) -> None:
    """Not the launchers: those on the pilot's node serve other nodes too."""
    _end(lambda: [p for p in marks.find(lambda mark: marks.is_attempt(mark, epoch), node) if p.is_rank()])


def _end(find: Callable[[], list[marks.Process]]) -> None:
    """With TERM first, which a launcher passes on to other nodes."""
    began, found = time.monotonic(), _living(find())
    family.send((process.pid for process in found), signal.SIGTERM, signal.SIGCONT)
    while found and (waited := time.monotonic() - began) < DYING_SECONDS:
        time.sleep(_LOOK_SECONDS)
        found = _living(find())
        if waited > _TERM_SECONDS:
            family.send((process.pid for process in found), signal.SIGKILL)


def _living(processes: Iterable[marks.Process]) -> list[marks.Process]:
    return [each for each in processes if (status := family.status(each.pid)) and status.alive]
