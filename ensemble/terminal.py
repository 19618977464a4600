"""Writes Ensemble's own messages to stderr, which may be gone: a closed terminal, a broken pipe or a full disk."""

import contextlib
import sys
from typing import TextIO

from ensemble.text import printable

program = "ensemble"
"""How the reader of the messages starts a command. With `--on`, that is not how this process was started."""


def is_relayed() -> bool:
    """Returns whether the reader is at another computer, and has given `--on`."""
    return program != "ensemble"


def say(text: str) -> None:
    """Prints a message on stderr, or drops it if that fails. A run goes on when nobody can read about it."""
    Messages(sys.stderr).write(printable(text) + "\n")


class Messages:
    """Wraps a text stream, and drops what cannot be written to it. A process without a stderr has None there."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self.encoding: str = getattr(stream, "encoding", None) or "utf-8"

    def write(self, text: str) -> None:
        if (stream := self._stream) is None:
            return
        with contextlib.suppress(OSError, ValueError):  # ValueError: the script has closed the stream.
            if any(stream is own for own in (sys.__stderr__, sys.__stdout__)):
                stream.flush()
                # Text that failed would stay in the stream's own buffer, and make Python exit with status 120.
                with open(
                    stream.fileno(), "w", encoding=self.encoding, errors="backslashreplace", closefd=False
                ) as once:
                    once.write(text)
            else:
                stream.write(text)
                stream.flush()

    def flush(self) -> None:
        """Does nothing, since `write` keeps nothing back."""

    def isatty(self) -> bool:
        try:
            return self._stream is not None and self._stream.isatty()
        except (OSError, ValueError):
            return False

    def fileno(self) -> int:
        if self._stream is None:
            raise OSError("there is no such stream")
        return self._stream.fileno()
