"""Walks the user's folders, and tells the versions of a file apart, in the same way at both ends."""

import os
import stat
from collections.abc import Callable, Iterator

from ensemble.session.file_tree import PARTIAL
from ensemble.worker import digests

FETCH_RECORD = ".ensemble-fetched"
"""The file in which a folder keeps what `fetch` has brought into it."""
_NEVER = (".git", "__pycache__", ".DS_Store", FETCH_RECORD)


def version_of(path: str, status: os.stat_result) -> str:
    """Returns a text that differs if a file's content does, or its right to be executed."""
    return digests.of_file(path, status) + (" executable" if status.st_mode & stat.S_IXUSR else "")


def stamp_of(status: os.stat_result) -> str:
    """Returns a text that changes when a file is written, and costs no reading."""
    return f"{status.st_size} {status.st_mtime_ns}"


def is_within(path: str, directory: str) -> bool:
    """Returns whether a normal path is the directory, or below it."""
    return f"{path}/".startswith(directory.rstrip("/") + "/")


def walk(
    top: str,
    is_wanted: Callable[[str], bool] = lambda path: True,
    above: frozenset[tuple[int, int]] = frozenset(),
) -> Iterator[tuple[str, os.stat_result]]:
    """Yields `top`, and the files and directories below it that are wanted. It follows links, but in no circle.

    Sessions, virtual environments and what tools keep for themselves are left out. Raises OSError.
    """
    try:
        status = os.stat(top)
    except OSError:  # It has just been removed, or is a link that leads nowhere.
        return
    if stat.S_ISREG(status.st_mode):
        yield top, status
    elif stat.S_ISDIR(status.st_mode) and (identity := (status.st_dev, status.st_ino)) not in above:
        names = sorted(os.listdir(top))
        if above and ("pyvenv.cfg" in names or {"session.json", "sandbox"}.issubset(names)):
            return
        yield top, status
        for name in names:
            path = os.path.join(top, name)
            if not (name in _NEVER or PARTIAL.fullmatch(name) or _leads_up(path)) and is_wanted(path):
                yield from walk(path, is_wanted, above | {identity})


def _leads_up(path: str) -> bool:
    return os.path.islink(path) and is_within(os.path.realpath(os.path.dirname(path)), os.path.realpath(path))
