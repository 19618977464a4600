"""Watches the tasks that have a `stall_timeout` for output and for use of a CPU."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from ensemble.worker import family, marks
from ensemble.worker.protocol import Active, Watch


@dataclass(slots=True)
class _Watched:
    order: Watch
    due: float
    last: tuple[int, int] = (0, 0)


class Activity:
    def __init__(self, node: str | None, logged: Callable[[int], int]) -> None:
        self._node, self._logged = node, logged
        self._watched: dict[int, _Watched] = {}

    @property
    def pause(self) -> float | None:
        due = min((each.due for each in self._watched.values()), default=None)
        return None if due is None else due - time.monotonic()

    def watch(self, order: Watch) -> None:
        self._watched[order["id"]] = _Watched(order, time.monotonic() + order["every"])

    def forget(self, mark: int) -> None:
        self._watched.pop(mark, None)

    def step(self, held_back: set[int]) -> list[Active]:
        """A task that is `held_back` by the worker has not stalled."""
        if (pause := self.pause) is None or pause > 0:
            return []
        now = time.monotonic()
        # Those that are nearly due go along, so that /proc is read once for many.
        due = {mark: each for mark, each in self._watched.items() if each.due < now + each.order["every"] / 2}
        wanted = {mark for mark, each in due.items() if each.order["cpu"] != "none"}
        processes = marks.find(wanted.__contains__, self._node) if wanted else []
        news = []
        for mark, each in due.items():
            own = (
                p.pid for p in processes if mark in p.marks and (each.order["cpu"] == "all" or p.is_rank())
            )
            ticks = sum(status.ticks for pid in family.trees(own) if (status := family.status(pid)))
            seen = ticks, sum(map(_size, each.order["files"])) + self._logged(mark)
            if seen != each.last or mark in held_back:
                news.append(Active(op="active", id=mark))
            each.last, each.due = seen, now + each.order["every"]
        return news


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0
