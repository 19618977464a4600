"""Keeps a running session's summary up to date: `summary SESSION_DIRECTORY`. It ends when its stdin is closed.

It is a process of its own, which only reads the journal, so that the pilot never waits for it.
"""

import contextlib
import gc
import os
import select
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from ensemble.exceptions import Refused
from ensemble.summary import store

_NICENESS = 5
"""On a CPU that tasks keep busy, it then gets a quarter at most."""
_SHORTEST_PAUSE = 1
_LONGEST_PAUSE = 4
_PAUSE_PER_CPU_SECOND = 10
_PAUSE_AFTER_FAILURE = 60


def main(arguments: Sequence[str]) -> int:
    session, pause, is_first = Path(arguments[0]), 0.0, True
    with contextlib.suppress(OSError):
        os.nice(_NICENESS)
        # If the job runs out of memory, this is the process that it can do without.
        Path("/proc/self/oom_score_adj").write_text("1000")
    while not select.select([sys.stdin], [], [], pause)[0]:
        began = time.process_time()
        try:
            is_behind = store.advance(session, check=is_first)
        except (*store.WRITE_ERRORS, Refused):  # The pilot meets the same full disk, and says so.
            pause = _PAUSE_AFTER_FAILURE
            continue
        is_first = False
        gc.collect()  # A state is full of cycles.
        spent = time.process_time() - began
        pause = 0 if is_behind else min(max(_SHORTEST_PAUSE, _PAUSE_PER_CPU_SECOND * spent), _LONGEST_PAUSE)
    return 0
