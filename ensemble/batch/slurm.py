"""Slurm. Sites wrap its commands in scripts that print banners, so every reply is searched, not read."""

import os
import re
import shutil
import time
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ensemble.batch import hostlist, slurm_grants, slurm_text
from ensemble.batch.base import (
    FORGOTTEN,
    LOOKS_AFTER_SECONDS,
    Allocation,
    BatchError,
    BatchSystem,
    DryRun,
    Ending,
    JobStatus,
    NodeKind,
    OwnJob,
    Preemption,
    Reply,
    runs_on,
)
from ensemble.batch.slurm_text import ROW, field, rows
from ensemble.model.job import JobHandle, JobRequest

_WAITING = {
    "PENDING",
    "CONFIGURING",
    "REQUEUED",
    "REQUEUE_HOLD",
    "REQUEUE_FED",
    "RESV_DEL_HOLD",
    "SPECIAL_EXIT",
}
_ENDED = {"COMPLETED", "FAILED", "OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE", "REVOKED"}
_ENDINGS: dict[str, Ending] = {
    "TIMEOUT": "walltime",
    "CANCELLED": "canceled",
    "PREEMPTED": "preempted",
    "NODE_FAIL": "node_lost",
}
_OWN_ENDS = {"COMPLETED", "FAILED"}
"""The states of a job whose script has exited."""
_LOGGED_ENDINGS: dict[str, Ending] = {"": "canceled", "TIME LIMIT": "walltime", "PREEMPTION": "preempted"}
_SUSPENDED = {"SUSPENDED", "STOPPED"}
_IN_GRACE = {"RUNNING", "SIGNALING"}
"""The states of a preempted job that may go on. It has the second while the notice is on its way."""
_UNKNOWN = "Invalid job id"
# Slurm takes a job that is past one of these limits, and then lets it wait for ever.
_NEVER_STARTS = {
    r"MaxMemPerLimit|MaxMemoryPer|MaxMemPer(Job|Node)": (
        "it asks for more memory than the site allows. Put a smaller --mem in `batch_options`"
    ),
    r"PartitionTimeLimit|MaxWallDurationPerJob": "lower `walltime`",
    r"PartitionNodeLimit|MaxNodePerJob|MinNode": "change `nodes`",
    r"Max(Cpu|GRES)Per(Job|Node)|MinGRES": (
        "it asks for whole nodes (--exclusive), and for their GPUs if tasks need any. Change `nodes`, name GPUs in "
        "`batch_options`, or change those options with `batch.replace_options` in a machine file"
    ),
    r"PartitionConfig|BadConstraints": "no nodes fit its options. Check `queue` and `batch_options`",
}
_NOT_FOR_A_NEW_JOB = re.compile(
    # These describe an outer job.
    r"SLURMD_.*|SLURM_(ARRAY_|HET_|PACK_|SUBMIT_|TOPOLOGY_|RLIMIT_|DIST|CPUS_|GPU|TRES_|MEM_|SHARDS_).*"
    r"|SLURM_(CLUSTER_NAME|WORKING_CLUSTER|GTIDS|PRIO_PROCESS|RESTART_COUNT|UMASK|THREADS_PER_CORE|OVERCOMMIT"
    r"|SCRIPT_CONTEXT|GET_USER_ENV|EXPORT_ENV|HINT|HOSTFILE|CPU_BIND.*)"
    # These would change the replies of Slurm's commands, or every step.
    r"|(SQUEUE|SINFO|SCANCEL|SCONTROL|SACCT)_.*|SRUN_(?!CONTAINER).*"
    r"|SLURM_(TIME_FORMAT|BITSTR_LEN|DEBUG.*|JSON|YAML|TIMELIMIT|STD(IN|OUT|ERR)MODE|EXIT_.*|SIGNAL)"
)
# Variables beat `#SBATCH` lines. These would make another job than the one that was checked.
_OVERRIDING = re.compile(
    r"SBATCH_(ARRAY_INX|EXCLUSIVE|EXPORT|GET_USER_ENV|GPUS.*|GRES|HINT|JOB_NAME|MEM_PER_.*|(NO_)?REQUEUE|NO_KILL"
    r"|OPEN_MODE|OUTPUT|ERROR|INPUT|OVERCOMMIT|SIGNAL|THREADS_PER_CORE|TIMELIMIT|WAIT|.*PER_GPU|TRES_PER_TASK"
    r"|IGNORE_PBS|DEBUG)"
)
# The other SBATCH_ variables are defaults: an option in the header overrules its variable.
_SHORT_OPTIONS = {"ACCOUNT": "-A", "PARTITION": "-p", "QOS": "-q", "CONSTRAINT": "-C", "CLUSTERS": "-M"}


