"""Finds the processes that tasks have left behind, works out whose they are, and kills them."""

import signal
from collections.abc import Callable, Collection, Iterable, Mapping

from ensemble.worker import process_tags, process_tree
from ensemble.worker.task import WorkerTask


class Orphans:
    """Keeps the owners of each process that the worker has adopted: the tasks that it may have come from."""

    def __init__(self, is_own: Callable[[int], bool]) -> None:
        """`is_own` says whether the worker itself has started a process."""
        self._is_own = is_own
        self.adopts = process_tree.adopt_orphans()
        self._owners: dict[int, set[int]] = {}

    def __bool__(self) -> bool:
        """Returns whether any is known that has not been reaped."""
        return bool(self._owners)

    def find(self, exited: Mapping[int, WorkerTask], running: Iterable[WorkerTask]) -> dict[int, set[int]]:
        """Returns the orphans that no running task can own, each with the tags of its owners.

        `exited` are the tasks, by tag, whose first process has exited.
        """
        if self.adopts:
            orphans = [pid for pid in process_tree.own_children() if not self._is_own(pid)]
        else:
            self._owners.clear()
            orphans = [process.pid for process in process_tags.find(exited.__contains__, None)]
        if not orphans:
            return {}
        at_work = {task.order["id"] for task in running}
        by_group = {task.group: tag for tag, task in exited.items()}
        for pid in orphans:
            if pid not in self._owners:
                # This is the first exit since it appeared, so its owner is still among these.
                present = at_work | exited.keys()
                self._owners[pid] = (process_tags.look_at(pid).tags & present) or present
            # One without a tag is known by its process group, unless it has left that too.
            if len(self._owners[pid]) > 1 and (seen := process_tree.status(pid)) and seen.group in by_group:
                self._owners[pid] = {by_group[seen.group]}
        return {pid: self._owners[pid] for pid in orphans if self._owners[pid].isdisjoint(at_work)}

    def assign(self, pid: int, tag: int) -> None:
        self._owners[pid] = {tag}

    def forget(self, pid: int) -> None:
        """Drops a process that has been reaped."""
        self._owners.pop(pid, None)


def kill(orphan: int, groups: Collection[int]) -> None:
    """Kills an orphan with its descendants, and with its process group if that is one of `groups`."""
    tree = process_tree.trees([orphan])
    # No fork outruns a signal to a group. While the orphan is in it, its id cannot have been given to another.
    if (seen := process_tree.status(orphan)) and seen.group in groups:
        tree.append(-seen.group)
    process_tree.send(tree, signal.SIGKILL)
