"""Watches the tasks that have a `stall_timeout` for output and for use of a CPU."""

import contextlib
import os
import time
from collections.abc import Callable
from functools import partial

from ensemble.worker import process_tags, process_tree
from ensemble.worker.file_calls import FileCall, FileCalls
from ensemble.worker.protocol import Active, WatchActivity


class _Watched:
    last: tuple[int, int] = (0, 0)
    """Its CPU time, and the bytes that it has written to the node's log."""
    file_bytes: int = 0
    file_call: FileCall | None = None

    def __init__(self, order: WatchActivity, due: float) -> None:
        self.order, self.due = order, due


class Activity:
    """Samples each watched task's CPU time and output, and reports those in which either has changed."""

    def __init__(self, node: str | None, logged: Callable[[int], int], calls: FileCalls) -> None:
        self._node, self._logged, self._calls = node, logged, calls
        self._grown: set[int] = set()
        """The tasks whose files have changed in size since the last step."""
        self._watched: dict[int, _Watched] = {}

    @property
    def pause(self) -> float | None:
        if not self._watched:
            return None
        return min(each.due for each in self._watched.values()) - time.monotonic()

    def watch(self, order: WatchActivity) -> None:
        self._watched[order["id"]] = _Watched(order, time.monotonic() + order["every"])

    def forget(self, tag: int) -> None:
        if (watched := self._watched.pop(tag, None)) and watched.file_call:
            self._calls.cancel(watched.file_call)

    def close(self) -> None:
        for tag in list(self._watched):
            self.forget(tag)

    def step(self, held_back: set[int]) -> list[Active]:
        """Returns news of the tasks that have been active.

        A task that is `held_back` by the worker has not stalled.
        """
        news = [Active(op="active", id=tag) for tag in self._grown]
        self._grown.clear()
        if (pause := self.pause) is None or pause > 0:
            return news
        now = time.monotonic()
        # Those that are nearly due go along, so that /proc is read once for many.
        due = {tag: each for tag, each in self._watched.items() if each.due < now + each.order["every"] / 2}
        wanted = {tag for tag, each in due.items() if each.order["cpu"] != "none"}
        processes = process_tags.find(wanted.__contains__, self._node) if wanted else []
        for tag, each in due.items():
            own = (p.pid for p in processes if tag in p.tags and (each.order["cpu"] == "all" or p.is_rank()))
            ticks = sum(
                status.ticks for pid in process_tree.trees(own) if (status := process_tree.status(pid))
            )
            seen = ticks, self._logged(tag)
            if seen != each.last or tag in held_back:
                news.append(Active(op="active", id=tag))
            each.last, each.due = seen, now + each.order["every"]
            if (paths := list(filter(None, each.order["files"]))) and not each.file_call:
                each.file_call = self._calls.add(_size, [paths], partial(self._on_size, each))
        return news

    def _on_size(self, watched: _Watched, size: int | None) -> None:
        watched.file_call = None
        if size is not None and size != watched.file_bytes:
            watched.file_bytes = size
            self._grown.add(watched.order["id"])


def _size(paths: list[str]) -> int:
    total = 0
    for path in paths:
        with contextlib.suppress(OSError):
            total += os.stat(path).st_size
    return total
