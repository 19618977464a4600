"""PBS Professional and OpenPBS."""

import os
import pwd
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ensemble.batch import pbs_environment
from ensemble.batch.base import (
    FORGOTTEN,
    SYSTEM_LOG,
    Allocation,
    BatchError,
    BatchSystem,
    Ending,
    JobRefused,
    JobStatus,
    NodeGrant,
    OwnJob,
    Reply,
    host_file,
    json_with,
    runs_on,
)
from ensemble.batch.environment import umask
from ensemble.model.job import JobHandle, JobRequest, NodePart
from ensemble.text import printable

_HOSTS = "PBS_NODEFILE"
_WAITING = {"Q": "", "H": "held", "W": "waiting for its start time", "T": "in transit", "M": "moved"}
_ENDINGS: dict[str, Ending] = {
    "-29": "walltime",
    # 256 + N is signal N: qdel sends TERM, then KILL.
    "271": "canceled",
    "265": "canceled",
    # The job's first node has restarted or has stopped answering; another node has failed.
    "-4": "node_lost",
    "-20": "node_lost",
    "-14": "node_lost",
}
_RERUN = "-11"
_REQUEUED: dict[str, Ending] = {_RERUN: "preempted", "-12": "preempted", "-20": "node_lost"}
"""The exit statuses of a job that waits after it has run. With others, its start has failed and is tried again."""
_DELETED = 91
"""The substate of a finished job that qdel has ended."""
_HELD_FOR_ANOTHER = 22
"""The substate of a job that waits for another."""
# qstat does not escape variables and paths properly, so with them its reply may not be JSON.
_USERS_TEXT = re.compile(
    r'"Variable_List":\s*\{.*?\n[ \t]+\},(?=\s*")|"(\w+_Path|Submit_arguments|jobdir)":[^\n]*,\n', re.DOTALL
)


