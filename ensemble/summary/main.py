"""Keeps a running session's summary up to date: `summary SESSION_DIRECTORY`. It ends when its stdin is closed.

It is a process of its own, which only reads the journal, so that the pilot never waits for it.
"""

import contextlib
import gc
import os
import select
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from ensemble.exceptions import Refused
from ensemble.summary import store

PAUSE_SECONDS = 2
_NICENESS = 15
"""On a CPU that tasks keep busy, it then gets a thirtieth at most."""
_PAUSE_AFTER_FAILURE = 60


def main(arguments: Sequence[str]) -> int:
    session, pause, is_first = Path(arguments[0]), 0.0, True
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # Some sites warn all of a job's processes of its end.
    with contextlib.suppress(OSError):
        os.nice(_NICENESS)
        # If the job runs out of memory, this is the process that it can do without.
        Path("/proc/self/oom_score_adj").write_text("1000")
    while not select.select([sys.stdin], [], [], pause)[0]:
        try:
            is_behind = store.advance(session, check=is_first)
        except (*store.WRITE_ERRORS, Refused):  # The pilot meets the same full disk, and says so.
            pause = _PAUSE_AFTER_FAILURE
            continue
        is_first = False
        gc.collect()  # A state is full of cycles.
        pause = 0 if is_behind else PAUSE_SECONDS
    return 0
