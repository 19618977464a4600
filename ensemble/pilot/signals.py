"""Says what the batch systems' signals mean.

At the time limit Slurm and PBS send TERM, LSF USR2 and Flux ALRM. To cancel, all send TERM; LSF begins with
INT.
"""

import asyncio
import os
import re
import signal
import time
from collections.abc import Callable
from pathlib import Path

from ensemble.model.cause import Cause
from ensemble.session.tail import last_lines

WALLTIME = Cause("walltime", "the job reached its walltime; ask for a longer one, or for more nodes")
_AT_THE_LIMIT = (signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU)
ENDING = (signal.SIGTERM, signal.SIGINT, *_AT_THE_LIMIT)
_RACE_SECONDS = 1.0
# The pilot may have had to reckon the limit from its own start, which is later than the job's.
_MARGIN_SECONDS = 30


def ignore_warnings() -> None:
    """Ignores a site's early warning, and a closed terminal.

    It uses a handler, since children would inherit SIG_IGN.
    """
    for number in (signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, lambda *_: None)


def cause(number: signal.Signals, deadline: float | None, log: Path) -> Cause:
    """Returns why the job is ending, from the signal, the time and what Slurm has written to the log."""
    # Slurm writes its reason into the job's output first. The limit may have been lowered since the start.
    job = re.escape(os.environ.get("SLURM_JOB_ID", "none"))
    said = re.search(rf"\*\*\* JOB {job} ON .* DUE TO ([A-Z ]+[A-Z])", "\n".join(last_lines(log, 20)))
    reason = said[1] if said else ""
    if number in _AT_THE_LIMIT or reason == "TIME LIMIT":
        return WALLTIME
    if reason:
        return Cause("node_lost", f"Slurm ended the job, due to {reason.lower()}")
    if deadline is not None and time.time() > deadline - _MARGIN_SECONDS:
        return WALLTIME
    return Cause("canceled", f"the job was canceled: the pilot got {number.name}")


def delay_for_job_signal(local: bool, tell: Callable[..., None], *arguments: object) -> None:
    """Holds bad news back until the pilot's own signal has had time to arrive.

    A batch system that ends a job signals all its processes at once, and what dies of that has not failed.
    """
    asyncio.get_running_loop().call_later(0.05 if local else _RACE_SECONDS, tell, *arguments)
