"""Reads and changes tasks' files in helpers, so that a stalled file system holds up only the tasks that use it."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ensemble.worker.helpers import Helper, Helpers

_SLOW_SECONDS = 0.02
_SHORTAGE_SECONDS = 0.1
_MOST_SHORTAGES = 100


class FileCall:
    """Describes one call of a module's function. `then` gets its result, or None if there will be none."""

    shortages: int = 0
    """How often it has had to wait for a helper."""
    helper: Helper | None = None

    def __init__(
        self,
        function: Callable[..., object],
        arguments: Sequence[object],
        then: Callable[[Any], None],
        needs_helper: bool,
    ) -> None:
        self.function, self.arguments, self.then = function, arguments, then
        self.needs_helper = needs_helper
        """Whether it is too slow for the worker to make it itself, where no helper can be had."""


class FileCalls:
    """Runs a queue of calls. They share the idle helpers, and one more is forked when those at work are slow."""

    def __init__(self, helpers: Helpers) -> None:
        self._helpers = helpers
        self._queue: deque[FileCall] = deque()
        self._active: set[FileCall] = set()
        self._deadlines: dict[FileCall, float] = {}
        self._last_begun = self._paused_until = 0.0

    def __len__(self) -> int:
        return len(self._queue) + len(self._active)

    @property
    def pause(self) -> float | None:
        if not (self._queue or self._deadlines):
            return None
        return min([self._next_turn(), *self._deadlines.values()]) - time.monotonic()

    def add(
        self,
        function: Callable[..., object],
        arguments: Sequence[object],
        then: Callable[[Any], None],
        needs_helper: bool = False,
    ) -> FileCall:
        self._queue.append(call := FileCall(function, arguments, then, needs_helper))
        return call

    def limit(self, call: FileCall, seconds: float) -> None:
        """Gives up on a call that is still open, unless it ends within so many seconds."""
        self._deadlines.setdefault(call, time.monotonic() + seconds)

    def cancel(self, call: FileCall) -> None:
        """Drops a call that is still open, without a word to its `then`."""
        self._deadlines.pop(call, None)
        if call.helper:
            self._active.remove(call)
            self._helpers.kill(call.helper)
        else:
            self._queue.remove(call)

    def step(self) -> None:
        now = time.monotonic()
        for call in [call for call, deadline in self._deadlines.items() if deadline <= now]:
            self.cancel(call)
            call.then(None)
        while self._next_turn() <= now:
            self._last_begun = now
            self._begin(self._queue.popleft())

    def _next_turn(self) -> float:
        if not self._queue:
            return math.inf
        if self._helpers.has_idle:
            return 0
        return max(self._paused_until, self._last_begun + _SLOW_SECONDS if self._active else 0)

    def _begin(self, call: FileCall) -> None:
        try:
            helper = self._helpers.take()
            self._helpers.ask(helper, call.function, call.arguments, partial(self._end, call))
        except OSError:  # At the limit on processes, ending a task is what makes room.
            if not call.needs_helper:
                self._end(call, call.function(*call.arguments))
            elif call.shortages < _MOST_SHORTAGES:
                call.shortages += 1
                self._paused_until = time.monotonic() + _SHORTAGE_SECONDS
                self._queue.append(call)
            else:
                self._end(call, None)
        else:
            call.helper = helper
            self._active.add(call)

    def _end(self, call: FileCall, result: object) -> None:
        self._active.discard(call)
        self._deadlines.pop(call, None)
        call.then(result)