class ListedNode(NamedTuple):
    """A node as sinfo lists it, once for each partition that it is in."""

    name: str
    partition: str
    is_default: bool
    kind: NodeKind
    minutes: int | None


class _ListedJob(NamedTuple):
    """A job as squeue lists it."""

    id: str
    state: str
    start: str
    reason: str
    batch_host: str
    nodes: str
    description: str
    """It has the job's comment and its script."""


class Slurm(BatchSystem):
    name = "slurm"
    title = "Slurm"
    program = "sbatch"
    prefix = "#SBATCH"
    canceler = ("scancel",)
    gone = f"{_UNKNOWN}|already complet"
    at_limit = r"(QOS|Assoc)(Max|Grp)SubmitJob|MaxSubmitJobsPerAccount|(?i:too many (simultaneous )?jobs)"
    has_dry_run = True
    takes_min_nodes = True
    takes_min_minutes = True
    can_shrink = True
    shares_several_nodes = True

    def __init__(self) -> None:
        self._cluster_names: dict[str | None, str] = {}

    def options(self, request: JobRequest, log: Path) -> list[str]:
        least = f"{request.min_nodes}-" if 0 < request.min_nodes < request.nodes else ""
        return [
            f"--job-name={request.name}",
            f"--nodes={least}{request.nodes}",
            *([f"--time={request.minutes}"] if request.minutes else []),
            *(
                [f"--time-min={request.min_minutes}"]
                if 0 < request.min_minutes < (request.minutes or 0)
                else []
            ),
            *_of_each_node(request),
            *("--no-requeue", "--no-kill"),
            f"--output={_file_pattern(log)}",
            "--open-mode=append",
            *([f"--comment={request.mark}"] if request.mark else []),
        ]

    def hand_in(self, request: JobRequest, script: Path, log: Path) -> JobHandle:
        argv = ["sbatch", *_dependency(request), str(script)]
        reply = self.ask(argv, 300, variables=_overruled(request.directives), setup=request.setup)
        marks = tuple(filter(None, (request.mark, str(script))))
        # A wrapper may fail after it has submitted the job.
        if said := re.findall(r"Submitted batch job (\d+)(?: on cluster (\S+))?", reply.text):
            job = JobHandle(self.name, said[-1][0], request.nodes, said[-1][1] or self._own_cluster(), marks)
            # A site may submit a copy of the script, with a comment of its own.
            listed = _listed(self._squeue(job, "-j", job.id))
            return replace(job, marks=()) if listed and not _is_marked(listed[0].description, marks) else job
        for pause in LOOKS_AFTER_SECONDS if reply.is_uncertain else (0,):
            time.sleep(pause)
            if found := self._find(JobHandle(self.name, "", request.nodes, marks=marks), request, reply):
                return found
        raise self.refusal(reply, request, log)

    def earlier_job(self, request: JobRequest) -> JobHandle:
        return JobHandle(
            self.name, request.after, cluster=next(iter(clusters_asked_for(request.directives)), "")
        )

    def dry_run(self, request: JobRequest, log: Path) -> DryRun:
        script = "\n".join([*self.header(request, log), ":", ""])
        reply = self.ask(["sbatch", "--test-only"], stdin=script, variables=_overruled(request.directives))
        if reply.status != 0:
            return DryRun("refused", reply.words)
        # A wrapper may reject a job and still exit with 0.
        is_confirmed = re.search(r"Job \d+ to start at", reply.text)
        return DryRun("taken" if is_confirmed else "unclear", reply.words if reply.text.strip() else "")

    def status(self, job: JobHandle) -> JobStatus | None:
        reply = self._squeue(job, "-j", job.id)
        if listed := _listed(reply):
            return self._with_its_past(job, _status_of(job, listed[0]), listed[0].state)
        # Silence is not proof: a wrapper may hide a failure, and a session that is given up is lost.
        if reply.status == 0 and _UNKNOWN not in reply.text:
            reply = self._ask_about(job, "scontrol", "show", "job", job.id)
            if field(reply.out, "JobState"):
                names = ("JobId", "JobState", "StartTime", "Reason", "BatchHost", "NodeList")
                shown = _ListedJob._make([*(field(reply.out, name) for name in names), reply.out])
                return self._with_its_past(job, _status_of(job, shown), shown.state)
        if _UNKNOWN not in reply.text:
            return None
        # Slurm forgets a job minutes after its end. Where there is accounting, that still knows.
        history = self._ask_about(job, "sacct", "-n", "-P", "-X", "-j", job.id, "-o", "JobID,State")
        found = re.search(rf"^{re.escape(job.id)}\|([A-Z_]+)", history.out, re.MULTILINE)
        return (_ended(found[1]) if found else None) or FORGOTTEN

    def find(self, request: JobRequest) -> JobHandle | None:
        for cluster in clusters_asked_for(request.directives) or [self._own_cluster()]:
            job = JobHandle(self.name, "", request.nodes, cluster, (request.mark,))
            reply = self._squeue(job, f"--user={os.getuid()}")
            if reply.status != 0:
                raise BatchError(reply.words)
            for row in _listed(reply):
                if request.mark and request.mark in row.description and not _ended(row.state):
                    return replace(job, id=row.id)
        return None

    def shrink(self, job: JobHandle, kept: Sequence[str]) -> dict[str, str]:
        # Without the job's variables, which `ask` leaves out, scontrol writes no slurm_job_ID_resize.sh.
        reply = self._ask_about(job, "scontrol", "update", f"JobId={job.id}", f"NodeList={','.join(kept)}")
        # A reply can be lost after the change, and a wrapper can hide a failure. So only the outcome counts.
        left = hostlist.expand(field(self._show_job(job.id), "NodeList"))
        if set(left) != set(kept):
            raise BatchError(reply.words)
        return _variables_for(left, os.environ)

    def cancel_command(self, job: JobHandle) -> list[str]:
        return [*self.canceler, *self._at_cluster_of(job), job.id]

    def cancel(self, job: JobHandle) -> None:
        # Ids are used again, after a restart and on other clusters. Only a job that shows its mark is ours.
        if job.marks:
            if (status := self.status(job)) is None:
                raise BatchError("squeue gives no usable answer about it")
            if status.phase == "ended" and not status.is_requeued:
                return
        reply = self._ask_about(job, *self.canceler, job.id)
        if reply.status != 0 and not re.search(self.gone, reply.text):
            raise BatchError(reply.words)

    def prevent_restart(self, job: JobHandle) -> None:
        text = self._ask_about(job, "scontrol", "show", "job", job.id).out
        # Slurm counts the restart at once, but in a grace time it has yet to decide.
        if field(text, "Restarts") not in ("", "0") or (
            field(text, "Requeue") == "1" and _is_preempted(text)
        ):
            self._ask_about(job, *self.canceler, job.id)

    def ending_in(self, log: str, job: str) -> Ending | None:
        said = re.search(
            rf"\*\*\* JOB {re.escape(job)} ON \S+ CANCELLED AT \S+(?: DUE TO ([A-Z ]+[A-Z]))?", log
        )
        if said is None:
            return None
        return _LOGGED_ENDINGS.get(said[1] or "", "node_lost")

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
        nodes = hostlist.expand(field(text, "NodeList")) if field(text, "JobState") == "RUNNING" else []
        if not nodes or not field(text, "UserId").endswith(f"({os.getuid()})"):
            return None
        # The shell of `salloc` stays on the login node, and is part of its job all the same.
        if field(text, "BatchFlag") == "0":
            # The controller may know that host by another name, or by an address.
            nodes += [field(text, "AllocNode:Sid").partition(":")[0], os.environ.get("SLURM_SUBMIT_HOST", "")]
        # Slurm's name for a node need not be its host name.
        if not runs_on(nodes) and (alias := os.environ.get("SLURMD_NODENAME", "")) in nodes:
            nodes.append(field(self.ask(["scontrol", "show", "node", alias]).out, "NodeHostName"))
        return job if runs_on(nodes) else None

    def handle_of(self, job: str) -> JobHandle:
        return JobHandle(self.name, job, cluster=os.environ.get("SLURM_CLUSTER_NAME", ""))

    def allocation(self, launch_node: bool) -> Allocation:
        text = self._show_job(os.environ.get("SLURM_JOB_ID", ""))
        kinds = {node.name: node.kind for node in self.nodes("--all", "--nodes", field(text, "NodeList"))}
        grants = slurm_grants.grants(text, kinds, cache(self._has_cgroups))
        # Slurm shows this field only for a job that another may push out.
        preemption = self._preemption() if field(text, "PreemptEligibleTime") else None
        return Allocation(
            grants,
            _end_time(text),
            script_node=field(text, "BatchHost"),
            preemption=preemption,
            started=_time_in(text, "StartTime"),
        )

    def own_job(self, now: float) -> OwnJob | None:
        try:
            text = self._show_job(os.environ.get("SLURM_JOB_ID", ""))
        except BatchError:
            return None
        state, suspended_at = field(text, "JobState"), field(text, "SuspendTime")
        job = OwnJob(
            _end_time(text),
            is_suspended=state in _SUSPENDED,
            suspension_mark=suspended_at if suspended_at[:1].isdecimal() else "",
        )
        if _is_preempted(text) and not job.is_suspended:
            # Here a job without a limit has an end too.
            return job._replace(
                end=_time_in(text, "EndTime"), ending="preempted", has_grace=state in _IN_GRACE
            )
        if state != "COMPLETING" and not _ended(state):
            return job
        if state == "TIMEOUT" or field(text, "Reason") == "TimeLimit":
            return job._replace(ending="walltime")
        # With an exit code it is ending because its script has, which the pilot sees for itself. Its `EndTime` is
        # then no limit.
        return job._replace(ending="other") if field(text, "ExitCode") in ("0:0", "") else None

    def nodes(self, *options: str) -> list[ListedNode]:
        """Returns the nodes that sinfo lists with these options. Raises `BatchError`."""
        reply = self.ask(["sinfo", "-h", "-N", *options, "-o", f"{ROW}%N|%P|%l|%X|%Y|%Z|%m|%G"])
        if not (listed := rows(reply.out, 8)):
            raise BatchError(reply.words)
        kinds = {fields: slurm_text.node_kind(*fields) for fields in {tuple(row[3:]) for row in listed}}
        return [
            ListedNode(
                name, queue.rstrip("*"), queue.endswith("*"), kinds[tuple(rest)], slurm_text.minutes(limit)
            )
            for name, queue, limit, *rest in listed
        ]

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

    def environment(self, setup: Sequence[str] | None = None) -> dict[str, str]:
        return {
            name: value
            for name, value in super().environment(setup).items()
            if not (_NOT_FOR_A_NEW_JOB.fullmatch(name) or _OVERRIDING.fullmatch(name))
        }

    def ignored_variables(self) -> list[str]:
        """Returns the names of the variables that a user has set for sbatch, and that the job does not get."""
        return sorted(filter(_OVERRIDING.fullmatch, os.environ))

    def _with_its_past(self, job: JobHandle, status: JobStatus, state: str) -> JobStatus:
        """Adds what squeue's state hides: that a job waits for a second start, or has ended in its grace time."""
        if status.phase != "queued" and not (status.words == state and state in _OWN_ENDS):
            return status
        text = self._ask_about(job, "scontrol", "show", "job", job.id).out
        if status.phase == "ended":
            return status._replace(ending="preempted") if _is_preempted(text) else status
        if field(text, "Restarts") in ("", "0"):
            return status
        # Slurm clears the job's record as it requeues it. Accounting, where there is any, keeps the reason.
        history = self._ask_about(job, "sacct", "-n", "-P", "-X", "-D", "-j", job.id, "-o", "JobID,State").out
        is_lost = f"{job.id}|NODE_FAIL" in history
        return JobStatus(
            "ended", "requeued", ending="node_lost" if is_lost else "preempted", is_requeued=True
        )

    def _find(self, job: JobHandle, request: JobRequest, reply: Reply) -> JobHandle | None:
        """Returns the job that a submission has queued without saying so in the usual words."""
        # The script's path may be that of an earlier try too, so it only confirms a number in the reply.
        numbers = re.findall(r"\b\d+\b", reply.out)
        for cluster in clusters_asked_for(request.directives) or [self._own_cluster()]:
            there = replace(job, cluster=cluster)
            for row in _listed(self._squeue(there, f"--user={os.getuid()}")):
                if _ended(row.state) and not reply.is_uncertain:
                    continue  # Slurm lists some of the jobs that it has refused.
                if (request.mark and request.mark in row.description) or (
                    row.id in numbers and _is_marked(row.description, job.marks)
                ):
                    return replace(there, id=row.id)
        return None

    def _squeue(self, job: JobHandle, *options: str) -> Reply:
        return self._ask_about(
            job, "squeue", "-h", "-t", "all", *options, "-o", f"{ROW}%i|%T|%S|%r|%B|%N|%k %o"
        )

    def _ask_about(self, job: JobHandle, program: str, *arguments: str) -> Reply:
        """Asks the job's own cluster, whichever one this shell would talk to."""
        argv = [program, *self._at_cluster_of(job), *arguments]
        return self.ask(argv, variables={"SLURM_CLUSTERS": None} if job.cluster else None)

    def _at_cluster_of(self, job: JobHandle) -> list[str]:
        # The option needs Slurm's accounting database, which not every site has.
        is_here = not job.cluster or job.cluster == self._own_cluster()
        return [] if is_here else [f"--clusters={job.cluster}"]

    def _has_cgroups(self) -> bool:
        """Whether steps may be confined to their devices. Without an answer, they may."""
        found = re.search(r"^TaskPlugin\s*=(.*)", self.ask(["scontrol", "show", "config"]).out, re.MULTILINE)
        return found is None or "cgroup" in found[1]

    def _preemption(self) -> Preemption:
        """Without an answer it assumes what is safe: that the notice reaches all processes, and KILL comes at once."""
        pairs = re.findall(r"^(\w+)\s*=\s*(\S+)", self.ask(["scontrol", "show", "config"]).out, re.MULTILINE)
        config = {name: value.lower() for name, value in pairs}
        signals_all = (
            config.get("ProctrackType") != "proctrack/cgroup"
            or config.get("SignalChildrenProcesses") == "yes"
        )
        kill_wait = config.get("KillWait", "")
        return Preemption(signals_all, int(kill_wait) if kill_wait.isdecimal() else 0)

    def _own_cluster(self) -> str:
        """Returns the name of the cluster that this host belongs to, or nothing if Slurm does not say."""
        if not self._cluster_names.get(configuration := os.environ.get("SLURM_CONF")):
            reply = self.ask(["scontrol", "show", "config"], variables={"SLURM_CLUSTERS": None})
            found = re.search(r"^ClusterName\s*=\s*(\S+)", reply.out, re.MULTILINE)
            self._cluster_names[configuration] = found[1] if found else ""
        return self._cluster_names[configuration]

    def _show_job(self, job: str) -> str:
        reply = self.ask(["scontrol", "--details", "show", "job", job])
        if "JobState=" not in reply.out:
            raise BatchError(reply.words)
        # The id of an array's last job is the array's too, and brings the records of all its jobs.
        records = re.split(r"^(?=JobId=)", reply.out, flags=re.MULTILINE)
        return next((record for record in records if record.startswith(f"JobId={job} ")), reply.out)


