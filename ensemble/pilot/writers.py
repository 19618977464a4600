"""Writes the files that tasks wait for on threads, so that a stalled file system does not hold up the pilot's loop."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable

_MOST_THREADS = 4

Write = Callable[[], str]
"""Writes a file, and returns its name."""
Then = Callable[[str | Exception], None]


class Writers:
    """Runs each `Write` on one of a few threads, and hands its result or its error back in the loop."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Write, Then]] = queue.SimpleQueue()
        self._threads = self._open = 0

    def submit(self, write: Write, then: Then) -> None:
        loop = asyncio.get_running_loop()
        self._open += 1
        if self._threads < min(self._open, _MOST_THREADS):
            # Not a pool of the library's, which would wait at exit for a thread that is stuck.
            with contextlib.suppress(RuntimeError):  # The process limit.
                threading.Thread(target=self._work, args=(loop,), daemon=True).start()
                self._threads += 1
        if self._threads:
            self._queue.put((write, then))
        else:
            loop.call_soon(self._on_written, then, _outcome_of(write))

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        while True:
            write, then = self._queue.get()
            outcome = _outcome_of(write)
            with contextlib.suppress(RuntimeError):  # The loop has ended.
                loop.call_soon_threadsafe(self._on_written, then, outcome)

    def _on_written(self, then: Then, outcome: str | Exception) -> None:
        self._open -= 1
        then(outcome)


def _outcome_of(write: Write) -> str | Exception:
    try:
        return write()
    except Exception as error:  # It would otherwise end the thread, and leave tasks waiting.
        return error
