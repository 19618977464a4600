"""Slurm. Sites wrap its commands in scripts that print banners, so every reply is searched, not read."""

import os
import re
import socket
import time
from collections import Counter
from pathlib import Path
from shlex import quote

from ensemble.batch import hostlist
from ensemble.batch.base import Allocation, BatchError, BatchSystem, Grant, NodeKind, Status
from ensemble.exceptions import Refused
from ensemble.session.config import JobRequest
from resource_configs.errors import suggest
from resource_configs.idlist import parse_ids

_MARK = "ensemble|"
_WAITING = {
    "PENDING",
    "CONFIGURING",
    "REQUEUED",
    "REQUEUE_HOLD",
    "REQUEUE_FED",
    "RESV_DEL_HOLD",
    "SPECIAL_EXIT",
}
_ENDED = {"COMPLETED", "FAILED", "OUT_OF_MEMORY", "PREEMPTED", "BOOT_FAIL", "DEADLINE", "REVOKED"}
_SETTINGS = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_MPI_TYPE"}
# Variables beat `#SBATCH` lines. These are defaults that people set on purpose; `submit` overrules them.
_DEFAULTS = {
    "SBATCH_ACCOUNT": ("--account", "-A"),
    "SBATCH_PARTITION": ("--partition", "-p"),
    "SBATCH_QOS": ("--qos", "-q"),
    "SBATCH_RESERVATION": ("--reservation",),
    "SBATCH_CONSTRAINT": ("--constraint", "-C"),
}