def clusters_asked_for(directives: Sequence[str]) -> list[str]:
    """Returns the clusters that a job with these options may go to. None is named for the usual one."""
    named = slurm_text.option(directives, "--clusters?", "-M")
    named = named or os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS")
    return named.split(",") if named else []


def _overruled(directives: Sequence[str]) -> dict[str, None]:
    """Returns the variables for sbatch that have to go, because the header has their option."""
    words = [word for directive in directives for word in directive.split()]
    overruled = []
    for name in os.environ:
        if name.startswith("SBATCH_") or name == "SLURM_CLUSTERS":
            key = name.partition("_")[2]
            long = "--" + key.lower().replace("_", "-")
            if any(word.partition("=")[0] == long or word[:2] == _SHORT_OPTIONS.get(key) for word in words):
                overruled.append(name)
    return dict.fromkeys(overruled)


def _of_each_node(request: JobRequest) -> list[str]:
    """Returns the options that ask for all of each node, or for the job's part."""
    if part := request.part:
        # Not --cpus-per-task, which steps and programs would take for their own size.
        return [f"--ntasks-per-node={part.cpus}", *([f"--mem={part.memory_mb}"] if part.memory_mb else [])]
    # sbatch refuses `--mem` beside `--mem-per-cpu` or `--mem-per-gpu`.
    sized = any(re.search(r"--mem(-per-|[= ])", directive) for directive in request.directives)
    return ["--exclusive", *([] if sized else ["--mem=0"])]


