"""Works out what staging has done in a session of format 1, which kept no log of it.

Where that cannot be told, nothing is removed, and no file is replaced that a first staging would have left alone.
"""

import contextlib
import filecmp
import os
from dataclasses import dataclass
from pathlib import Path

from ensemble.model.task import Transfer
from ensemble.session import file_tree


@dataclass(frozen=True)
class Unlogged:
    """Holds what is known of the earlier staging of one list."""

    whole: frozenset[Transfer] = frozenset()
    """The entries that have surely been carried out once."""
    sandbox: Path | None = None
    """The task's sandbox, if these are its inputs and no other task or user has a share in it."""
    first_used: float = 0
    """When a task could first write to the copies."""
    was_cut_off: bool = True
    """Whether an earlier job may have begun this very staging, and made some of its moves."""

    def is_current(self, transfer: Transfer, item: file_tree.Item) -> bool:
        """Returns whether a file of an entry's source has been copied, and has not changed since."""
        return transfer in self.whole and max(item.mtime_ns, item.ctime_ns) <= self.first_used * 1e9

    def is_copy(self, transfer: Transfer, source: Path, target: Path) -> bool:
        """Returns whether the directory `target` is itself an earlier copy of `source`, and so does not receive it."""
        if not source.is_dir():
            return False
        if target.is_symlink():
            return target.samefile(source)
        if self._is_in_sandbox(target):
            return True  # The sandbox was empty at the first staging.
        if os.path.lexists(target / source.name):
            return False
        return transfer in self.whole or _holds_only_copies(target, source)

    def set_aside(self, target: Path, wanted: set[str], aside: Path) -> None:
        """Moves to `aside` the files of an earlier copy that are no longer `wanted`, but not the task's own."""
        if not (self._is_in_sandbox(target) and file_tree.is_directory(target)):
            return
        for path, item in reversed(file_tree.scan(target).items()):
            if str(target / path) in wanted or item.mtime_ns >= self.first_used * 1e9:
                continue
            if item.kind == "directory":
                with contextlib.suppress(OSError):
                    (target / path).rmdir()
            else:
                new = aside / target.name / path
                new.parent.mkdir(parents=True, exist_ok=True)
                (target / path).replace(new)

    def remove_partials(self) -> None:
        """Removes the half copies in the sandbox. Elsewhere, one may belong to a task that is being staged."""
        for directory, directories, files in os.walk(self.sandbox) if self.sandbox else ():
            for name in filter(file_tree.PARTIAL.fullmatch, directories + files):
                file_tree.remove(Path(directory, name))

    def _is_in_sandbox(self, path: Path) -> bool:
        return self.sandbox is not None and self.sandbox.resolve() in path.resolve().parents


def _holds_only_copies(target: Path, source: Path) -> bool:
    """Returns whether `target` has files, and `source` has each of them with the same content."""
    found = False
    for directory, _, names in os.walk(target):
        for path in (Path(directory, name) for name in names):
            original = source / path.relative_to(target)
            if not (original.is_file() and path.is_file() and filecmp.cmp(path, original, shallow=False)):
                return False
            found = True
    return found
