"""Defines where a disturbed run takes place, and the faults that can befall it there."""

import contextlib
import os
import random
import subprocess
from pathlib import Path
from typing import Any

import psutil
from comparison.bed import SLURM_TESTBED, start_slurm
from comparison.contender import output_of
from comparison.ours import ENSEMBLE

from ensemble.journal.jobs import Job
from ensemble.journal.reader import JournalReader

_INTRUDER = "intruder"


class Place:
    """Stands for this computer, where processes are killed and tasks canceled."""

    faults: tuple[str, ...] = (
        "client killed", "pilot killed", "client and pilot killed", "rank killed", "everything killed", "tasks canceled"
    )  # fmt: skip
    longest_pause = 2.5

    def __init__(self, directory: Path) -> None:
        self.work, self.truth = directory / "work", directory / "truth"
        self.work.mkdir()
        self.truth.mkdir()
        self.log = self.truth / "log"
        """What the tasks themselves say about their starts and ends."""
        self.log.touch()
        self.output = directory / "clients.log"
        self.resource: dict[str, Any] = {"resource": "local.localhost", "cpus": 4}
        self.task_fields: dict[str, Any] = {}
        self._on_login_host: tuple[str | Path, ...] = ()

    def workflow(self, task: dict[str, Any], tasks: int) -> dict[str, Any]:
        """Returns a workflow with so many copies of a task."""
        stage = {"tasks": [task | self.task_fields | {"sweep": {"t": list(range(5))}}]}
        pipelines = [{"sweep": {"p": list(range(tasks // 10))}, "stages": [stage, stage]}]
        return {"resource": self.resource, "max_allocations": 3, "pipelines": pipelines}

    def wants_client(self, dice: random.Random) -> bool:
        """Returns whether a client that has ended is to be started again now."""
        return True

    def start(self, *arguments: str) -> subprocess.Popen[bytes]:
        """Starts a command of Ensemble where the user would."""
        with self.output.open("ab") as output:
            argv = (*self._on_login_host, *ENSEMBLE, *arguments)
            return subprocess.Popen(argv, cwd=self.work, stdout=output, stderr=output)

    def inflict(self, fault: str, client: subprocess.Popen[bytes], dice: random.Random) -> bool:
        """Returns False if there was nothing for the fault to hit at this moment."""
        if fault == "tasks canceled":
            latest = {line.split()[1] for line in self.log.read_text().splitlines()[-1:]}
            return any(self.start("cancel", "last", uid).wait() == 0 for uid in latest)
        chosen, ranks = [], []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                words = process.cmdline()
                if "ENSEMBLE_RANK" in process.environ() or any(word.endswith(".rank.sh") for word in words):
                    if words[-1:] != ["600"]:
                        ranks.append(process)
                elif fault == "everything killed" or ("pilot" in fault and "pilot" in words):
                    chosen.append(process)
        if fault == "rank killed" and ranks:
            chosen.append(dice.choice(ranks))
        if (fault == "everything killed" or "client" in fault) and client.poll() is None:
            chosen.append(psutil.Process(client.pid))
        for process in chosen:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        return bool(chosen)

    def processes(self) -> list[psutil.Process]:
        """Returns the live processes of the run's jobs."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                texts = [*process.cmdline(), process.environ().get("ENSEMBLE_SHARED", "")]
                if any(text.endswith("/pilot/preload.py") for text in texts):
                    texts.append(process.cwd() + "/")  # It was started before its session had a name.
                is_ours = any(f"{self.work}/sessions/" in text for text in texts)
                if is_ours and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def jobs(self) -> list[str]:
        """Returns the jobs that a batch system still has."""
        return []

    def repair(self) -> None:
        """Does what a site's staff would do after a fault."""


class Bed(Place):
    """Stands for four Slurm nodes and a login host, each with its own cache of the session's files."""

    faults = (*Place.faults, "job canceled", "job canceled", "node crashed", "node crashed")
    longest_pause = 6
    features = "pids,cgroups"
    """Without cgroups, Slurm loses sight of a task once all of Ensemble's processes on its node are killed."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self._bed = directory / "bed"
        (self.work / "bed.yaml").write_text("extends: generic.slurm\nbatch: {poll_seconds: 3}\n")
        self.resource = {"resource": "bed.yaml", "nodes": 2, "walltime": 60}
        self.task_fields = {"cores_per_rank": 4}
        self._on_login_host = (SLURM_TESTBED, "login", self._bed)
        os.environ.update(
            TESTBED_WITH=self.features,
            TESTBED_CACHED=str(self.work),
            TESTBED_CACHE_DATA="yes",
            ENSEMBLE_NODE_TIMEOUT="10",
        )
        start_slurm(self._bed, 4)

    def inflict(self, fault: str, client: subprocess.Popen[bytes], dice: random.Random) -> bool:
        if fault == "job canceled":
            if jobs := output_of("squeue", "-h", "-t", "PENDING,RUNNING", "-o", "%i").split():
                output_of("scancel", *jobs)
            return bool(jobs)
        if fault == "node crashed":
            if busy := self._nodes("allocated"):
                output_of(SLURM_TESTBED, "crash", self._bed, dice.choice(busy))
            return bool(busy)
        return super().inflict(fault, client, dice)

    def jobs(self) -> list[str]:
        return output_of("squeue", "-h", "-t", "PENDING,RUNNING", "-o", "%i").split()

    def repair(self) -> None:
        for node in self._nodes("down"):
            output_of(SLURM_TESTBED, "reboot", self._bed, node)

    def _nodes(self, state: str) -> list[str]:
        return output_of("sinfo", "-hN", "-t", state, "-o", "%N").split()


class BedWithPools(Bed):
    """Stands for that bed with partitions, where several jobs of two pools run at once, often with no client."""

    faults = (
        "client killed", "client killed", "rank killed", "everything killed", "tasks canceled", "coordinator killed",
        "coordinator killed", "one pilot killed", "one job canceled", "one job canceled", "node crashed",
        "coordinator's node crashed", "job preempted", "job preempted",
    )  # fmt: skip
    longest_pause = 8
    features = "pids,cgroups,partitions"

    def __init__(self, directory: Path) -> None:
        os.environ.update(TESTBED_GRACE_SECONDS="3", TESTBED_KILL_SECONDS="5")
        super().__init__(directory)

    def workflow(self, task: dict[str, Any], tasks: int) -> dict[str, Any]:
        """Returns groups of twenty tasks: ten, nine that each follow one of those, and one that gathers the nine."""
        task, groups = task | {"cores_per_rank": 8}, list(range(tasks // 20))
        first, second = {"g": groups, "t": list(range(10))}, {"g": groups, "t": list(range(9))}
        return {
            "resource": {"resource": "bed.yaml", "walltime": 60, "nodes": 1, "max_jobs": 2},
            "pools": {"sure": {"queue": "gpu"}, "cheap": {"queue": "preempt", "nodes": 2, "min_nodes": 1}},
            "max_node_hours": 1000,
            "tasks": [
                task | {"name": "a-{{g}}-{{t}}", "sweep": first},
                task | {"name": "b-{{g}}-{{t}}", "sweep": second, "after": ["a-{{g}}-{{t}}"]},
                task | {"name": "c-{{g}}", "sweep": {"g": groups}, "after": ["b-{{g}}-*"], "pool": "sure"},
            ],
        }

    def wants_client(self, dice: random.Random) -> bool:
        return not self.jobs() or dice.random() < 0.15

    def inflict(self, fault: str, client: subprocess.Popen[bytes], dice: random.Random) -> bool:
        if fault in Bed.faults:
            return super().inflict(fault, client, dice)
        if not (jobs := self._jobs_to_hit(fault)):
            return False
        job = dice.choice(jobs)
        if fault == "one job canceled":
            output_of("scancel", str(job.id))
        elif fault == "job preempted":
            node = dice.choice(job.nodes)
            queue = "gpu" if node in output_of("sinfo", "-hN", "-p", "gpu", "-o", "%N").split() else "cpu"
            output_of(
                "sbatch",
                "-J",
                _INTRUDER,
                "-p",
                queue,
                "-w",
                node,
                "--exclusive",
                "-o",
                os.devnull,
                "--wrap",
                "true",
            )
        elif "crashed" in fault:
            output_of(SLURM_TESTBED, "crash", self._bed, job.host)
        else:
            return self._kill_pilot(job)
        return True

    def jobs(self) -> list[str]:
        listed = output_of("squeue", "-h", "-t", "PENDING,RUNNING", "-o", "%i %j").splitlines()
        return [line.split()[0] for line in listed if not line.endswith(_INTRUDER)]

    def _jobs_to_hit(self, fault: str) -> list[Job]:
        if (settings := next(self.work.glob("sessions/*/session.json"), None)) is None:
            return []
        state, running = JournalReader(settings.parent).replay(), self.jobs()
        jobs = [job for job in state.live_jobs if job.takes_work and job.id in running]
        if "coordinator" in fault:
            return [job for job in jobs if state.role and job.number == state.role.job]
        return [job for job in jobs if fault != "job preempted" or job.pool == "cheap"]

    def _kill_pilot(self, job: Job) -> bool:
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                if "pilot" in (words := process.cmdline()) and words[-1] == str(job.number):
                    process.kill()
                    return True
        return False
