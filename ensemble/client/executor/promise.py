"""Defines the light future that `map` uses for each of its calls."""

import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any


class Promise:
    """Has as much of a `Future` as `map` needs. A whole one has a dozen objects, and collecting them slows a script."""

    __slots__ = ("_error", "_is_running", "_load", "_open", "_withdraw", "uid")

    def __init__(self, withdraw: Callable[["Promise"], bool], uid: str) -> None:
        self._withdraw, self.uid, self._is_running = withdraw, uid, False
        self._error: BaseException | None = None
        self._open = threading.Lock()
        self._open.acquire()

    def running(self) -> bool:
        return self._is_running

    def set_running_or_notify_cancel(self) -> None:
        self._is_running = True

    def set_result(self, load: Callable[[], Any]) -> None:
        """Sets the function that loads the result, which takes no memory until it is read."""
        self._load = load
        self._open.release()

    def set_exception(self, error: BaseException) -> None:
        self._error = error
        self._open.release()

    def cancel(self) -> None:
        if self._withdraw(self):
            self.set_exception(futures.CancelledError())

    def take(self, timeout: float | None) -> Callable[[], Any]:
        """Waits for the call's end, and returns the function that loads its result, or raises. Call it only once."""
        if not self._open.acquire(timeout=-1 if timeout is None else max(0, timeout)):
            raise futures.TimeoutError
        if self._error is not None:
            raise self._error
        return self._load