class Slurm(BatchSystem):
    name = "slurm"
    title = "Slurm"
    program = "sbatch"

    def header(self, request: JobRequest, log: Path) -> list[str]:
        options = [
            f"--job-name={request.name}",
            f"--nodes={request.nodes}",
            f"--time={request.minutes}",
            *("--exclusive", "--mem=0", "--no-requeue", "--no-kill"),
            f"--output={quote(str(log).replace('%', '%%'))}",
            "--open-mode=append",
            *request.directives,
        ]
        return ["#!/bin/bash", *(f"#SBATCH {option}" for option in options)]

    def submit(self, request: JobRequest, script: Path, log: Path) -> str:
        header = self.header(request, log)
        overruled = [
            f"--unset={variable}"
            for variable, flags in _DEFAULTS.items()
            if variable in os.environ and any(line[8:].startswith(flags) for line in header)
        ]
        prefix = ["env", *overruled] if overruled else []
        reply = self.ask([*prefix, "sbatch", str(script)], 300)
        if reply.status == 0 and (job := _job_id(reply.out + "\n" + reply.err)):
            return job
        raise self.refusal(reply)

    def status(self, job: str) -> Status | None:
        reply = self.ask(["squeue", "-h", "-t", "all", "-j", job, "-o", f"{_MARK}%T|%S|%r"])
        if rows := _rows(reply.out, 3):
            state, start, reason = rows[0]
            if state in _WAITING:
                return Status("queued", "" if reason == "None" else reason, start if "T" in start else "")
            if state == "TIMEOUT":
                return Status("ended", state, ending="walltime")
            if state == "CANCELLED":
                return Status("ended", state, ending="canceled")
            if state == "NODE_FAIL":
                return Status("ended", state, ending="node_lost")
            return Status("ended" if state in _ENDED else "running", state)
        if "Invalid job id" in reply.err or (reply.status == 0 and not reply.err.strip()):
            return Status("ended", "no longer listed")
        return None

    def cancel(self, job: str) -> None:
        reply = self.ask(["scancel", job])
        if reply.status != 0 and not re.search("Invalid job id|already complet", reply.err):
            raise BatchError(reply.words)

    def current_job(self) -> str | None:
        job = os.environ.get("SLURM_JOB_ID", "")
        if not job.isdecimal():
            return None
        try:
            text = self._show_job(job)
            nodes = hostlist.expand(_field(text, "NodeList")) if _field(text, "JobState") == "RUNNING" else []
        except BatchError:
            return None
        if not nodes or not _field(text, "UserId").endswith(f"({os.getuid()})"):
            return None
        # The shell of `salloc` stays on the login node, and is part of its job all the same.
        if _field(text, "BatchFlag") == "0":
            nodes.append(_field(text, "AllocNode:Sid").partition(":")[0])
        here = socket.gethostname().partition(".")[0]
        if here in (node.partition(".")[0] for node in nodes):
            return job
        # Slurm's name for a node need not be its host name.
        alias = os.environ.get("SLURMD_NODENAME", "")
        if (
            alias in nodes
            and _field(self.ask(["scontrol", "show", "node", alias]).out, "NodeHostName") == here
        ):
            return job
        return None

    def allocation(self, launch_node: bool) -> Allocation:
        text = self._show_job(os.environ.get("SLURM_JOB_ID", ""))
        node_list = _field(text, "NodeList")
        kinds = {row[0]: _kind(row) for row in self._sinfo("--all", "--nodes", node_list)}
        grants = dict.fromkeys(hostlist.expand(node_list), Grant())
        details = r"^\s+Nodes=(\S+) CPU_IDs=(\S*) Mem=(\d+) GRES\w*=(.*)$"
        for nodes, cpus, memory_mb, gres in re.findall(details, text, re.MULTILINE):
            listed = re.findall(r"gpu\b[^(]*\(IDX:([\d,-]+)\)", gres)
            gpus = parse_ids(",".join(listed))
            for node in hostlist.expand(nodes):
                if (kind := kinds.get(node)) is None:
                    raise BatchError(f"sinfo does not list the job's node {node}")
                # These are Slurm's own CPU numbers, in which the threads of a core are adjacent.
                cores = sorted({cpu // kind.threads_per_core for cpu in parse_ids(cpus)})
                grants[node] = Grant(kind, tuple(cores), gpus, int(memory_mb) or None)
        end = _field(text, "EndTime")
        limited = _field(text, "TimeLimit") != "UNLIMITED" and end[:1].isdecimal()
        return Allocation(grants, time.mktime(time.strptime(end, "%Y-%m-%dT%H:%M:%S")) if limited else None)

    def partition(self, queue: str | None) -> tuple[str, Counter[NodeKind], int | None]:
        """The name of a partition (None is the default one), its nodes, and its time limit in minutes."""
        try:
            rows = self._sinfo("--all")
        except BatchError as error:
            raise Refused(f"Slurm does not describe its nodes: {error}. Check that `sinfo` works.") from None
        names = sorted({row[1].rstrip("*") for row in rows})
        if queue is None:
            queue = next((row[1].rstrip("*") for row in rows if row[1].endswith("*")), None)
            if queue is None:
                raise Refused(
                    f"this cluster has no default partition. Set `queue` to one of: {', '.join(names)}."
                )
        if unknown := [name for name in queue.split(",") if name not in names]:
            words = self.ask(["sbatch", "--test-only", f"--partition={queue}", "--wrap=:"]).words
            raise Refused(
                f"queue: Slurm has no partition '{unknown[0]}'. {suggest(unknown[0], names)}\n{words}"
            )
        own = {row[0]: row for row in rows if row[1].rstrip("*") in queue.split(",")}
        limits = [_minutes(row[7]) for row in own.values()]
        longest = None if None in limits else max(limit or 0 for limit in limits)
        return queue, Counter(_kind(row) for row in own.values()), longest

    def mpi_plugins(self) -> list[str]:
        """Empty if srun does not say."""
        reply = self.ask(["srun", "--mpi=list"])
        text = reply.out + "\n" + reply.err
        names = re.findall(r"^(?:\t|srun: )(\w+)$", text, re.MULTILINE) + re.findall(r"\bpmix_v\d+", text)
        return list(dict.fromkeys(names)) if reply.status == 0 else []

    def default_mpi(self) -> str | None:
        found = re.search(
            r"^MpiDefault\s*=\s*(\w+)", self.ask(["scontrol", "show", "config"]).out, re.MULTILINE
        )
        plugin = os.environ.get("SLURM_MPI_TYPE") or (found[1] if found else "none")
        return None if plugin == "none" else plugin

    def environment(self) -> dict[str, str]:
        prefixes = ("SLURM_", "SLURMD_", "SBATCH_", "SRUN_", "SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_")
        kept = _SETTINGS | _DEFAULTS.keys()
        return {k: v for k, v in os.environ.items() if k in kept or not k.startswith(prefixes)}

    def _show_job(self, job: str) -> str:
        reply = self.ask(["scontrol", "--details", "show", "job", job])
        if "JobState=" not in reply.out:
            raise BatchError(reply.words)
        return reply.out

    def _sinfo(self, *options: str) -> list[list[str]]:
        reply = self.ask(["sinfo", "-h", "-N", *options, "-o", f"{_MARK}%N|%P|%X|%Y|%Z|%m|%G|%l|%c"])
        if not (rows := _rows(reply.out, 9)):
            raise BatchError(reply.words)
        return rows


def _job_id(text: str) -> str | None:
    # A wrapper may have added `--parsable`, which prints the bare id.
    found = re.findall(r"Submitted batch job (\d+)", text) or re.findall(
        r"^(\d+)(?:;\S+)?$", text, re.MULTILINE
    )
    return found[-1] if found else None


def _rows(text: str, fields: int) -> list[list[str]]:
    rows = (line.partition(_MARK)[2].split("|", fields - 1) for line in text.splitlines())
    return [row for row in rows if len(row) == fields]


def _field(text: str, name: str) -> str:
    found = re.search(rf"(?:^|\s){name}=(\S*)", text)
    return found[1] if found else ""


def _kind(row: list[str]) -> NodeKind:
    sockets, cores, threads, memory_mb = (int(field.rstrip("+")) for field in row[2:6])
    gres = re.sub(r"\([^)]*\)", "", row[6]).split(",")
    gpus = sum(
        int(count)
        for item in gres
        if item.startswith("gpu:") and (count := item.rpartition(":")[2]).isdecimal()
    )
    # A node whose memory was never configured claims 1 MB.
    return NodeKind(sockets, cores, threads, gpus, memory_mb if memory_mb > 1 else 0)


def _minutes(limit: str) -> int | None:
    found = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit)
    return int(found[1] or 0) * 1440 + int(found[2] or 0) * 60 + int(found[3]) if found else None
