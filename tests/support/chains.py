"""Ends a run's job early in the ways after which another follows, and reads how its jobs have ended."""

import signal
from pathlib import Path

from tests.support import product
from tests.support.injected_failures import here


def waits_in(attempts):
    """A task whose first so many attempts write the file `attempt-N`, and then wait."""
    wait = f"echo $$ >{here('attempt-')}$ENSEMBLE_ATTEMPT; sleep 200"
    return {"name": "t", "command": f"((ENSEMBLE_ATTEMPT > {attempts})) || {{ {wait}; }}"}


def reach_the_walltime(attempt):
    """Stands in for the batch system's warning that time is up."""
    product.wait_for_file(f"attempt-{attempt}")
    product.pilot().send_signal(signal.SIGUSR2)


def kill_pilot_and_script():
    pilot = product.pilot()
    pilot.parent().kill()
    pilot.kill()


def jobs(session="last"):
    return [(job["state"], job["cause"] and job["cause"]["kind"]) for job in product.inspect(session)["jobs"]]


def successors():
    """The files of the successors that are neither jobs nor canceled."""
    return list(Path("sessions").glob("*/successors/*"))
