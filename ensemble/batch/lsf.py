"""Drives IBM Spectrum LSF. Any reply may begin with `Cannot connect to LSF. Please wait ...`."""

import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

from ensemble.batch.base import (
    FORGOTTEN,
    SYSTEM_LOG,
    Allocation,
    BatchError,
    BatchSystem,
    Ending,
    JobStatus,
    NodeGrant,
    OwnJob,
    host_file,
    json_with,
)
from ensemble.model.job import JobHandle, JobRequest

_HOSTS = "LSB_DJOB_HOSTFILE"
_WAITING = {"PEND", "PSUSP", "WAIT", "PROV"}
_REQUEUED = re.compile("(?i)requeued job is waiting|requeue the job")
"""Matches the reasons for which a job waits after it has run."""
_ENDINGS: dict[str, Ending] = {
    "TERM_RUNLIMIT": "walltime",
    "TERM_PREEMPT": "preempted",
    "TERM_OWNER": "canceled",
    "TERM_ADMIN": "canceled",
    "TERM_FORCE_OWNER": "canceled",
    "TERM_FORCE_ADMIN": "canceled",
}


class Lsf(BatchSystem):
    """Submits, watches and cancels jobs with bsub, bjobs and bkill."""

    name = "lsf"
    title = "LSF"
    program = "bsub"
    prefix = "#BSUB"
    canceler = ("bkill",)
    gone = "already finished|No matching job|is being terminated|Operation is in progress"
    at_limit = "Pending job threshold reached"

    def options(self, request: JobRequest, log: Path) -> list[str]:
        # Only sites with launch nodes count in nodes. Elsewhere: one slot on each, and nobody else there.
        slots = [f"-n {request.nodes}", '-R "span[ptile=1]"', "-x"]
        if part := request.part:
            # Without a unit and `/host`, what the number means is up to the site.
            memory = f" rusage[mem={part.memory_mb}MB/host]" if part.memory_mb else ""
            slots = [f"-n {part.cores}", f'-R "span[hosts=1]{memory}"']
        return [
            f"-J {request.name}",
            *([f"-nnodes {request.nodes}"] if request.launch_node else slots),
            *([f"-W {request.minutes}"] if request.minutes else []),
            "-rn",
            # Both append. They are relative to the session, since LSF cannot quote a space or `%J`.
            f"-o {SYSTEM_LOG}",
            f"-e {log.name}",
            *([f"-Jd {request.mark}"] if request.mark else []),
        ]

    def hand_in(self, request: JobRequest, script: Path, log: Path) -> JobHandle:
        argv, text = ["bsub", *_dependency(request)], ""
        if request.submit_by == "stdin":
            text = script.read_text(encoding="utf-8")
        else:
            argv.append(f"./{os.path.relpath(script, log.parent)}")
        # At the limit on a user's waiting jobs, bsub would otherwise try again for ever.
        variables: dict[str, str | None] = {"LSB_NTRIES": "1"}
        if request.launch_node:
            variables["TMPDIR"] = None  # A job that is submitted with it has no working jsrun.
        reply = self.ask(argv, 300, text, log.parent, variables, request.setup)
        if found := re.findall(r"Job <(\d+)> is submitted to", reply.text):
            return JobHandle(self.name, str(found[-1]), request.nodes)
        return self.queued_without_id(reply, request, log)

    def find(self, request: JobRequest) -> JobHandle | None:
        reply = self.ask(["bjobs", "-json", "-o", "jobid job_description"])
        listing = json_with("RECORDS", reply.out)
        if not listing and "No unfinished job found" not in reply.text:
            raise BatchError(reply.words)
        marked = (
            each
            for each in listing.get("RECORDS", ())
            if request.mark and each.get("JOB_DESCRIPTION") == request.mark
        )
        return next((JobHandle(self.name, str(each["JOBID"]), request.nodes) for each in marked), None)

    def status(self, job: JobHandle) -> JobStatus | None:
        record = self._record(job.id, "stat pend_reason exit_code exit_reason esstart_time")
        if "is not found" in record.get("ERROR", ""):
            return FORGOTTEN
        if not (state := record.get("STAT")):
            return None
        if state in _WAITING:
            reason = record.get("PEND_REASON", "").strip("; ") or ("suspended" if state == "PSUSP" else "")
            if _REQUEUED.search(reason):
                return JobStatus("ended", reason, ending="preempted", is_requeued=True)
            start = record.get("ESTIMATED_START_TIME") or record.get("ESSTART_TIME", "")
            return JobStatus("queued", reason, start.strip("- "))
        if state not in ("DONE", "EXIT"):
            return JobStatus("running", state, is_suspended=state in ("USUSP", "SSUSP"))
        reason, code = record.get("EXIT_REASON", ""), record.get("EXIT_CODE", "")
        words = reason or (f"{state} with code {code}" if code else state)
        return JobStatus("ended", words, ending=_ENDINGS.get(reason.partition(":")[0]))

    def current_job(self) -> str | None:
        job = _own_id()
        return job if job and self.is_inside(job, _HOSTS) else None

    def allocation(self, launch_node: bool) -> Allocation:
        # One line a slot. The launch node comes first with a single one, and its name does not give it away.
        hosts = host_file(_HOSTS)
        if launch_node:
            hosts = hosts[1:]
        if not hosts:
            raise BatchError("the job has a launch node and no compute node; submit it with -nnodes")
        own = self.own_job(time.time())
        return Allocation(dict.fromkeys(hosts, NodeGrant()), own.end if own else None)

    def own_job(self, now: float) -> OwnJob | None:
        job = _own_id()
        left = re.match(r"(\d+):(\d+)", self._record(job, "time_left").get("TIME_LEFT", "")) if job else None
        # The time left is in whole minutes.
        return OwnJob(now + 3600 * int(left[1]) + 60 * int(left[2]), precision=65) if left else None

    def environment(self, setup: Sequence[str] | None = None) -> dict[str, str]:
        # BSUB_QUIET hides the job's id, and BSUB_BLOCK waits for the job's end.
        return {k: v for k, v in super().environment(setup).items() if not k.startswith("BSUB_")}

    def _record(self, job: str, fields: str) -> dict[str, str]:
        """Returns these fields of a job from bjobs; empty if there was no usable reply."""
        reply = self.ask(["bjobs", "-a", "-json", "-o", f"jobid {fields}", job])
        if records := json_with("RECORDS", reply.out).get("RECORDS"):
            return {key: str(value) for key, value in records[0].items()}
        gone = f"Job <{job}> is not found"
        return {"ERROR": gone} if gone in reply.text else {}


def _dependency(request: JobRequest) -> list[str]:
    """Returns bsub's option for `request.after`. It overrules the user's in the header, so it repeats that."""
    if not request.after:
        return []
    users = re.findall(r"""(?:^|\s)-w\s+(?:"([^"]*)"|'([^']*)'|(\S+))""", "\n".join(request.directives))
    kept = [f"({''.join(found)})" for found in users[-1:]]
    return ["-w", " && ".join([*kept, f"ended({request.after})"])]


def _own_id() -> str | None:
    job, index = os.environ.get("LSB_JOBID", ""), os.environ.get("LSB_JOBINDEX", "0")
    if not job.isdecimal():
        return None
    return f"{job}[{index}]" if index.isdecimal() and int(index) else job
