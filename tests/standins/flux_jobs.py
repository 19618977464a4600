"""`flux jobs --json ID`. Keys that are not set are left out."""

import json
import sys
import time

from tests.standins.flux_batch import connect, find, job_id


def main(argv):
    spool = connect(["jobs", *argv])
    if len(argv) != 2 or argv[0] != "--json":
        sys.exit("usage: flux jobs --json JOBID")
    if not (job := find(spool, argv[1])):
        sys.exit(f"flux-jobs: ERROR: JobID {argv[1]} unknown")
    record = job.read()
    state, status, ending = record["state"], record.get("status"), record.get("ending")
    reply = {"jobid": job_id(job), "state": {"queued": "SCHED", "running": "RUN", "ended": "INACTIVE"}[state]}
    if state == "queued":
        start = time.mktime((2030, 3, 18, 9, 0, 0, 0, 0, -1))
        reply["annotations"] = {"sched": {"reason_pending": "insufficient resources", "t_estimate": start}}
    if state == "ended":
        reply["result"] = {"cancel": "CANCELED", "expire": "TIMEOUT"}.get(
            ending, "FAILED" if status else "COMPLETED"
        )
        reply["returncode"] = -128 if status is None else status
        reply["exception"] = {"occurred": bool(ending)}
    print(json.dumps(reply))
    return 0
