"""Flux as a machine's batch system. Jobs go to the system instance; each job is an instance of its own."""

import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ensemble.batch import hostlist
from ensemble.batch.base import (
    FORGOTTEN,
    Allocation,
    BatchError,
    BatchSystem,
    Ending,
    JobStatus,
    NodeGrant,
    OwnJob,
    Reply,
    json_with,
)
from ensemble.batch.environment import umask
from ensemble.model.job import JobHandle, JobRequest
from launch_methods.flux_instance import WIDE_TREE
from resource_configs.idlist import parse_ids

_WAITING = {"NEW": "", "DEPEND": "waiting for another job", "PRIORITY": "", "SCHED": ""}
_RESULTS: dict[str, Ending] = {"TIMEOUT": "walltime", "CANCELED": "canceled"}
_EXCEPTIONS: dict[str, Ending] = {
    "timeout": "walltime",
    "cancel": "canceled",
    "node-failure": "node_lost",
    "preempt": "preempted",
    "alloc": "refused",
}
_NO_LIMIT = 2**32 - 1
_F = "\N{LATIN SMALL LETTER F WITH HOOK}"


class Flux(BatchSystem):
    name = "flux"
    title = "Flux"
    program = "flux"
    prefix = "#flux:"
    canceler = ("flux", "cancel")
    gone = "is inactive|unknown job"
    at_limit = "user has max active jobs"
    preamble = (
        "# Flux does not hand on the submitter's umask.",
        'umask "${_ENS_UMASK:-$(umask)}"; unset _ENS_UMASK',
    )

    def options(self, request: JobRequest, log: Path) -> list[str]:
        part = request.part
        return [
            f"--job-name={request.name}",
            f"--nodes={request.nodes}",
            # Flux hands out no memory.
            *([f"--nslots={request.nodes}", f"--cores-per-slot={part.cores}"] if part else ["--exclusive"]),
            *([f"--time-limit={request.minutes}m"] if request.minutes else []),
            *("-o exit-timeout=none", WIDE_TREE),  # So that the job outlives a lost node.
            # Relative to the session, since `{{` in a path would be a template.
            *(f"--output={log.name}", "-o output.mode=append"),
            *([f"-S user.ensemble_mark={request.mark}"] if request.mark else []),
        ]

    def hand_in(self, request: JobRequest, script: Path, log: Path) -> JobHandle:
        dependency = [f"--dependency=afterany:{request.after}"] if request.after else []
        argv = ["flux", "batch", *dependency, os.path.relpath(script, log.parent)]
        reply = self.ask(argv, 300, "", log.parent, {"_ENS_UMASK": umask()}, request.setup)
        if job := _job_id(reply):
            return JobHandle(self.name, job, request.nodes)
        return self.queued_without_id(reply, request, log)

    def find(self, request: JobRequest) -> JobHandle | None:
        reply = self.ask(["flux", "jobs", "--json", "--count=0", "--filter=active", f"--name={request.name}"])
        if not (listing := json_with("jobs", reply.out)):
            raise BatchError(reply.words)
        # The list has no attributes of the user's.
        for job in (f"f{each['jobid'][1:]}" for each in listing["jobs"] if request.mark):
            reply = self.ask(["flux", "job", "info", job, "jobspec"])
            if not (attributes := json_with("attributes", reply.out).get("attributes")):
                raise BatchError(reply.words)
            if attributes.get("user", {}).get("ensemble_mark") == request.mark:
                return JobHandle(self.name, job, request.nodes)
        return None

    def status(self, job: JobHandle) -> JobStatus | None:
        reply = self.ask(["flux", "jobs", "--json", job.id])
        record = json_with("state", reply.out)
        if not (state := record.get("state")):
            return FORGOTTEN if re.search(r"JobID \S+ unknown", reply.text) else None
        if state in _WAITING:
            notes = record.get("annotations", {}).get("sched", {})
            start = notes.get("t_estimate")
            when = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(start)) if start else ""
            return JobStatus("queued", notes.get("reason_pending") or _WAITING[state], when)
        exception = record.get("exception", {})
        ending = _ending(exception)
        if state != "INACTIVE":
            return JobStatus("running", state, ending=ending)
        result = record.get("result", state)
        words = ": ".join(filter(None, [result, exception.get("note")]))
        return JobStatus("ended", words, ending=ending or _RESULTS.get(result))

    def current_job(self) -> str | None:
        if not os.environ.get("FLUX_URI"):
            return None
        if job := _job_id(self._ask_own_instance("getattr", "jobid")):
            return job
        # One from `flux start` is no job of Flux's, and the user's to fill all the same.
        owner = self._ask_own_instance("getattr", "security.owner")
        return "flux-start" if owner.status == 0 and str(os.getuid()) in owner.out.splitlines() else None

    def allocation(self, launch_node: bool) -> Allocation:
        if not (nodes := self._nodes("up")):
            raise BatchError("none of this Flux instance's nodes is up; `flux resource status` says why")
        own = self.own_job(time.time())
        # Asking for the size is quick, and nearly always shows that no node is missing.
        is_whole = str(len(nodes)) in self._ask_own_instance("getattr", "size").out.split()
        faulted = {} if is_whole else dict.fromkeys(self._nodes("down"), "drained, or down")
        return Allocation(nodes, own.end if own else None, faulted)

    def _nodes(self, state: str) -> dict[str, NodeGrant]:
        """Returns the nodes in that state. An instance numbers its own cores from 0, whichever they are."""
        reply = self._ask_own_instance("resource", "R", f"--states={state}")
        if not (granted := json_with("execution", reply.out).get("execution")):
            raise BatchError(reply.words)
        by_rank: dict[int, NodeGrant] = {}
        for entry in granted.get("R_lite") or ():
            cores, gpus = (parse_ids(entry["children"].get(kind, "")) for kind in ("core", "gpu"))
            by_rank |= dict.fromkeys(parse_ids(entry["rank"]), NodeGrant(None, cores, gpus))
        names = [name for text in granted.get("nodelist") or () for name in hostlist.expand(text)]
        if not len(by_rank) == len(names) == len(set(names)):
            raise BatchError("this Flux instance has several brokers on a node; start it with one on each")
        return {name: by_rank[rank] for name, rank in zip(names, sorted(by_rank), strict=True)}

    def own_job(self, now: float) -> OwnJob | None:
        reply = self._ask_own_instance("job", "timeleft")
        left = re.findall(r"^\d+$", reply.out, re.MULTILINE) if reply.status == 0 else []
        if not left:
            return None
        return OwnJob(now + int(left[-1]) if int(left[-1]) < _NO_LIMIT else None, precision=5)

    def _ask_own_instance(self, *arguments: str) -> Reply:
        if not (address := os.environ.get("FLUX_URI")):
            # Without it the system instance would answer, and describe the whole machine.
            return Reply(1, "", "FLUX_URI is not set")
        return self.ask(["flux", *arguments], variables={"FLUX_URI": address})


def _ending(exception: Mapping[str, Any]) -> Ending | None:
    """Returns why Flux ends the job. It outlives an exception of a higher severity, as for one of many nodes."""
    if exception.get("severity", 0) != 0:
        return None
    # The loss of a node that the job cannot do without has the type `exec`.
    if str(exception.get("note")).startswith("node failure"):
        return "node_lost"
    return _EXCEPTIONS.get(exception.get("type", ""))


def _job_id(reply: Reply) -> str | None:
    """With a plain `f`, which Flux reads in any locale. A banner's word in lower case is no id."""
    digits = "[1-9A-HJ-NP-Za-km-z]{1,11}"
    found = re.findall(rf"^{_F}({digits})$", reply.out, re.MULTILINE)
    if not found and reply.status == 0:
        found = re.findall(rf"^f({digits})$", reply.out, re.MULTILINE)
        found.sort(key=lambda word: not (word.isalpha() and word.islower()))
    return f"f{found[-1]}" if found else None
