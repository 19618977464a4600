"""PBS's `qstat [-x] -f -F json ID`. Like the real one, it does not escape the values of variables."""

import json
import sys
import time

from tests.standins import options
from tests.standins.qsub import SERVER, UNREACHABLE
from tests.standins.spool import Spool


def main(argv):
    spool = Spool.connect(["qstat", *argv], UNREACHABLE)
    parser = options.parser("qstat")
    parser.add_argument("-x", action="store_true")
    parser.add_argument("-f", action="store_true", required=True)
    parser.add_argument("-F", choices=["json"], required=True)
    args = parser.parse_args(argv)
    if args.x and not spool.site["history"]:
        sys.exit("qstat: PBS is not configured to maintain job history")
    (name,) = args.command
    record = find(spool, "qstat", name, finished_too=args.x).read()
    variables = ",\n".join(f'{" " * 16}"{key}":"{value}"' for key, value in record["env"].items())
    fields = {"Job_Name": record["env"]["PBS_JOBNAME"], "Variable_List": {"": ""}, **_fields(record)}
    reply = {
        "timestamp": int(time.time()),
        "pbs_server": SERVER,
        "Jobs": {record["env"]["PBS_JOBID"]: fields},
    }
    print(json.dumps(reply, indent=4, separators=(",", ":")).replace(" " * 16 + '"":""', variables))
    return 0


def find(spool, program, name, finished_too=False):
    job = spool.find(name.removesuffix(f".{SERVER}"))
    finished = job and job.read()["state"] == "ended"
    if not job or (finished and not spool.site["history"]):
        print(f"{program}: Unknown Job Id {name}", file=sys.stderr)
        sys.exit(153)
    if finished and not finished_too:
        print(
            f"{program}: {name} Job has finished, use -x or -H to obtain historical job information",
            file=sys.stderr,
        )
        sys.exit(35)
    return job


def _fields(record):
    seconds, status, ending = record["seconds"], record.get("status"), record.get("ending")
    fields = {
        "job_state": {"queued": "Q", "running": "R", "ended": "F"}[record["state"]],
        "Resource_List": {"walltime": f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"},
    }
    if record["state"] == "queued":
        fields["comment"] = "Not Running: Insufficient amount of resource: ncpus"
        fields["estimated"] = {"start_time": "Mon Mar 18 09:00:00 2030"}
    if "started" in record:
        fields["stime"] = time.ctime(record["started"])
    if status is not None:
        fields["Exit_status"] = -29 if ending == "expire" else 256 - status if status < 0 else status
    if ending == "cancel":
        fields["comment"] = "Job run on the cluster and terminated by user1@login1"
    return fields
