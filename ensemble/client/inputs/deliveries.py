"""Knows what staging writes on the user's side. That is the workflow's own product, and no input."""

import os
from collections.abc import Iterable
from posixpath import basename, join, normpath

from ensemble import paths
from ensemble.model.task import Sweep, Transfer
from ensemble.session.real_paths import upwards
from ensemble.workflow.sweeps import walks
from ensemble.workflow.sweeps.marks import MARK, head


def final_target(transfer: Transfer, target: str, is_directory: bool = False) -> str:
    """Returns the path that a transfer writes, which is in its target if that is a directory."""
    written = transfer.target.path
    receives = not transfer.named and (is_directory or written.endswith("/") or not written.strip("./"))
    return join(target, basename(transfer.source.path.rstrip("/"))) if receives else target


class Deliveries:
    """Holds those paths. It lists a sweep's only when it is asked about one that begins as they do."""

    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._paths: set[str] = set()
        self._unlisted: dict[str, list[Sweep]] = {}
        """By what their paths begin with."""

    def note(self, transfers: Iterable[Transfer]) -> None:
        self._paths.update(self._written(each) for each in transfers if reaches_the_user(each))

    def note_sweep(self, sweep: Sweep) -> None:
        transfers = sweep.model.inputs + sweep.model.outputs
        marks = walks.marks_of(sweep)
        for each in transfers:
            if not (reaches_the_user(each) or MARK.match(each.target.path)):
                continue
            target = join(self._origin, each.target.path)
            if not marks.has_file_names(each) or (".." in target and MARK.search(target)):
                self._list(sweep)
                return
            if not reaches_the_user(each):
                continue
            if MARK.search(path := self._written(each)):
                self._unlisted.setdefault(head(path), []).append(sweep)
            else:
                self._paths.add(path)

    def __contains__(self, path: object) -> bool:
        for start in [start for start in self._unlisted if str(path).startswith(start)]:
            for sweep in self._unlisted.pop(start):
                self._list(sweep)
        return path in self._paths

    def covers(self, path: str) -> bool:
        """Returns whether a path is written, or a directory above it."""
        return bool(self._paths or self._unlisted) and any(each in self for each in upwards(path))

    def may_cover(self, path: str) -> bool:
        """Returns whether `covers` may depend on what the marks in a path stand for."""
        start = head(path)
        return any(map(start.startswith, self._unlisted)) or any(
            each.startswith(start) for each in (*self._paths, *self._unlisted)
        )

    def _list(self, sweep: Sweep) -> None:
        for task in walks.differing_copies(sweep, (sweep.model.inputs, sweep.model.outputs)):
            self.note(task.inputs + task.outputs)

    def _written(self, transfer: Transfer) -> str:
        path = paths.normal(join(self._origin, transfer.target.path))
        return normpath(final_target(transfer, path, os.path.isdir(path)))


def reaches_the_user(transfer: Transfer) -> bool:
    return transfer.target.base == "origin" or transfer.target.path.startswith("/")
