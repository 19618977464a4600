"""Looks at some of a task's input files before and after it runs, to tell what it has read from what it has written.

This runs in a helper. It compares two looks at a file, and so needs no clock to agree with the file server's.
"""

import contextlib
import os
import stat
from collections.abc import Sequence

from ensemble.worker import digests
from ensemble.worker.protocol import Examine, Watched

_MOST_READ = 8 * 2**20
"""Each of many tasks may look at the same file."""

Look = tuple[str, str]
"""A file's stamp, and its digest if it is not as it was submitted. Both are empty if there is no such file."""


def before(files: Sequence[Watched]) -> list[Look]:
    looks = []
    for _, path, modified_ns, _ in files:
        status = _status(path)
        if status and status.st_mtime_ns != modified_ns and status.st_size <= _MOST_READ:
            looks.append((_stamp(status), digests.of_file(path, status)))
        else:
            looks.append((_stamp(status), ""))
    return looks


def after(order: Examine) -> list[tuple[str, int, str | None]]:
    """Returns the files that are not as they were submitted, as `Findings` has them."""
    found: list[tuple[str, int, str | None]] = []
    for (name, path, modified_ns, may_write), (stamp, digest) in zip(
        order["watched"], order["looks"], strict=True
    ):
        if may_write and _stamp(_status(path)) != stamp:
            found.append((name, modified_ns, None))
        elif digest:
            found.append((name, modified_ns, digest))
    return found


def _status(path: str) -> os.stat_result | None:
    """Returns the status of a regular file. Opening it asks the file server, which `stat` may not."""
    with contextlib.suppress(OSError, ValueError):
        if stat.S_ISREG(os.stat(path).st_mode):  # Opening a pipe would be felt at its other end.
            with open(path, "rb", buffering=0) as stream:
                return os.fstat(stream.fileno())
    return None


def _stamp(status: os.stat_result | None) -> str:
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}" if status else ""
