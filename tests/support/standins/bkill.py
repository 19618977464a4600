"""LSF's `bkill ID`."""

import sys

from tests.support.standins.bsub import UNREACHABLE
from tests.support.standins.spool import Spool


def main(argv):
    spool = Spool.connect(["bkill", *argv], UNREACHABLE)
    if len(argv) != 1 or not argv[0].isdecimal():
        sys.exit(f"{' '.join(argv)}: Illegal job ID.")
    job = spool.find(argv[0])
    if not job or job.read()["state"] == "ended":
        why = "Job has already finished" if job else "No matching job found"
        print(f"Job <{argv[0]}>: {why}", file=sys.stderr)
        return 255
    job.ask("cancel")
    print(f"Job <{job.number}> is being terminated")
    return 0
