"""Finds the last match of a pattern in output of any size, by reading from its end. This runs in a helper."""

import errno
import os
import re
import signal
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

BLOCK_BYTES = 2**20
LONGEST_MATCH_BYTES = 2**16
"""A match of up to this size is found whole, wherever the blocks part."""
BLOCK_SECONDS = 2.0
"""Of CPU time, as is the next."""
TOTAL_SECONDS = 60.0
_FIRST_BLOCK_BYTES = 2 * LONGEST_MATCH_BYTES


class TooSlow(Exception):
    """A pattern has used up its time."""


def open_regular(path: str) -> BinaryIO:
    """Opens a file. Raises OSError for a named pipe or a device too, whose reading might never end."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "Not a regular file")
    return open(descriptor, "rb", buffering=0)


def blocks_from_end(file: BinaryIO, start: int = 0, end: int | None = None) -> Iterator[bytes]:
    """Yields a file's bytes between two offsets in blocks, the last first. Results are mostly near the end."""
    size = _FIRST_BLOCK_BYTES
    end = os.fstat(file.fileno()).st_size if end is None else end
    while end > start:
        size = min(size, end - start)
        end -= size
        yield os.pread(file.fileno(), size, end)
        size = BLOCK_BYTES


def own_lines(blocks: Iterable[bytes], prefix: bytes) -> Iterator[bytes]:
    """Reduces blocks of a node's log, the last first, to the lines with this prefix, and takes that off."""
    own = re.compile(b"\n" + re.escape(prefix) + b"(.*)")
    begun = b""  # The end of a line that starts in an earlier block.
    for block in blocks:
        begun, newline, rest = (block + begun).partition(b"\n")
        if lines := own.findall(newline + rest):
            yield b"\n".join(lines) + b"\n"
    if begun.startswith(prefix):
        yield begun[len(prefix) :] + b"\n"


def last_match(pattern: re.Pattern[str], blocks: Iterable[bytes]) -> str | None:
    """Returns the first group of the last match in which that has a part. `blocks` come the last first.

    Raises `TooSlow`, or ends the process; see `_time_limit`.
    """
    deadline = time.process_time() + TOTAL_SECONDS
    for text, first, last in _windows(blocks):
        if time.process_time() > deadline:
            raise TooSlow
        found = None
        with _time_limit(BLOCK_SECONDS):
            for match in pattern.finditer(text):
                if first <= match.start() <= last and match.start(1) >= 0:
                    found = match
        if found:
            return found[1]
    return None


def _windows(blocks: Iterable[bytes]) -> Iterator[tuple[str, int, int]]:
    """Yields overlapping texts, the last first, each with the first and last position at which a match counts.

    One that starts nearer to an edge may be cut off, and counts in the neighbouring text.
    """
    held: list[bytes] = []
    size = counted = 0
    """The bytes that are held, and how many at their end have counted already."""
    for block in blocks:
        if size >= counted + _FIRST_BLOCK_BYTES:
            data = b"".join(reversed(held))
            yield _window(data, LONGEST_MATCH_BYTES, size - counted)
            held, size, counted = (
                [data[: 2 * LONGEST_MATCH_BYTES]],
                2 * LONGEST_MATCH_BYTES,
                LONGEST_MATCH_BYTES,
            )
        held.append(block)
        size += len(block)
    yield _window(b"".join(reversed(held)), 0, size - counted)


def _window(data: bytes, first: int, last: int) -> tuple[str, int, int]:
    text = _text(data)
    # A cut through a character or a line ending can shift a position a little.
    return text, len(_text(data[:first])), len(text) - len(_text(data[last:])) + 4


def _text(data: bytes) -> str:
    text = data.decode(errors="replace").removeprefix("\ufeff")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Raises `TooSlow` after so much CPU time.

    `re` does not always look for signals, so a second timer has the kernel end the process a little later.
    """
    if signal.getsignal(signal.SIGVTALRM) is not _give_up:
        signal.signal(signal.SIGVTALRM, _give_up)
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, 3 * seconds)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _give_up(*_: object) -> None:
    raise TooSlow