class Pbs(BatchSystem):
    name = "pbs"
    title = "PBS"
    program = "qsub"
    prefix = "#PBS"
    canceler = ("qdel",)
    gone = "Unknown Job Id|Job has finished|invalid for state"
    # Not the limits "on resource", which one job may pass by itself, and then for good.
    at_limit = r"Maximum number of jobs .*already in|would exceed (queue \S+|complex)'s per-\w+ limit"
    takes_min_minutes = True
    preamble = pbs_environment.UNPACK

    def all_options(self, request: JobRequest, log: Path) -> list[str]:
        directives = tuple(map(pbs_environment.beside_the_users_list, request.directives))
        options = _without_overruled(super().all_options(replace(request, directives=directives), log))
        return [_with_part(option, request.part) for option in options] if request.part else options

    def options(self, request: JobRequest, log: Path) -> list[str]:
        placed = any(re.search(r"\bplace=", directive) for directive in request.directives)
        return [
            f"-N {request.name}",
            f"-l select={request.nodes}",
            *([] if placed else ["-l place=scatter:shared" if request.part else "-l place=scatter:excl"]),
            *_walltimes(request),
            "-r n",
            "-W tolerate_node_failures=all",
            # Without this, all that the job writes is for its owner alone.
            f"-W umask={umask()}",
            f"-v {pbs_environment.VARIABLE}",
            "-j oe",
            # PBS overwrites this file. It is relative to the session, since a `:` would name a host.
            f"-o {SYSTEM_LOG}",
        ]

    def hand_in(self, request: JobRequest, script: Path, log: Path) -> JobHandle:
        argv = ["qsub", *_dependency(request), os.path.relpath(script, log.parent)]
        packed = pbs_environment.pack(self.environment(request.setup), request.directives, request.mark)
        reply = self.ask(argv, 300, "", log.parent, {pbs_environment.VARIABLE: packed})
        if not (found := _job_ids(reply)):
            return self.queued_without_id(reply, request, log)
        job = JobHandle(self.name, found[-1], request.nodes)
        # PBS takes a job that is to wait for one that it has just forgotten, and then drops it.
        if request.after and self._was_dropped(job):
            words = f"job {job.id} was dropped as soon as it was queued behind {request.after}"
            raise JobRefused(f"PBS refused the job: {words}.", words)
        return job

    def _was_dropped(self, job: JobHandle) -> bool:
        """Returns whether PBS has ended the job by itself, before its start. With history it is still listed."""
        status = self.status(job)
        if status is None or status.phase != "ended" or status.ending:
            return False
        if status == FORGOTTEN:
            return True
        record = _record(self._qstat(job.id, "-x"))
        return bool(record) and "stime" not in record

    def find(self, request: JobRequest) -> JobHandle | None:
        listing = self.ask(["qselect", "-u", pwd.getpwuid(os.getuid()).pw_name, "-N", request.name])
        if listing.status != 0:
            raise BatchError(listing.words)
        for job in reversed(_job_ids(listing) if request.mark else []):
            reply = self._qstat(job)
            if pbs_environment.has_mark(reply.out, request.mark):
                return JobHandle(self.name, job, request.nodes)
            if not (_record(reply) or re.search(self.gone, reply.text)):
                raise BatchError(reply.words)
        return None

    def status(self, job: JobHandle) -> JobStatus | None:
        # Not `-x` at once: that fails on a server that keeps no history.
        reply = self._qstat(job.id)
        if finished := "Job has finished" in reply.text:
            reply = self._qstat(job.id, "-x")
        record = _record(reply)
        if not (state := record.get("job_state")):
            return FORGOTTEN if finished or "Unknown Job Id" in reply.text else None
        comment = str(record.get("comment", ""))
        code = str(record.get("Exit_status", ""))
        if state in _WAITING and code in _REQUEUED:
            return JobStatus(
                "ended", f"requeued with Exit_status {code}", ending=_REQUEUED[code], is_requeued=True
            )
        if earlier := self._awaited_in_vain(job, record):
            words = f"held for good behind {earlier}, which was deleted in the queue"
            return JobStatus("ended", words, ending="canceled", is_requeued=True)
        if state in _WAITING:
            start = _time(record.get("estimated", {}).get("start_time"))
            when = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(start)) if start else ""
            return JobStatus("queued", comment or _WAITING[state], when)
        # A job that is deleted in the queue has no exit status, and one that handles TERM may have 0.
        deleted = record.get("substate") == _DELETED or "terminated by" in comment
        ending = _ENDINGS.get(code) or ("canceled" if deleted else None)
        if code == _RERUN or "terminated by Scheduler@" in comment:
            ending = "preempted"
        if state not in ("F", "X"):
            return JobStatus("running", state, ending=ending, is_suspended=state in ("S", "U"))
        return JobStatus(
            "ended", ", ".join(filter(None, [code and f"Exit_status {code}", comment])), ending=ending
        )

    def _awaited_in_vain(self, job: JobHandle, record: dict[str, Any]) -> str | None:
        """Returns an ended job for which this one still waits. PBS releases none behind one that never ran."""
        for earlier in _awaited(record):
            status = self.status(JobHandle(self.name, earlier))
            # One that the site has requeued may run again, and release this job then.
            if status and status.phase == "ended" and (not status.is_requeued or status.ending == "canceled"):
                # It may have ended only now, and released this job.
                return earlier if earlier in _awaited(_record(self._qstat(job.id))) else None
        return None

    def current_job(self) -> str | None:
        job = _own_id()
        return job if job and self.is_inside(job, _HOSTS) else None

    def allocation(self, launch_node: bool) -> Allocation:
        if not (hosts := host_file(_HOSTS)[launch_node:]):
            raise BatchError("the job has a launch node and no compute node")
        record = _record(self._qstat(job)) if (job := _own_id()) else {}
        faulted = self._faulted(job, hosts) if job else {}
        nodes = {host: NodeGrant() for host in hosts if host not in faulted}
        return Allocation(nodes, _end(record), faulted, started=_time(record.get("stime")))

    def own_job(self, now: float) -> OwnJob | None:
        end = _end(_record(self._qstat(job))) if (job := _own_id()) else None
        return OwnJob(end) if end else None

    def environment(self, setup: Sequence[str] | None = None) -> dict[str, str]:
        # A site's `-V` garbles exported functions, `module` among them. PBS_DPREFIX would hide the `#PBS` lines.
        return {
            k: v
            for k, v in super().environment(setup).items()
            if not k.startswith(("BASH_FUNC_", "PBS_DPREFIX"))
        }

    def _faulted(self, job: str, hosts: list[str]) -> dict[str, str]:
        """Returns PBS's words on each of the job's nodes that has failed. They stay in its node file."""
        others = {host.partition(".")[0]: host for host in hosts if not runs_on([host])}
        if not others:
            return {}
        listed = re.findall(r"^(\S+) +(\S+) ?(.*)$", self.ask(["pbsnodes", "-l"]).out, re.MULTILINE)
        # A node that is only offline goes on with its jobs, unless it was this job's start that failed there.
        names_job = re.compile(rf"(?<![\w.]){re.escape(job.partition('.')[0])}\b")
        return {
            others[short]: printable(f"{state} {comment}".strip())
            for name, state, comment in listed
            if (short := name.partition(".")[0]) in others and ("down" in state or names_job.search(comment))
        }

    def _qstat(self, job: str, *options: str) -> Reply:
        return self.ask(["qstat", *options, "-f", "-F", "json", job])


