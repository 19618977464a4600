"""Reads the control groups that this process is in, of version 1 or 2."""

import os
from collections.abc import Iterator

_ROOT = "/sys/fs/cgroup"


def directories(controller: str) -> Iterator[str]:
    """Yields the directories of this process's groups for a controller: its own first, then those that hold it."""
    for line in text("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            parts = [part for part in path.split("/") if part]
            for depth in range(len(parts), -1, -1):
                yield os.path.join(_ROOT, controllers, *parts[:depth])


def text(path: str) -> str:
    try:
        with open(path, errors="replace") as stream:
            return stream.read().strip()
    except OSError:
        return ""
