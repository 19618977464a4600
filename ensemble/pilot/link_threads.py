"""Runs a pilot's `Link` beside its loop, since a look at a file or a call to the batch system can take long."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ensemble.pilot.link import Link


class LinkThreads:
    """Starts the link's two threads. What they post, or raise, reaches the loop."""

    def __init__(self, link: "Link", post: Callable[..., None]) -> None:
        self._link, self._loop = link, asyncio.get_running_loop()
        work = partial(link.follow, partial(self._in_the_loop, post)), link.do_duties
        self._threads = [threading.Thread(target=self._run, args=(each,), daemon=True) for each in work]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Returns when both have ended, so that no submission is cut off."""
        self._link.stop.set()
        for thread in self._threads:
            thread.join()

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._in_the_loop(_raise, error)

    def _in_the_loop(self, call: Callable[..., None], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has ended.
            self._loop.call_soon_threadsafe(call, *arguments)


def _raise(error: Exception) -> None:
    raise error
