"""Runs the pilot as a process on this computer, without a batch system."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from ensemble import standby
from ensemble.batch.base import Allocation, BatchError, BatchSystem, JobStatus, NodeGrant
from ensemble.batch.environment import inherited_environment
from ensemble.model.job import JobHandle, JobRequest
from launch_methods.base import BASH

_started: dict[int, subprocess.Popen[bytes]] = {}
# A process that has ended stays a zombie until its parent asks about it.
_WAIT_AND_RUN = 'while grep -qs "^State:.[^Z]" "/proc/$2/status"; do sleep 0.2; done; exec "$0" "$1"'


def node_name() -> str:
    return os.uname().nodename


class Local(BatchSystem):
    """Treats a process group on this computer as a job. Its id is `host:pid:start time`."""

    name = "local"
    title = "This computer"
    program = BASH

    def options(self, request: JobRequest, log: Path) -> list[str]:
        return []

    def hand_in(self, request: JobRequest, script: Path, log: Path) -> JobHandle:
        earlier = request.after.rsplit(":", 2)[1] if request.after else ""
        environment = self.environment(request.setup)
        # A pilot that has been started ahead would miss what `setup` does to limits and the like.
        shell = None if request.setup or earlier else standby.run(str(script), environment)
        job = _id_of(shell) if shell else start(script, log, environment, earlier)
        return JobHandle(self.name, job, request.nodes)

    def status(self, job: JobHandle) -> JobStatus | None:
        host, pid, started_at = job.id.rsplit(":", 2)
        if host != node_name():
            return None
        if (child := _started.get(int(pid))) and child.poll() is not None:
            del _started[child.pid]
        if _start_time(int(pid)) == started_at or _orphaned_pilot(int(pid)):
            return (
                JobStatus("queued", "waiting for another job") if _waits(int(pid)) else JobStatus("running")
            )
        return JobStatus("ended")

    def cancel(self, job: JobHandle) -> None:
        host, pid, _ = job.id.rsplit(":", 2)
        if (status := self.status(job)) is None:
            raise BatchError(f"the pilot runs on {host}, and does not answer; cancel it there")
        if status.phase != "ended":
            with contextlib.suppress(ProcessLookupError):
                os.killpg(int(pid), signal.SIGTERM)

    def current_job(self) -> str | None:
        return None

    def allocation(self, launch_node: bool) -> Allocation:
        return Allocation({node_name(): NodeGrant()})

    def environment(self, setup: Sequence[str] | None = None) -> dict[str, str]:
        # mpirun would take these for an allocation, and try to start its ranks through that system.
        outer = ("SLURM_", "PBS_", "LSB_")
        inherited = inherited_environment(setup)
        return {k: v for k, v in inherited.items() if k == "SLURM_CONF" or not k.startswith(outer)}


def start(script: Path, log: Path, environment: Mapping[str, str], after: str = "") -> str:
    """Runs a batch script here, out of the terminal's reach, and returns the job's id.

    It first waits for the end of the process with the id `after`. Those are reused, so the job's has a start time.
    """
    with log.open("ab") as output:
        child = subprocess.Popen(
            (BASH, "-c", _WAIT_AND_RUN, BASH, script, after) if after else (BASH, script),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
        )
    return _id_of(child)


def _id_of(child: subprocess.Popen[bytes]) -> str:
    _started[child.pid] = child
    return f"{node_name()}:{child.pid}:{_start_time(child.pid) or time.time()}"


def own_id() -> str:
    """Returns an id of this process that no other has, on any host or at any time."""
    return f"{node_name()}:{os.getpid()}:{_start_time(os.getpid())}"


def is_alive(process: str) -> bool | None:
    """Returns whether the process with this `own_id` is alive; None if it is on another host."""
    host, pid, started_at = process.rsplit(":", 2)
    return _start_time(int(pid)) == started_at if host == node_name() else None


def _start_time(pid: int) -> str | None:
    """Returns when a process started, in clock ticks since boot, which no change of the clock moves.

    None if it has ended.
    """
    try:
        fields = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    except OSError:
        return None
    return None if fields[0] == "Z" else fields[19]


def _waits(pid: int) -> bool:
    """Returns whether this job's process still waits for an earlier job."""
    try:
        return _WAIT_AND_RUN.encode() in Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return False


def _orphaned_pilot(group: int) -> bool:
    """Returns whether the pilot has outlived its script. An id is not reused while a process group has it."""
    if _start_time(group):
        return False
    try:
        os.killpg(group, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass  # It is another user's, and its commands can still be read.
    import psutil  # Slow to import, and seldom needed.

    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(process.pid) == group and "pilot" in process.cmdline():
                return True
    return False
