"""`flux job timeleft`, and `flux job info ID jobspec`."""

import json
import sys

from tests.support.standins.flux_batch import connect, find, own_job


def main(argv):
    spool = connect(["job", *argv])
    if argv[::2] == ["info", "jobspec"] and len(argv) == 3:
        if not (job := find(spool, argv[1])):
            sys.exit("flux-job: job id or key not found")
        record = job.read()
        attributes = {"system": {"environment": record["env"]}} | (
            {"user": record["user"]} if record["user"] else {}
        )
        print(json.dumps({"resources": [], "tasks": [], "attributes": attributes, "version": 1}))
        return 0
    if argv != ["timeleft"]:
        sys.exit("usage: flux job timeleft")
    job = own_job()
    print(job.seconds_left() if job and job.read()["seconds"] else 2**32 - 1)
    return 0
