"""`flux job timeleft`."""

import sys

from tests.support.standins.flux_batch import connect, own_job


def main(argv):
    connect(["job", *argv])
    if argv != ["timeleft"]:
        sys.exit("usage: flux job timeleft")
    job = own_job()
    print(job.seconds_left() if job and job.read()["seconds"] else 2**32 - 1)
    return 0
