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
    """Runs `StageFiles` actions in threads, and answers each with one `Staged`, in the loop's thread."""

    def __init__(
        self, session: Session, origin: str, again: bool, on_staged: Callable[[Staged], None]
    ) -> None:
        self._bases, self._on_staged = transfer.bases(session, origin), on_staged
        self._again = again
        self._rehearsal_files = rehearsal_files_of(session, session.config())
        self._copiers: dict[str, Copier] = {}
        self._queue: queue.SimpleQueue[tuple[StageFiles, Copier]] = queue.SimpleQueue()
        self._threads = 0
        self._taken_at = 0.0
        self._check: asyncio.TimerHandle | None = None

    def __contains__(self, uid: str) -> bool:
        return uid in self._copiers

    def stage(self, action: StageFiles) -> None:
        sandbox = action.task.sandbox(self._bases["shared"])
        copier = self._copiers[action.task.spec.uid] = Copier(
            self._bases | {"task": sandbox}, again=self._again, rehearsal=self._rehearsal_files
        )
        self._queue.put((action, copier))
        if self._threads < min(_QUICK_THREADS, len(self._copiers)):
            self._add_thread()
        if self._check is None:
            self._check = asyncio.get_running_loop().call_later(_SLOW_SECONDS, self._grow_if_blocked)

    def stop(self, uid: str) -> None:
        copier = self._copiers[uid]
        copier.stop.set()
        # A copy on a dead file system never returns.
        asyncio.get_running_loop().call_later(
            _STOP_SECONDS, self._done, uid, copier, "the copy would not end"
        )

    def _grow_if_blocked(self) -> None:
        """Adds a thread if the queue has stood still. Small copies must not queue behind a few large ones."""
        self._check = None
        if not self._queue.empty():
            if time.monotonic() > self._taken_at + _SLOW_SECONDS and self._threads < _MOST_THREADS:
                self._add_thread()
            self._check = asyncio.get_running_loop().call_later(_SLOW_SECONDS, self._grow_if_blocked)

    def _add_thread(self) -> None:
        # Not a pool of the library's, which would wait at exit for a thread that is stuck.
        thread = threading.Thread(target=self._work, args=(asyncio.get_running_loop(),), daemon=True)
        try:
            thread.start()
            self._threads += 1
        except RuntimeError:  # The process limit.
            while not (self._threads or self._queue.empty()):
                action, copier = self._queue.get()
                self._done(action.task.spec.uid, copier, _copy_all(action, copier))

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        while True:
            action, copier = self._queue.get()
            self._taken_at = time.monotonic()
            problem = _copy_all(action, copier)
            with contextlib.suppress(RuntimeError):  # The loop has ended.
                loop.call_soon_threadsafe(self._done, action.task.spec.uid, copier, problem)

    def _done(self, uid: str, copier: Copier, problem: str | None) -> None:
        if self._copiers.get(uid) is copier:
            del self._copiers[uid]
            self._on_staged(Staged(uid, problem))


def _copy_all(action: StageFiles, copier: Copier) -> str | None:
    """Makes the transfers, and returns the first problem.

    Outputs are saved as far as they are there; inputs are all or nothing.
    """
    problems = []
    for each in action.transfers:
        if copier.stop.is_set():
            return "the staging was stopped"
        try:
            os.makedirs(copier.bases["task"], exist_ok=True)
            copier.execute(each)
        except (TransferError, OSError, RecursionError) as error:
            problems.append(str(error))
            if action.task.due is None:
                break
    return problems[0] if problems else None
