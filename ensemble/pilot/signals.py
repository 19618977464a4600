"""Says what the batch systems' signals mean.

At the time limit Slurm and PBS send TERM, LSF USR2 and Flux ALRM. To cancel, all send TERM; LSF begins with
INT.
"""

import os
import re
import signal
import time
from pathlib import Path

from ensemble.model.cause import Cause
from ensemble.session.tail import last_lines

WALLTIME = Cause("walltime", "the job reached its walltime; ask for a longer one, or for more nodes")
LOCAL_WALLTIME = Cause("walltime", "the run reached its walltime; raise `walltime`, or leave it out")
PREEMPTED = Cause("preempted", "the job was preempted")
PILOT_GIVEN_UP = Cause(
    "node_lost", "the pilot stood still for longer than the node time-out, and was given up"
)
_AT_THE_LIMIT = (signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU)
ENDING = (signal.SIGTERM, signal.SIGINT, *_AT_THE_LIMIT)
# The pilot may have had to reckon the limit from its own start, which is later than the job's.
_MARGIN_SECONDS = 30


def ignore_warnings() -> None:
    """Ignores a site's early warning, and a closed terminal.

    It uses a handler, since children would inherit SIG_IGN.
    """
    for number in (signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, lambda *_: None)


def ignore_endings() -> None:
    """Keeps a further signal from cutting short a pilot that has no task left, and is handing the session on."""
    for number in ENDING:
        signal.signal(number, lambda *_: None)


def cause(number: signal.Signals | None, deadline: float | None, log: Path) -> Cause:
    """Returns why the job is ending, from the signal, the time and what Slurm has written to the log.

    `number` is None if the pilot has got no signal itself.
    """
    # Slurm writes its reason into the job's output first. The limit may have been lowered since the start.
    job = re.escape(os.environ.get("SLURM_JOB_ID", "none"))
    said = re.search(
        rf"\*\*\* JOB {job} ON \S+ CANCELLED AT \S+(?: DUE TO ([A-Z ]+[A-Z]))?",
        "\n".join(last_lines(log, 20)),
    )
    reason = said[1] if said else ""
    if number in _AT_THE_LIMIT or reason == "TIME LIMIT":
        return WALLTIME
    if reason == "PREEMPTION":
        return PREEMPTED
    if reason:
        return Cause("node_lost", f"Slurm ended the job, due to {reason.lower()}")
    if number and not said and deadline is not None and time.time() > deadline - _MARGIN_SECONDS:
        return WALLTIME
    return Cause("canceled", "the job was canceled" + (f": the pilot got {number.name}" if number else ""))
