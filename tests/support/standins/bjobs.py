"""LSF's `bjobs -json -o FIELDS [ID]`. Every value is a string, and empty when it is not set."""

import json
import sys

from tests.support.standins import options
from tests.support.standins.bsub import UNREACHABLE
from tests.support.standins.spool import Spool

_REASONS = {
    "cancel": "TERM_OWNER: job killed by owner",
    "expire": "TERM_RUNLIMIT: job killed after reaching LSF run time limit",
    "preempt": "TERM_PREEMPT: job killed after preemption",
}
_ALIASES = {"ESSTART_TIME": "ESTIMATED_START_TIME"}


def main(argv):
    spool = Spool.connect(["bjobs", *argv], UNREACHABLE)
    parser = options.parser("bjobs")
    parser.add_argument("-a", action="store_true")
    parser.add_argument("-json", action="store_true", required=True)
    parser.add_argument("-o", required=True)
    args = parser.parse_args(argv)
    names = [_ALIASES.get(name, name) for name in args.o.upper().split()]
    records = []
    for number in args.command or [job.number for job in (spool.jobs() if args.a else spool.live())]:
        if not (job := spool.find(number)):
            records.append({"JOBID": number, "ERROR": f"Job <{number}> is not found"})
            continue
        fields = _fields(job)
        if unknown := [name for name in names if name not in fields]:
            sys.exit(f"<{unknown[0]}> in the format string is not a valid field name.")
        records.append({name: fields[name] for name in names})
    print(json.dumps({"COMMAND": "bjobs", "JOBS": len(records), "RECORDS": records}, indent=2))
    return 255 if any("ERROR" in record for record in records) else 0


def _fields(job):
    record = job.read()
    state, status, ending = record["state"], record.get("status"), record.get("ending")
    left = job.seconds_left() // 60 if state == "running" and record["seconds"] else None
    reason = (
        "Requeued job is waiting for rescheduling;"
        if record.get("is_requeued")
        else "Not enough job slot(s);"
    )
    return {
        "JOBID": str(job.number),
        "STAT": {"queued": "PEND", "running": "RUN"}.get(state, "EXIT" if status or ending else "DONE"),
        "PEND_REASON": reason if state == "queued" else "",
        "JOB_DESCRIPTION": record["description"],
        "ESTIMATED_START_TIME": "Mar 18 09:00" if state == "queued" else "",
        "EXIT_CODE": str(128 - status if status < 0 else status) if status else "",
        "EXIT_REASON": _REASONS.get(ending, ""),
        "TIME_LEFT": "-" if left is None else f"{left // 60}:{left % 60:02} L",
    }
