"""`flux jobs --json ID`. Keys that are not set are left out."""

import json
import sys
import time

from tests.support.standins.flux_batch import connect, find, job_id

_ENDINGS = {
    "cancel": ("CANCELED", "cancel", ""),
    "expire": ("TIMEOUT", "timeout", "resource allocation expired"),
    "unsatisfiable": ("FAILED", "alloc", 'alloc denied due to type="unsatisfiable"'),
}


def main(argv):
    spool = connect(["jobs", *argv])
    if len(argv) != 2 or argv[0] != "--json":
        sys.exit("usage: flux jobs --json JOBID")
    if not (job := find(spool, argv[1])):
        sys.exit(f"flux-jobs: ERROR: JobID {argv[1]} unknown")
    record = job.read()
    state, status, ending = record["state"], record.get("status"), record.get("ending")
    reply = {"jobid": job_id(job), "state": {"queued": "SCHED", "running": "RUN", "ended": "INACTIVE"}[state]}
    reply |= {"annotations": {}, "exception": {"occurred": False}}
    # Only a scheduler that has looked at the job says why it waits, and that takes a moment.
    if state == "queued" and time.time() > job.script.stat().st_mtime + 1:
        start = time.mktime((2030, 3, 18, 9, 0, 0, 0, 0, -1))
        reply["annotations"] = {"sched": {"reason_pending": "insufficient resources", "t_estimate": start}}
    if state == "ended":
        result, kind, note = _ENDINGS.get(ending, ("FAILED" if status else "COMPLETED", None, None))
        reply |= {"result": result, "returncode": -128 if status is None else status}
        if kind:
            reply["exception"] = {"occurred": True, "severity": 0, "type": kind, "note": note}
    print(json.dumps(reply))
    return 0
