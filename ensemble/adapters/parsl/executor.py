"""Defines the executor with which Parsl runs its apps on an `Executor`."""

import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future
from typing import Any

from parsl.app.errors import RemoteExceptionWrapper
from parsl.executors.base import ParslExecutor

from ensemble.adapters.parsl import mpi_apps
from ensemble.adapters.parsl.specification import fields_of
from ensemble.adapters.pools import checked, without_options
from ensemble.client.executor.pool import Executor
from ensemble.client.python.calls import name_of

_MOST_VIEWS = 256


class EnsembleExecutor(ParslExecutor):  # type: ignore[misc]
    """Runs each app as a task of `pool`, which it ends when Parsl cleans up."""

    working_dir = None
    """Parsl's staging reads this."""

    def __init__(self, pool: Executor, label: str = "ensemble") -> None:
        super().__init__()
        self.label = label
        self._pool, self._options = without_options(checked(pool, "EnsembleExecutor"))
        self._views: dict[str, Executor] = {}
        self._open: set[Future[Any]] = set()
        # Parsl submits from a thread of its own, which goes on during the cleanup.
        self._lock = threading.Lock()

    def submit(
        self, app: Callable[..., Any], specification: Mapping[str, Any] | None, /, *args: Any, **kwargs: Any
    ) -> Future[Any]:
        """Submits an app whose dependencies have ended, in the shape that its specification asks for."""
        fields = self._options | fields_of(specification or {})
        with self._lock:
            if fields.keys() & {"ranks", "rank_groups"} and (body := mpi_apps.body_of(app)):
                future = mpi_apps.submit(self._pool, fields, body, args, kwargs)
            else:
                future = self._view(fields).submit(_raising(app), *args, **kwargs)
            self._open.add(future)
        future.add_done_callback(self._open.discard)
        return future

    def shutdown(self) -> None:
        """Gives the job back. As Parsl's own executors for batch jobs do, it ends the apps that are left."""
        with self._lock:
            if any(not future.done() for future in list(self._open)):
                error = sys.exc_info()[1]
                error = error if isinstance(error, KeyboardInterrupt) else CancelledError()
                self._pool.__exit__(type(error), error, None)
            else:
                # Waiting could be for the apps of another executor on this pool, whose turn comes after ours.
                self._pool.shutdown(wait=False)
        super().shutdown()

    def _view(self, fields: Mapping[str, Any]) -> Executor:
        """Returns the pool for calls with these fields. Checking them takes much longer than a short call."""
        if (key := repr(fields)) not in self._views:
            if len(self._views) == _MOST_VIEWS:
                self._views.clear()
            self._views[key] = self._pool.options(**fields)
        return self._views[key]


def _raising(app: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that raises the exception which Parsl's app would return, so that its task fails."""

    # As an inner function it travels by value, so the call's environment needs no Ensemble.
    def run(*args: Any, **kwargs: Any) -> Any:
        if isinstance(result := app(*args, **kwargs), RemoteExceptionWrapper):
            raise result.get_exception()
        return result

    run.__name__ = name_of(app)
    return run
