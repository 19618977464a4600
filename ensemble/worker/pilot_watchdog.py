"""Finds out that the pilot's node has died. Slurm keeps such a job, idle, until its walltime.

The pilot rewrites a file, its heartbeat, and removes it before it hangs up. A worker that has lost the pilot
watches that file. It compares contents and not times, since the nodes' clocks may differ.
"""

import contextlib
import os
import subprocess
import time

from ensemble.worker import files
from ensemble.worker.protocol import Contact

HEARTBEAT, LOST = "pulse", "lost"
"""Files in the job's directory."""
_STILL_BEATS = 5


def report_dead_pilot(directory: str, contact: Contact, node: str) -> None:
    """Watches the heartbeat. If the pilot is dead, one of the workers says so and gives the job back."""
    if not _is_dead(directory, _STILL_BEATS * contact["beat_seconds"]):
        return
    with contextlib.suppress(OSError):
        with open(f"{directory}/{LOST}", "x") as stream:
            stream.write(node)
        if release := contact["release"]:
            subprocess.run(release, check=False)


def _is_dead(directory: str, seconds: float) -> bool:
    first = files.read(f"{directory}/{HEARTBEAT}")
    pause, waited = 0.05, 0.0
    while (
        first and files.read(f"{directory}/{HEARTBEAT}") == first and not os.path.exists(f"{directory}/exit")
    ):
        # Time spent waiting for the file system is left out: the pilot may have been waiting too.
        if waited >= seconds:
            return True
        pause = min(2 * pause, seconds / _STILL_BEATS)
        time.sleep(pause)
        waited += pause
    return False
