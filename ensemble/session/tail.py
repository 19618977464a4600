"""Reads the end of a log or of a task's output."""

import os
from pathlib import Path

from ensemble.journal.disk import DISK, Disk
from ensemble.text import printable


def last_lines(path: str | os.PathLike[str], lines: int, disk: Disk = DISK) -> list[str]:
    """Returns the last lines that are not blank of a file of any size; nothing if it cannot be read."""
    try:
        text = disk.read_end(Path(path), 400 * lines).decode(errors="replace")
    except OSError:
        return []
    return [printable(line) for line in text.splitlines() if line.strip()][-lines:]
