"""Ends tasks before their time: with TERM, then with KILL, and at last by giving up on them."""

import signal
import time
from collections.abc import Callable

from ensemble.worker import process_tree
from ensemble.worker.grace import Grace
from ensemble.worker.protocol import DYING_SECONDS
from ensemble.worker.task import WorkerTask

_UNBEGUN_SECONDS = 0.5
"""How long a helper gets to start a task that is to be stopped, and then to die. It has nothing to save."""


class Stopping:
    """Holds the tasks that have been told to stop and have not exited. Each is in one stage, until a deadline."""

    def __init__(self, new_grace: Callable[[WorkerTask], Grace]) -> None:
        self._new_grace = new_grace
        self._starting: dict[WorkerTask, float] = {}
        self._warned: dict[WorkerTask, float] = {}
        self._killed: dict[WorkerTask, float] = {}

    def __bool__(self) -> bool:
        return bool(self._starting or self._warned or self._killed)

    def add(self, task: WorkerTask) -> None:
        if not task.stopped:
            task.stopped = True
            self._starting[task] = time.monotonic() + _UNBEGUN_SECONDS
            self._warn(task)

    def discard(self, task: WorkerTask) -> None:
        for stage in (self._starting, self._warned, self._killed):
            stage.pop(task, None)

    def step(self, now: float) -> list[WorkerTask]:
        """Returns the tasks that have outlived KILL, as a process can that waits for a file system."""
        for task in list(self._starting):
            self._warn(task)
        for task in _take_due(self._starting, now):
            process_tree.send([task.pid], signal.SIGKILL)
            self._killed[task] = now + _UNBEGUN_SECONDS
        for task in self._warned:
            # But for its wrapper, all that is left of it would have died of TERM.
            if task.ignores_term and task.grace and not task.grace.is_in_use():
                self._warned[task] = now
        for task in _take_due(self._warned, now):
            if first := task.first:
                process_tree.send([-first, first], signal.SIGKILL)
            self._killed[task] = now + DYING_SECONDS
        return _take_due(self._killed, now)

    def _warn(self, task: WorkerTask) -> None:
        """Sends TERM, if the task has a process of its own by now."""
        if (first := task.first) is None:
            return
        del self._starting[task]
        task.grace = self._new_grace(task)
        self._warned[task] = task.grace.deadline
        # Read before the signal: a task that has finished by now has finished by itself.
        task.interrupted = (own := process_tree.status(first)) is not None and own.alive
        # Commands such as `timeout` leave the group. A launcher tells its ranks itself.
        task.grace.warn(first, [first] if task.is_launcher else process_tree.trees([first]))


def _take_due(stage: dict[WorkerTask, float], now: float) -> list[WorkerTask]:
    due = [task for task, deadline in stage.items() if deadline <= now]
    for task in due:
        del stage[task]
    return due
