"""Decides how many Python calls a pooled process gets at once, and writes such a chunk as a line."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from ensemble.worker.protocol import RunCalls

_CHUNK_SECONDS = 0.01
_MOST_CALLS = 512
_MOST_BYTES = 24_000
"""A chunk that overflowed its pipe would block the worker for good, should the process die."""


class Call(NamedTuple):
    tag: int
    uid: str
    arguments: str
    order: RunCalls
    """It has all that the call shares with others."""
    due: float
    """When a prefetched call that has found no process is given back."""


class Chunks:
    """Sizes the chunks of one process. They double while its calls prove short, and shrink as soon as one is long."""

    def __init__(self) -> None:
        self.mean_seconds = 1.0
        self.calls_made = 0
        self._last_size = 1

    def note(self, calls: int, seconds: float) -> None:
        """Takes in that so many calls have ended, and what they took together."""
        if self.calls_made < 2:  # The first has had to wait for the process, and for its imports.
            self.mean_seconds = min(seconds / calls, self.mean_seconds)
        else:
            self.mean_seconds += (1 - 0.8**calls) * (seconds / calls - self.mean_seconds)
        self.calls_made += calls

    def size(self, waiting: int, processes: int) -> int:
        """Returns how many of the waiting calls to take: a fair share, which is soon done."""
        in_time = 1 + int(_CHUNK_SECONDS / (self.mean_seconds + 1e-6))
        return min(waiting, waiting // processes + 1, in_time, 2 * self._last_size + 6, _MOST_CALLS)

    def line(self, cpus: str, calls: Sequence[Call]) -> tuple[bytes, int]:
        """Returns the line for as many of the first `calls` as fit the pipe, and their number."""
        while True:
            groups = [
                (setting, [(call.uid, call.arguments) for call in alike])
                for setting, alike in groupby(calls, key=lambda call: call.order["setting"])
            ]
            line = json.dumps([cpus, groups], separators=(",", ":")).encode() + b"\n"
            if len(line) <= _MOST_BYTES or len(calls) == 1:
                self._last_size = len(calls)
                return line, len(calls)
            calls = calls[: len(calls) // 2]
