"""PBS's `qdel ID`."""

import sys

from tests.support.standins.qstat import find
from tests.support.standins.qsub import connect, refuse


def main(argv):
    spool = connect(["qdel", *argv], 255)
    if len(argv) != 1:
        sys.exit("usage: qdel job_identifier")
    job = find(spool, "qdel", argv[0])
    if job.read()["state"] == "ended":
        refuse(35, f"qdel: Job has finished {argv[0]}")
    if (job.directory / "cancel").exists():
        refuse(168, f"qdel: Request invalid for state of job {argv[0]}")
    job.ask("cancel")
    return 0
