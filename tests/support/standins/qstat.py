"""PBS's `qstat [-x] -f -F json ID`. Like that of 23.06, it can print variables in a way that is not JSON."""

import json
import sys
import time

from tests.support.standins import options
from tests.support.standins.qsub import SERVER, connect, refuse


def main(argv):
    parser = options.parser("qstat")
    parser.add_argument("-x", action="store_true")
    parser.add_argument("-f", action="store_true", required=True)
    parser.add_argument("-F", choices=["json"], required=True)
    args = parser.parse_args(argv)
    (name,) = args.command
    reply, variables = {"timestamp": int(time.time()), "pbs_version": "23.06.06", "pbs_server": SERVER}, ""
    try:
        spool = connect(["qstat", *argv], 255)
        if args.x and not spool.site["history"]:
            refuse(0, f"qstat: PBS is not configured to maintain job history {name}")
        job = find(spool, "qstat", name)
        if (record := job.read())["state"] == "ended" and not args.x:
            refuse(35, f"qstat: {name} Job has finished, use -x or -H to obtain historical job information")
        variables = ",\n".join(f'{" " * 16}"{key}":"{value}"' for key, value in record["env"].items())
        fields = _fields(record, deleted=(job.directory / "cancel").exists())
        if record["state"] == "queued" and (awaited := job.awaited()):
            depend = ":".join(["afterany", *(f"{each.number}.{SERVER}@{SERVER}" for each in awaited)])
            fields = {"job_state": "H", "substate": 22, "depend": depend}
        fields = {"Job_Name": record["env"]["PBS_JOBNAME"], "Variable_List": {"": ""}, **fields}
        reply["Jobs"] = {record["env"]["PBS_JOBID"]: fields}
    finally:
        # With an error too, there is an object on stdout.
        sys.stdout.write(
            json.dumps(reply, indent=4, separators=(",", ":")).replace(" " * 16 + '"":""', variables) + "\n"
        )
    return 0


def find(spool, program, name):
    job = spool.find(name.removesuffix(f".{SERVER}"))
    if not job or (job.read()["state"] == "ended" and not spool.site["history"]):
        refuse(153, f"{program}: Unknown Job Id {name}")
    return job


def _fields(record, deleted):
    seconds, status, ending = record["seconds"], record.get("status"), record.get("ending")
    state, substate = {"queued": ("Q", 10), "running": ("R", 42), "ended": ("F", 92)}[record["state"]]
    fields = {
        "job_state": state,
        "substate": 91 if ending in ("cancel", "preempt") else 93 if status else substate,
        "Resource_List": {"walltime": f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"},
    }
    if record["state"] == "queued" and record.get("is_requeued"):
        return fields | {"Exit_status": -11, "run_count": 1}
    if "started" in record:
        fields["stime"] = time.ctime(record["started"])
        fields["comment"] = "Job run on the cluster" + " and terminated by user1@login1" * deleted
        fields["comment"] += " and terminated by Scheduler@pbs01" * (ending == "preempt")
    else:
        fields["comment"] = "Not Running: Insufficient amount of resource: ncpus" + " and terminated" * bool(
            ending
        )
        fields["estimated"] = {"start_time": "Mon Mar 18 09:00:00 2030"}
    if status is not None:
        # The status is that of the login shell around the script, which can end well after a qdel.
        fields["Exit_status"] = {"expire": -29, "cancel": 0}.get(
            ending, 256 - status if status < 0 else status
        )
    return fields
