"""Runs futures' callbacks apart from the thread that settles futures, so that one may wait for another call."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from ensemble.client.forks import children_end_here

Callback = Callable[[Future[Any]], object]


class Callbacks:
    """Calls futures' callbacks in the order in which they are put, on a thread of its own."""

    def __init__(self) -> None:
        self._due: SimpleQueue[tuple[Callback, Future[Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="ensemble callbacks", daemon=True)

    def start(self) -> None:
        """Starts the thread. Call it before any callback is due, since no thread can be started while Python exits."""
        self._thread.start()

    def put(self, callback: Callback, future: Future[Any]) -> None:
        self._due.put((callback, future))

    def close(self) -> None:
        self._due.put(None)

    def join(self) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _serve(self) -> None:
        while due := self._due.get():
            callback, future = due
            try:
                with children_end_here():
                    callback(future)
            except BaseException:  # Logged where the standard library logs it.
                logging.getLogger("concurrent.futures").exception("exception calling callback for %r", future)
            del due, callback, future  # The future's result may be large.
