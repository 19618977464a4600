"""`flux jobs --json ID`, and the list of the active jobs with a name. Keys that are not set are left out."""

import json
import sys
import time

from tests.support.standins.flux_batch import connect, find, job_id

_ENDINGS = {
    "cancel": ("CANCELED", "cancel", ""),
    "expire": ("TIMEOUT", "timeout", "resource allocation expired"),
    "preempt": ("FAILED", "preempt", "killbot/onekill"),
    "unsatisfiable": ("FAILED", "alloc", 'alloc denied due to type="unsatisfiable"'),
}


def main(argv):
    spool = connect(["jobs", *argv])
    if argv[:3] == ["--json", "--count=0", "--filter=active"] and len(argv) == 4:
        listed = [job for job in spool.live() if argv[3] == f"--name={job.read()['name']}"]
        print(json.dumps({"jobs": [_described(job) for job in listed]}))
        return 0
    if len(argv) != 2 or argv[0] != "--json":
        sys.exit("usage: flux jobs --json JOBID")
    if not (job := find(spool, argv[1])):
        sys.exit(f"flux-jobs: ERROR: JobID {argv[1]} unknown")
    print(json.dumps(_described(job)))
    return 0


def _described(job):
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
    return reply
