"""Defines the back end with which joblib, and so scikit-learn, runs its loops on an `Executor`."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from joblib.parallel import AutoBatchingMixin, FallbackToBackend, ParallelBackendBase

from ensemble.adapters.pools import checked
from ensemble.client.executor.pool import Executor
from ensemble.client.python.calls import name_of
from ensemble.exceptions import EnTKValueError

__all__ = ["EnsembleBackend"]


class EnsembleBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """Runs each of joblib's batches as a call of `pool`, with that pool's options."""

    default_n_jobs = -1
    supports_retrieve_callback = True
    supports_inner_max_num_threads = True

    def __init__(self, pool: Executor, **settings: Any) -> None:
        super().__init__(**settings)
        self._pool = self._limited = checked(pool, "EnsembleBackend")
        self._open: set[Future[Any]] = set()
        self.parallel: object = None

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise EnTKValueError("EnsembleBackend: n_jobs cannot be 0. With -1, a loop uses the whole job.")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        # Given 1, joblib would run the loop in the script, and so on the login node.
        return max(2, self._with_threads().slots + 1 + (n_jobs or -1))

    def configure(self, n_jobs: int = -1, parallel: object = None, **_: object) -> int:
        """Prepares for the loops of one `Parallel`, and returns how many batches it may have running."""
        if parallel is not self.parallel:
            # joblib gives one back end to all loops, and does not say which of them aborts.
            own = EnsembleBackend(
                self._pool, nesting_level=self.nesting_level, inner_max_num_threads=self.inner_max_num_threads
            )
            own.parallel = parallel
            raise FallbackToBackend(own)
        pool, most = self._with_threads(), self.effective_n_jobs(n_jobs)
        # joblib submits twice `n_jobs`, or everything, and leaves it to the back end to hold the rest back.
        self._limited = pool.options(max_running=most) if 1 < most < pool.slots else pool
        return most

    def submit(self, func: Any, callback: Callable[[Future[Any]], object] | None = None) -> Future[Any]:
        """Submits the batch `func`, and returns its future."""
        function, args, kwargs = func.items[0]
        try:
            # A large value is stored once only if it is an argument of its own, and batches mostly share theirs.
            future = self._limited.submit(_runner(name_of(function)), *args, *kwargs.values(), batch=func)
        except Exception as error:
            # Later batches are submitted from callbacks, where an error would leave the loop waiting for ever.
            future = Future()
            future.set_exception(error)
        self._open.add(future)
        future.add_done_callback(self._open.discard)
        if callback:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future[Any]) -> list[Any]:
        """Returns the results of a batch. With several ranks, each is a list with one value a rank."""
        results = out.result()
        if isinstance(results, tuple):
            return list(results)
        return [list(values) for values in zip(*results, strict=True)]

    def abort_everything(self, ensure_ready: bool = True) -> None:
        for future in list(self._open):
            future.cancel()

    def terminate(self) -> None:
        self.reset_batch_stats()

    def _with_threads(self) -> Executor:
        threads = self.inner_max_num_threads
        return self._pool.options(threads_per_rank=threads) if threads else self._pool


def _runner(name: str) -> Callable[..., tuple[Any, ...]]:
    """Returns a function that runs a batch, and shows in the session as `name`."""

    # As an inner function it travels by value, so the call's environment needs no Ensemble.
    def run(*_: object, batch: Any) -> tuple[Any, ...]:
        return tuple(batch())

    run.__name__ = name
    return run
