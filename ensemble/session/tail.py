"""Reads the end of a log or of a task's output."""

import os

from ensemble.text import printable


def last_lines(path: str | os.PathLike[str], lines: int) -> list[str]:
    """Returns the last lines that are not blank of a file of any size; nothing if it cannot be read."""
    try:
        # Not blocking, in case a task has left a named pipe there.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as stream:
            stream.seek(max(0, stream.seek(0, os.SEEK_END) - 400 * lines))
            text = stream.read(400 * lines).decode(errors="replace")
    except OSError:
        return []
    return [printable(line) for line in text.splitlines() if line.strip()][-lines:]
