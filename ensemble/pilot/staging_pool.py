"""Stages tasks' files in threads, so that no copy holds up the pilot's loop."""

import asyncio
import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from ensemble.journal.task_state import TaskState
from ensemble.pilot.core.events import Staged, StageFiles
from ensemble.session import transfer
from ensemble.session.directory import Session
from ensemble.session.file_tree import TransferError
from ensemble.session.private_files import private_name
from ensemble.session.rehearsal_files import rehearsal_files_of
from ensemble.session.transfer import Staging
from ensemble.session.unlogged_staging import Unlogged

_QUICK_THREADS = 4
_MOST_THREADS = 64
_SLOW_SECONDS = 0.25
_STOP_SECONDS = 10


class StagingPool:
    """Runs `StageFiles` actions in threads, and answers each with one `Staged`, in the loop's thread."""

    def __init__(self, session: Session, origin: str, on_staged: Callable[[Staged], None]) -> None:
        self._bases, self._on_staged = transfer.bases(session, origin), on_staged
        self._logs, self._config = session.staging_logs, session.config()
        self._rehearsal_files = rehearsal_files_of(session, self._config)
        self._private_names = [private_name(each) for each in reversed(self._config.locations)]
        self._began = time.time()
        self._stagings: dict[str, Staging] = {}
        self._queue: queue.SimpleQueue[tuple[str, Staging]] = queue.SimpleQueue()
        self._threads = 0
        self._taken_at = 0.0
        self._check: asyncio.TimerHandle | None = None

    def __contains__(self, uid: str) -> bool:
        return uid in self._stagings

    def stage(self, action: StageFiles) -> None:
        uid = action.task.spec.uid
        self._stagings[uid] = staging = self._describe(action)
        self._queue.put((uid, staging))
        if self._threads < min(_QUICK_THREADS, len(self._stagings)):
            self._add_thread()
        if self._check is None:
            self._check = asyncio.get_running_loop().call_later(_SLOW_SECONDS, self._grow_if_blocked)

    def stop(self, uid: str) -> None:
        staging = self._stagings[uid]
        staging.stop.set()
        # A copy on a dead file system never returns.
        asyncio.get_running_loop().call_later(
            _STOP_SECONDS, self._done, uid, staging, TransferError("the copy would not end", "stopped")
        )

    def _describe(self, action: StageFiles) -> Staging:
        task = action.task
        sandbox = task.sandbox(self._bases["shared"])
        kind: Literal["inputs", "results"] = "results" if task.due else "inputs"
        # Not the attempt's number, which is used again if a crash of the node loses the end of the journal.
        turn = task.due.time if task.due else task.fresh_starts
        return Staging(
            kind,
            action.transfers,
            self._bases | {"task": sandbox},
            self._logs / f"{task.spec.uid}.{kind}",
            str(turn),
            str(self._config.created),
            rehearsal=self._rehearsal_files,
            unlogged=None if self._config.logs_staging else self._unlogged(task, sandbox),
            private_names=self._private_names,
        )

    def _unlogged(self, task: TaskState, sandbox: str) -> Unlogged:
        """Returns what is known of a task's staging in the jobs that kept no log."""
        if task.due:
            return Unlogged(was_cut_off=task.due.time < self._began)
        return Unlogged(
            frozenset(task.spec.inputs if task.attempts else ()),
            None if task.spec.sandbox else Path(sandbox),
            task.all_attempts[0].started if task.attempts else self._began,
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
                uid, staging = self._queue.get()
                self._done(uid, staging, _run(staging))

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        while True:
            uid, staging = self._queue.get()
            self._taken_at = time.monotonic()
            problem = _run(staging)
            with contextlib.suppress(RuntimeError):  # The loop has ended.
                loop.call_soon_threadsafe(self._done, uid, staging, problem)

    def _done(self, uid: str, staging: Staging, problem: TransferError | None) -> None:
        if self._stagings.get(uid) is staging:
            del self._stagings[uid]
            if problem is None:
                self._on_staged(Staged(uid, None))
            else:
                self._on_staged(Staged(uid, str(problem), problem.topic, problem.errno, problem.target))


def _run(staging: Staging) -> TransferError | None:
    """Makes the sandbox and the transfers, and returns the first problem."""
    try:
        os.makedirs(staging.bases["task"], exist_ok=True)
    except OSError as error:
        return TransferError.of(error)
    return next(iter(staging.run()), None)
