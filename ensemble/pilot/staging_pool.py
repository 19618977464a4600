"""Stages tasks' files in threads, so that no copy holds up the pilot's loop."""

import asyncio
import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable

from ensemble.pilot.core.events import Staged, StageFiles
from ensemble.session import transfer
from ensemble.session.directory import Session
from ensemble.session.rehearsal_files import rehearsal_files_of
from ensemble.session.transfer import Copier, TransferError

_QUICK_THREADS = 4
_MOST_THREADS = 64
_SLOW_SECONDS = 0.25
_STOP_SECONDS = 10


class StagingPool:
    def __init__(self, session: Session, origin: str, tell: Callable[[Staged], None]) -> None:
        self._bases, self._tell = transfer.bases(session, origin), tell
        self._again = session.last_epoch().number > 1
        self._guard = rehearsal_files_of(session, session.config())
        self._orders: dict[str, Copier] = {}
        self._queue: queue.SimpleQueue[tuple[StageFiles, Copier]] = queue.SimpleQueue()
        self._threads = 0
        self._taken_at = 0.0
        self._check: asyncio.TimerHandle | None = None

    def __contains__(self, uid: str) -> bool:
        return uid in self._orders

    def carry(self, order: StageFiles) -> None:
        sandbox = order.task.sandbox(self._bases["shared"])
        carrier = self._orders[order.task.spec.uid] = Copier(
            self._bases | {"task": sandbox}, again=self._again, rehearsal=self._guard
        )
        self._queue.put((order, carrier))
        if self._threads < min(_QUICK_THREADS, len(self._orders)):
            self._add_thread()
        self._check = self._check or asyncio.get_running_loop().call_later(_SLOW_SECONDS, self._unblock)

    def stop(self, uid: str) -> None:
        carrier = self._orders[uid]
        carrier.stop.set()
        # A copy on a dead file system never returns.
        asyncio.get_running_loop().call_later(
            _STOP_SECONDS, self._done, uid, carrier, "the copy would not end"
        )

    def _unblock(self) -> None:
        """Small copies must not queue behind a few large ones."""
        self._check = None
        if not self._queue.empty():
            if time.monotonic() > self._taken_at + _SLOW_SECONDS and self._threads < _MOST_THREADS:
                self._add_thread()
            self._check = asyncio.get_running_loop().call_later(_SLOW_SECONDS, self._unblock)

    def _add_thread(self) -> None:
        # Not a pool of the library's, which would wait at exit for a thread that is stuck.
        thread = threading.Thread(target=self._work, args=(asyncio.get_running_loop(),), daemon=True)
        try:
            thread.start()
            self._threads += 1
        except RuntimeError:  # The process limit.
            while not (self._threads or self._queue.empty()):
                order, carrier = self._queue.get()
                self._done(order.task.spec.uid, carrier, _carry(order, carrier))

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        while True:
            order, carrier = self._queue.get()
            self._taken_at = time.monotonic()
            problem = _carry(order, carrier)
            with contextlib.suppress(RuntimeError):  # The loop has ended.
                loop.call_soon_threadsafe(self._done, order.task.spec.uid, carrier, problem)

    def _done(self, uid: str, carrier: Copier, problem: str | None) -> None:
        if self._orders.get(uid) is carrier:
            del self._orders[uid]
            self._tell(Staged(uid, problem))


def _carry(order: StageFiles, carrier: Copier) -> str | None:
    """The first problem. Outputs are saved as far as they are there; inputs are all or nothing."""
    problems = []
    for each in order.transfers:
        if carrier.stop.is_set():
            return "the staging was stopped"
        try:
            os.makedirs(carrier.bases["task"], exist_ok=True)
            carrier.execute(each)
        except (TransferError, OSError, RecursionError) as error:
            problems.append(str(error))
            if order.task.due is None:
                break
    return problems[0] if problems else None
