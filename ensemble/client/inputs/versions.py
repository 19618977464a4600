"""Looks at input files and trees, and reads each file once."""

import hashlib
import os
import stat
from collections.abc import Container, Iterator
from typing import NamedTuple

from ensemble import paths
from ensemble.session import store
from ensemble.worker import digests

MAX_TREE_BYTES = 256 * 2**20
"""How much of one directory is read, from its smallest files up."""
_NO_INPUTS = ("__pycache__", ".git")


class Version(NamedTuple):
    """Says what a file or a directory is like now."""

    digest: str
    is_directory: bool
    modified_ns: int
    changed_ns: int
    """When it last became what it is. Unlike `modified_ns`, no program can set this back."""


class Versions:
    """Gives the versions of files, and remembers them until `look_again`."""

    def __init__(self, left_out: Container[str] = ()) -> None:
        """`left_out` has absolute paths that do not count as part of a directory."""
        self._left_out = left_out
        self._sessions = paths.normal(store.home())
        self._known: dict[str, Version | None] = {}
        self._digests: dict[tuple[int, ...], str] = {}

    def look_again(self) -> None:
        """Forgets the versions. A file that has not been touched since is still not read again."""
        self._known.clear()

    def of(self, path: str) -> Version | None:
        """Returns the version at an absolute path; None if that is neither a file nor a directory."""
        if path not in self._known:
            self._known[path] = self._look(path)
        return self._known[path]

    def _look(self, path: str) -> Version | None:
        try:
            status = os.stat(path)
        except OSError:
            return None
        if stat.S_ISDIR(status.st_mode):
            return self._of_tree(path, status)
        if not stat.S_ISREG(status.st_mode):
            return None
        return Version(self._digest(path, status), False, status.st_mtime_ns, status.st_ctime_ns)

    def _of_tree(self, top: str, of_top: os.stat_result) -> Version:
        entries = sorted(self._entries(top), key=lambda entry: (entry[1].st_size, entry[0]))
        lines, budget = [], MAX_TREE_BYTES
        for path, status in entries:
            if stat.S_ISLNK(status.st_mode):
                lines.append(f"{path[len(top) :]}\0{os.readlink(path)}\0")
            elif stat.S_ISREG(status.st_mode):
                budget -= status.st_size
                digest = self._digest(path, status) if budget >= 0 else digests.by_size_and_time(status)
                lines.append(f"{path[len(top) :]}\0{digest}\0")
        statuses = [of_top, *(status for _, status in entries)]
        return Version(
            f"tree:{hashlib.sha256(os.fsencode(''.join(sorted(lines)))).hexdigest()}",
            True,
            max((each.st_mtime_ns for each in statuses if not stat.S_ISDIR(each.st_mode)), default=0),
            max(each.st_ctime_ns for each in statuses),
        )

    def _entries(self, top: str) -> Iterator[tuple[str, os.stat_result]]:
        """Yields all that is below a directory, but for sessions. A link to a file comes as itself and as that file."""
        for directory, folders, files in os.walk(top):
            folders[:] = (name for name in folders if self._counts(os.path.join(directory, name)))
            for name in (*folders, *files):
                if (path := os.path.join(directory, name)) in self._left_out:
                    continue
                try:
                    yield path, (status := os.lstat(path))
                    if stat.S_ISLNK(status.st_mode):
                        yield path, os.stat(path)
                except OSError:  # It has just been removed, or the link leads nowhere.
                    continue

    def _counts(self, directory: str) -> bool:
        is_session = directory == self._sessions or (
            os.path.exists(f"{directory}/session.json") and os.path.isdir(f"{directory}/sandbox")
        )
        return not (is_session or directory in self._left_out or os.path.basename(directory) in _NO_INPUTS)

    def _digest(self, path: str, status: os.stat_result) -> str:
        key = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if key not in self._digests:
            self._digests[key] = digests.of_file(path, status)
        return self._digests[key]
