"""Tells whether a task's input files still are what it ran with."""

import os
import stat
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from posixpath import join

from ensemble.client.inputs.versions import Versions
from ensemble.journal.task_state import TaskState
from ensemble.model.task import InputFile, TaskSpec
from ensemble.session.real_paths import upwards
from ensemble.text import count


class InputChanges:
    """Compares tasks' input files for one incremental run. `origin` is the user's side."""

    def __init__(self, origin: Path | str) -> None:
        self._origin = str(origin)
        self._versions = Versions()
        self._put_in_place = cache(_put_in_place)
        self._doubtful: dict[str, str] = {}
        """By file, a task during whose run it has changed."""

    def changed_file(self, task: TaskState, new: TaskSpec) -> str | None:
        """Returns the short name of an input that differs from what the task ran with, or None.

        `new` is the task as it is written now, with its `files` filled.
        """
        if not new.files:
            return None
        before = {file.path: (file, digest) for file, digest in task.input_digests(task.spec)}
        for file in new.files:
            old, digest = before.get(file.path, (None, None))
            if old and digest is None:
                if file.role == "named":
                    if old.digest and old.digest != file.digest:
                        self._doubtful.setdefault(file.path, task.path)
                    continue
                digest = old.digest  # The user has said since that it is an input.
            # A file that is gone is no reason to replace a result with a failure.
            if file.digest and file.digest != digest and self._is_newer(file, task, digest):
                return file.path
        return None

    def warnings(self, history: Iterable[TaskState] = ()) -> list[str]:
        """Returns a warning if files were taken for tasks' own that the user may have edited while those ran.

        There is no doubt about a file that a task in `history` has made from nothing.
        """
        doubtful = dict(self._doubtful)
        for earlier in history if doubtful else ():
            for made, digest in earlier.input_digests(earlier.spec) if earlier.end.files else ():
                if digest is None and not made.digest:
                    doubtful.pop(made.path, None)
        if not doubtful:
            return []
        (file, task), *more = doubtful.items()
        others = f" The same holds for {count(len(more), 'more file')}." if more else ""
        return [
            f"{file} changed while {task} ran, so it counts as that task's output, and no edit of it runs the task "
            f"again. If it is an input, list it in `depends_on_files`; if not, in `creates`.{others}"
        ]

    def _is_newer(self, file: InputFile, task: TaskState, digest: str | None) -> bool:
        """Returns whether a file whose digest is not the recorded one has changed since the task read it.

        It may have changed before: an earlier task has made it, or the user has edited it while the job was queued.
        """
        if digest is not None and file.role in ("template", "shared_data"):
            return True  # These are copied as they are submitted.
        read_at = (file.role == "upload" and task.staged_at) or task.started
        path = join(self._origin, file.path)
        if read_at is None or (version := self._versions.of(path)) is None:
            return False
        if digest is None:  # The session is of format 1, or the file has become an input only now.
            own_until = (task.ended or float("inf")) if file.role == "named" else 0
            return version.modified_ns > max(read_at, own_until) * 1e9
        if max(version.changed_ns, *map(self._put_in_place, upwards(path))) <= read_at * 1e9:
            return False
        if file.role == "named" and task.ended is None:  # It may be writing that file.
            if digest:
                self._doubtful.setdefault(file.path, task.path)
            return False
        return True


def _put_in_place(path: str) -> int:
    """Returns when a link was made or a directory renamed, which can bring an old file to a path; or else 0."""
    try:
        status = os.lstat(path)
    except OSError:
        return 0
    # A new entry in a directory sets both of its times.
    is_moved = stat.S_ISLNK(status.st_mode) or status.st_ctime_ns != status.st_mtime_ns
    return status.st_ctime_ns if is_moved else 0