def _without_overruled(options: list[str]) -> list[str]:
    """Leaves out each line of one resource that a later line gives too, since in a header qsub heeds the first."""

    def is_overruled(position: int) -> bool:
        if not (found := re.fullmatch(r"-l\s*(\w+)=[^\s,]+", options[position])):
            return False
        again = re.compile(rf"""(?:^|\s)-l\s*["']?(?:\S+,)?{found[1]}=""")
        return any(map(again.search, options[position + 1 :]))

    return [option for position, option in enumerate(options) if not is_overruled(position)]


def _walltimes(request: JobRequest) -> list[str]:
    """Returns the options for the job's time. With a range, PBS sets `walltime` anew as it starts the job."""
    if not (most := request.minutes):
        return []
    limits = {"walltime": most}  # Sites' hooks ask for it in any case.
    if 0 < request.min_minutes < most:
        limits |= {"min_walltime": request.min_minutes, "max_walltime": most}
    return [f"-l {name}={minutes // 60:02}:{minutes % 60:02}:00" for name, minutes in limits.items()]


def _dependency(request: JobRequest) -> list[str]:
    """Returns qsub's option for `request.after`. It overrules the user's in the header, so it repeats that."""
    if not request.after:
        return []
    users = re.findall(r"\bdepend=(\w+:[^\s,]+(?:,\w+:[^\s,=]+)*)", "\n".join(request.directives))
    return ["-W", "depend=" + ",".join([*users[-1:], f"afterany:{request.after}"])]


def _awaited(record: dict[str, Any]) -> list[str]:
    """Returns the jobs for whose end, in any way, a job is held. They are listed as `afterany:ID@SERVER:...`."""
    if record.get("substate") != _HELD_FOR_ANOTHER:
        return []
    lists = re.findall(r"\bafterany:([^,]+)", str(record.get("depend", "")))
    return [job for listed in lists for job in re.findall(r"(?:^|:)(\d+\.[^@:\\]+)", listed)]


def _job_ids(reply: Reply) -> list[str]:
    """Returns the ids in a reply of qsub or qselect. A bare number may be a banner's, so it counts last."""
    found = re.findall(r"^\d+\.[A-Za-z][\w.-]*$", reply.out, re.MULTILINE)
    return found or (re.findall(r"^\d+(?:\.\S+)?$", reply.out, re.MULTILINE) if reply.status == 0 else [])


def _with_part(option: str, part: NodePart) -> str:
    """Returns a header option in whose `select`, if it has one, a chunk is that part. What else it names stays."""
    sizes = {"ncpus": part.cpus, "ngpus": part.gpus, "mem": part.memory_mb and f"{part.memory_mb}mb"}

    def resized(found: re.Match[str]) -> str:
        kept = (item for item in found[0].split(":") if item.partition("=")[0] not in sizes)
        return ":".join([*kept, *(f"{name}={size}" for name, size in sizes.items() if size)])

    return re.sub(r"""\bselect=[^\s,"']+""", resized, option)


def _own_id() -> str | None:
    job = os.environ.get("PBS_JOBID", "")
    return job if re.fullmatch(r"\d\S*", job) else None


def _record(reply: Reply) -> dict[str, Any]:
    """Empty if there was no usable reply."""
    found = json_with("Jobs", reply.out) or json_with("Jobs", _USERS_TEXT.sub("", reply.out))
    return dict(next(iter(found.get("Jobs", {}).values()), {}))


def _end(record: dict[str, Any]) -> float | None:
    """Returns when a running job reaches its limit."""
    limit = re.fullmatch(r"(\d+):(\d+):(\d+)", str(record.get("Resource_List", {}).get("walltime")))
    if not (limit and (start := _time(record.get("stime")))):
        return None
    return start + 3600 * int(limit[1]) + 60 * int(limit[2]) + int(limit[3])


def _time(text: object) -> float | None:
    """From `Mon Mar 18 09:00:00 2030`. `strptime` would expect the month in the user's language."""
    from email.utils import parsedate  # Slow to import.

    parts = parsedate(str(text))
    return time.mktime(parts) if parts else None
