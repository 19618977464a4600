"""Implements `Executor.map`, which keeps a window of calls ahead of whoever reads the results."""

import array
import threading
import time
from collections import deque
from collections.abc import (
    Callable,
    Iterable,
    Iterator,
    MappingView,
    MutableMapping,
    MutableSequence,
    MutableSet,
    Sequence,
    Sized,
)
from functools import partial
from itertools import islice, repeat
from typing import Any

from ensemble.client.executor.awaiting import with_arguments
from ensemble.client.executor.batches import CallKind
from ensemble.client.executor.callrun import CallRun, ShutDown
from ensemble.client.executor.promise import Promise
from ensemble.functions.packing import Unchanged

_CHUNK_CALLS = 256
_BYTES_AHEAD = 2**30
_LEAST_WINDOW = 8192


class CallMap:
    """Runs one `map`: takes inputs as far as the window has room, submits them in chunks, and yields the results.

    At most `slots` calls can run at once.
    """

    def __init__(
        self,
        run: CallRun,
        kind: CallKind,
        iterables: Sequence[Iterable[Any]],
        slots: int,
        window: int | None,
    ) -> None:
        self._run = run
        self._kind = kind
        iterables = [_as_it_is_now(each) for each in iterables]
        self._inputs: Iterator[tuple[Any, ...]] | None = zip(*iterables, strict=False)
        self._slots = slots
        self._window = window or max(_LEAST_WINDOW, 4 * slots)
        self._is_finite = any(isinstance(each, Sized) for each in iterables)
        # No code of the user's runs between two of their items, so an array cannot change there.
        self._inputs_are_builtin = all(type(each) in (list, tuple, range, repeat) for each in iterables)
        self._ahead: deque[tuple[Promise, int]] = deque()
        """The calls whose results have not been read, each with the store's size before it."""
        self._lock = threading.RLock()
        self._is_read = False

    @property
    def has_inputs(self) -> bool:
        return self._inputs is not None

    def fill(self, to_the_end: bool = False) -> None:
        """Submits calls until the window is full, or with `to_the_end`, until no input is left."""
        with self._lock:
            unchanged: Unchanged | None = {} if self._inputs_are_builtin else None
            while self._inputs is not None and (to_the_end or self._has_room()):
                self._submit(
                    self._inputs, _CHUNK_CALLS if to_the_end else self._window - len(self._ahead), unchanged
                )

    def finish(self) -> None:
        """Submits the remaining calls at shutdown: as in the standard library, all are made, read or not.

        Only a stream that the script has begun to read and then left may have no end.
        """
        if self._is_finite or not self._is_read:
            self.fill(to_the_end=True)

    def results(self, deadline: float | None, done: Callable[["CallMap"], None]) -> Iterator[Any]:
        """Yields the results in the order of the inputs. Calls that are left when it is closed are canceled."""
        self._is_read = True
        refill_at = self._window - min(_CHUNK_CALLS, self._window // 2)
        try:
            while True:
                self._run.starter.refuse_another_process()
                if self._inputs is not None and len(self._ahead) <= refill_at:
                    self._refill()
                if not self._ahead:
                    return
                load = self._ahead[0][0].take(None if deadline is None else deadline - time.monotonic())
                self._ahead.popleft()
                yield load()
        finally:
            self._inputs = None
            done(self)
            while self._ahead:
                self._ahead.pop()[0].cancel()

    def _refill(self) -> None:
        # Once the pool has ended, the calls that were made come first, with their own results and causes.
        if self._run.is_open or not self._ahead:
            try:
                self.fill()
            except ShutDown:
                raise RuntimeError(
                    "this map was cut short: its Executor was shut down before all inputs had been taken. "
                    "Read the results inside the `with` block, or give map a list."
                ) from None

    def _has_room(self) -> bool:
        if len(self._ahead) <= 2 * self._slots:
            return len(self._ahead) < self._window
        return (
            len(self._ahead) < self._window
            and self._run.calls.store.written - self._ahead[0][1] < _BYTES_AHEAD
        )

    def _submit(self, inputs: Iterator[tuple[Any, ...]], most: int, unchanged: Unchanged | None) -> None:
        calls = self._run.calls
        chunk: list[str] = []
        stored = calls.store.written
        wanted = min(most, _CHUNK_CALLS)
        try:
            for args in islice(inputs, wanted):
                kind, packed = with_arguments(self._run, self._kind, args, {}, unchanged)
                if kind is self._kind:
                    chunk.append(packed)
                else:  # It comes after futures of its own.
                    self._send(self._kind, chunk, stored)
                    self._send(kind, [packed], stored)
                if not self._inputs_are_builtin:  # The next input may be long in coming.
                    self._send(self._kind, chunk, stored)
                wanted -= 1
                if calls.store.written != stored:
                    break
            else:
                self._inputs = None if wanted else inputs
        except BaseException:
            self._inputs = None
            raise
        finally:
            self._send(self._kind, chunk, stored)

    def _send(self, kind: CallKind, chunk: list[str], stored: int) -> None:
        if chunk:
            futures = self._run.add(kind, chunk, partial(Promise, self._run.withdraw))
            self._ahead += zip(futures, repeat(stored), strict=False)
            chunk.clear()


def _as_it_is_now(inputs: Iterable[Any]) -> Iterable[Any]:
    """Copies a mutable container, which the script may change once `map` has returned.

    Anything else may be too large to copy.
    """
    if isinstance(inputs, bytearray | array.array):
        return inputs[:]
    if isinstance(inputs, MutableSequence | MutableSet | MutableMapping | MappingView):
        return list(inputs)
    return inputs
