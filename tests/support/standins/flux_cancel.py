"""`flux cancel ID`."""

import sys

from tests.support.standins.flux_batch import connect, find


def main(argv):
    spool = connect(["cancel", *argv])
    if len(argv) != 1:
        sys.exit("usage: flux cancel JOBID")
    job = find(spool, argv[0])
    if not job or job.read()["state"] == "ended":
        sys.exit(f"flux-cancel: ERROR: {argv[0]}: {'job is inactive' if job else 'unknown job id'}")
    job.ask("cancel")
    return 0