def _dependency(request: JobRequest) -> list[str]:
    """Returns sbatch's option for `request.after`. It overrules the user's in the header, so it repeats that."""
    if not request.after:
        return []
    users = slurm_text.option(request.directives, "--dependency", "-d")
    # Slurm cannot mix `?`, which is its "or", with "and". The earlier job has had that option too.
    kept = [users] if users and "?" not in users else []
    return ["--dependency=" + ",".join([*kept, f"afterany:{request.after}"])]


def _variables_for(nodes: Sequence[str], before: Mapping[str, str]) -> dict[str, str]:
    """Returns those of a job's variables that describe its nodes, for the `nodes` that it has kept."""
    changed = dict.fromkeys(("SLURM_NODELIST", "SLURM_JOB_NODELIST"), ",".join(nodes))
    changed |= dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), str(len(nodes)))
    # Slurm's own resize script unsets SLURM_TASKS_PER_NODE, without which Open MPI does not start.
    earlier = hostlist.expand(before.get("SLURM_JOB_NODELIST", ""))
    for name in ("SLURM_JOB_CPUS_PER_NODE", "SLURM_TASKS_PER_NODE"):
        counts = dict(zip(earlier, slurm_text.counts_by_node(before.get(name, "")), strict=False))
        if counts.keys() >= set(nodes):
            changed[name] = ",".join(str(counts[node]) for node in nodes)
    return changed


