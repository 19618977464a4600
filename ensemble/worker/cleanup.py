"""Ends processes that do not descend from the worker: what launched ranks, or an earlier pilot, have left."""

import math
import signal
import time
from collections.abc import Callable, Collection, Iterable

from ensemble.worker import process_tags, process_tree
from ensemble.worker.memory import MemoryKills
from ensemble.worker.protocol import DYING_SECONDS, CleanedUp, CleanUp

_LOOK_SECONDS = 0.02
_TERM_SECONDS = 2
_LINGER_SECONDS = 1
_RAREST_LOOK_SECONDS = 30


class RankCleanup:
    """Kills what a launched task's ranks have left on this node, and reports when it is gone or stuck."""

    def __init__(self, node: str | None, memory: MemoryKills) -> None:
        self._node, self._memory = node, memory
        self._open: dict[int, tuple[CleanUp, float]] = {}

    @property
    def pause(self) -> float | None:
        return _LOOK_SECONDS if self._open else None

    def add(self, order: CleanUp) -> None:
        self._open[order["id"]] = order, time.monotonic()

    def step(self) -> list[CleanedUp]:
        if not self._open:
            return []
        found = process_tags.find(self._open.__contains__, self._node)
        process_tree.send(process_tree.trees(process.pid for process in found), signal.SIGKILL)
        left = {tag for process in _living(found) for tag in process.tags}
        answers = []
        for tag, (order, asked) in list(self._open.items()):
            if tag not in left or time.monotonic() > asked + DYING_SECONDS:
                del self._open[tag]
                oom = order["killed"] and self._memory.claim(since=asked - order["seconds"])
                answers.append(CleanedUp(op="cleaned_up", id=tag, oom=oom, stuck=tag in left))
        return answers


class BackgroundProcesses:
    """Kills what a task's ranks have left in the background, once all of them on this node have ended.

    A launcher waits for whatever holds a rank's output open, such as a monitor. The checks grow rare as tasks
    grow old.
    """

    def __init__(self, node: str | None) -> None:
        self._node = node
        self._since: dict[int, float] = {}
        self._suspects: set[int] = set()
        self._due = 0.0

    @property
    def pause(self) -> float | None:
        return self._due - time.monotonic() if self._since else None

    def expect(self, tag: int) -> None:
        now = time.monotonic()
        self._due = min(self._due if self._since else math.inf, now + _LINGER_SECONDS)
        self._since[tag] = now

    def forget(self, tag: int) -> None:
        self._since.pop(tag, None)

    def forget_all(self, which: Callable[[int], bool]) -> None:
        self._since = {tag: since for tag, since in self._since.items() if not which(tag)}

    def step(self) -> None:
        if not self._since or (now := time.monotonic()) < self._due:
            return
        found = [
            each for each in _living(process_tags.find(self._since.__contains__, self._node)) if each.wrapper
        ]
        at_work = {tag for each in found if not each.has_outlived_its_rank() for tag in each.tags}
        left = [each for each in found if not each.tags & at_work]
        # Only at the second look: a filter behind the command may be writing its last lines.
        process_tree.send(
            process_tree.trees(each.pid for each in left if each.tags & self._suspects), signal.SIGKILL
        )
        self._suspects = {tag for each in left for tag in each.tags}
        youngest = 0 if left else now - max(self._since.values())
        self._due = now + min(max(youngest / 10, _LINGER_SECONDS), _RAREST_LOOK_SECONDS)


def end_earlier_jobs(ended: Collection[int], job_tag: int, node: str | None) -> None:
    """Ends the processes on this node that these jobs of the session have left. Its others may be at work here."""
    spared = process_tree.ancestors()  # The resume may have been started by one of those tasks.

    def leftovers() -> list[process_tags.Process]:
        found = process_tags.find(lambda tag: process_tags.is_from_jobs(tag, ended, job_tag), node)
        return [each for each in found if each.pid not in spared and job_tag not in each.tags]

    _end(leftovers)


def end_ranks(job_tag: int, node: str) -> None:
    """Ends this job's ranks on the node.

    It spares the launchers: those on the pilot's node serve other nodes too.
    """

    def ranks() -> list[process_tags.Process]:
        found = process_tags.find(lambda tag: process_tags.is_attempt(tag, job_tag), node)
        return [each for each in found if each.is_rank()]

    _end(ranks)


def _end(find: Callable[[], list[process_tags.Process]]) -> None:
    """Ends the processes that `find` gives, with TERM first, which a launcher passes on to other nodes."""
    began, found = time.monotonic(), _living(find())
    process_tree.send((process.pid for process in found), signal.SIGTERM, signal.SIGCONT)
    while found and (waited := time.monotonic() - began) < DYING_SECONDS:
        time.sleep(_LOOK_SECONDS)
        found = _living(find())
        if waited > _TERM_SECONDS:
            process_tree.send((process.pid for process in found), signal.SIGKILL)


def _living(processes: Iterable[process_tags.Process]) -> list[process_tags.Process]:
    return [each for each in processes if (status := process_tree.status(each.pid)) and status.alive]
