"""Slurm. Sites wrap its commands in scripts that print banners, so every reply is searched, not read."""

import os
import re
import shutil
import time
from collections import Counter
from pathlib import Path

from ensemble.batch import hostlist
from ensemble.batch.base import Allocation, BatchError, BatchSystem, Ending, Grant, NodeKind, Status, runs_on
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
_ENDINGS: dict[str, Ending] = {"TIMEOUT": "walltime", "CANCELLED": "canceled", "NODE_FAIL": "node_lost"}
_UNKNOWN = "Invalid job id"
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
    prefix = "#SBATCH"
    canceler = ("scancel",)
    gone = f"{_UNKNOWN}|already complet"

    def options(self, request: JobRequest, log: Path) -> list[str]:
        # sbatch refuses `--mem` beside `--mem-per-cpu` or `--mem-per-gpu`.
        sized = any(re.search(r"--mem(-per-|[= ])", directive) for directive in request.directives)
        return [
            f"--job-name={request.name}",
            f"--nodes={request.nodes}",
            *([f"--time={request.minutes}"] if request.minutes else []),
            "--exclusive",
            *([] if sized else ["--mem=0"]),
            *("--no-requeue", "--no-kill"),
            f"--output={_file_pattern(log)}",
            "--open-mode=append",
        ]

    def submit(self, request: JobRequest, script: Path, log: Path) -> str:
        words = [word for directive in request.directives for word in directive.split()]
        overruled = [name for name, flags in _DEFAULTS.items() if any(w.startswith(flags) for w in words)]
        reply = self.ask(["sbatch", str(script)], 300, variables=dict.fromkeys(overruled))
        # A wrapper may fail after it has submitted the job, or add `--parsable`, which prints the bare id.
        found = re.findall(r"Submitted batch job (\d+)", reply.text)
        if not found and reply.status == 0:
            found = re.findall(r"^(\d+)(?:;\S+)?$", reply.out, re.MULTILINE)
        if found:
            return str(found[-1])
        raise self.refusal(reply)

    def status(self, job: str) -> Status | None:
        reply = self.ask(["squeue", "-h", "-t", "all", "-j", job, "-o", f"{_MARK}%T|%S|%r"])
        if rows := _rows(reply.out, 3):
            state, start, reason = rows[0]
            if state in _WAITING:
                return Status("queued", "" if reason == "None" else reason, start if "T" in start else "")
            return _ended(state) or Status("running", state)
        # Silence is not proof: a wrapper may hide a failure, and a session that is given up is lost.
        if reply.status == 0 and _UNKNOWN not in reply.text:
            reply = self.ask(["scontrol", "show", "job", job])
        if _UNKNOWN not in reply.text:
            return None
        # Slurm forgets a job minutes after its end. Where there is accounting, that still knows.
        history = self.ask(["sacct", "-n", "-P", "-X", "-j", job, "-o", "JobID,State"], 20)
        found = re.search(rf"^{re.escape(job)}\|([A-Z_]+)", history.out, re.MULTILINE)
        return (_ended(found[1]) if found else None) or Status("ended", "no longer listed")

    def ending_in(self, log: str, job: str) -> Ending | None:
        said = re.search(
            rf"\*\*\* JOB {re.escape(job)} ON \S+ CANCELLED AT \S+(?: DUE TO ([A-Z ]+[A-Z]))?", log
        )
        if said is None:
            return None
        return "canceled" if not said[1] else "walltime" if said[1] == "TIME LIMIT" else "node_lost"

    def current_job(self) -> str | None:
        job = os.environ.get("SLURM_JOB_ID", "")
        if not job.isdecimal():
            return None
        try:
            text = self._show_job(job)
        except BatchError as error:
            if _UNKNOWN in str(error) or not shutil.which("scontrol"):
                return None
            # To guess "no" would queue a second job while the first one stands idle.
            raise BatchError(
                f"SLURM_JOB_ID is {job}, and Slurm does not say whether that job is live: {error}. "
                "Try again, or unset SLURM_JOB_ID to submit a new job."
            ) from None
        nodes = hostlist.expand(_field(text, "NodeList")) if _field(text, "JobState") == "RUNNING" else []
        if not nodes or not _field(text, "UserId").endswith(f"({os.getuid()})"):
            return None
        # The shell of `salloc` stays on the login node, and is part of its job all the same.
        if _field(text, "BatchFlag") == "0":
            nodes.append(_field(text, "AllocNode:Sid").partition(":")[0])
        # Slurm's name for a node need not be its host name.
        if not runs_on(nodes) and (alias := os.environ.get("SLURMD_NODENAME", "")) in nodes:
            nodes.append(_field(self.ask(["scontrol", "show", "node", alias]).out, "NodeHostName"))
        return job if runs_on(nodes) else None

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
        prefixes = (
            "SLURM_",
            "SLURMD_",
            "SBATCH_",
            "SRUN_",
            "SQUEUE_",
            "SINFO_",
            "SCANCEL_",
            "SCONTROL_",
            "SACCT_",
        )
        kept = _SETTINGS | _DEFAULTS.keys()
        return {k: v for k, v in super().environment().items() if k in kept or not k.startswith(prefixes)}

    def _show_job(self, job: str) -> str:
        reply = self.ask(["scontrol", "--details", "show", "job", job])
        if "JobState=" not in reply.out:
            raise BatchError(reply.words)
        # The id of an array's last job is the array's too, and brings the records of all its jobs.
        records = re.split(r"^(?=JobId=)", reply.out, flags=re.MULTILINE)
        return next((record for record in records if record.startswith(f"JobId={job} ")), reply.out)

    def _sinfo(self, *options: str) -> list[list[str]]:
        reply = self.ask(["sinfo", "-h", "-N", *options, "-o", f"{_MARK}%N|%P|%X|%Y|%Z|%m|%G|%l|%c"])
        if not (rows := _rows(reply.out, 9)):
            raise BatchError(reply.words)
        return rows


def _ended(state: str) -> Status | None:
    return (
        Status("ended", state, ending=_ENDINGS.get(state)) if state in _ENDED or state in _ENDINGS else None
    )


def _file_pattern(path: Path) -> str:
    """For a `#SBATCH` line. In a pattern `%%` is `%`, unless there is a backslash: then that is the escape."""
    text = str(path)
    text = text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")
    return text if re.fullmatch(r"[\w./%+-]+", text) else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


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