def _is_preempted(job: str) -> bool:
    """Returns whether the grace time of the job in this reply of scontrol has begun."""
    # A time from before the job's start would be from before a requeue.
    preempted_at = field(job, "PreemptTime")
    return preempted_at[:1].isdecimal() and preempted_at >= field(job, "StartTime")


def _end_time(job: str) -> float | None:
    """Returns when the job in this reply of scontrol reaches its limit."""
    return None if field(job, "TimeLimit") == "UNLIMITED" else _time_in(job, "EndTime")


def _time_in(job: str, name: str) -> float | None:
    text = field(job, name)
    return time.mktime(time.strptime(text, "%Y-%m-%dT%H:%M:%S")) if text[:1].isdecimal() else None


def _is_marked(description: str, marks: Sequence[str]) -> bool:
    return any(mark in description for mark in marks)


def _listed(reply: Reply) -> list[_ListedJob]:
    return [_ListedJob._make(row) for row in rows(reply.out, len(_ListedJob._fields))]


def _status_of(job: JobHandle, listed: _ListedJob) -> JobStatus:
    """Returns the status of a job that Slurm still knows."""
    state = listed.state
    if job.marks and not _is_marked(listed.description, job.marks):
        return JobStatus("ended", "another job has its id")
    if state in _WAITING:
        return _queued(listed.reason, listed.start if "T" in listed.start else "")
    # Under --no-kill Slurm takes a failed node out of the job, even the one that ran its script.
    nodes = hostlist.expand(listed.nodes) if state == "RUNNING" else []
    if 0 < len(nodes) < job.nodes and listed.batch_host not in nodes:
        return JobStatus("running", state, has_lost_its_script=True)
    return _ended(state) or JobStatus("running", state, is_suspended=state in _SUSPENDED)


def _queued(reason: str, start: str) -> JobStatus:
    remedy = next((text for sign, text in _NEVER_STARTS.items() if re.search(sign, reason)), None)
    if remedy:
        return JobStatus("queued", f"{reason}, so it may never start: {remedy}", start, may_never_start=True)
    return JobStatus("queued", "" if reason == "None" else reason, start)


def _ended(state: str) -> JobStatus | None:
    return (
        JobStatus("ended", state, ending=_ENDINGS.get(state))
        if state in _ENDED or state in _ENDINGS
        else None
    )


def _file_pattern(path: Path) -> str:
    """For a `#SBATCH` line. In a pattern `%%` is `%`, unless there is a backslash: then that is the escape."""
    text = str(path)
    text = text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")
    return text if re.fullmatch(r"[\w./%+-]+", text) else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
