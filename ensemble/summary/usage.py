"""Sums up, for each kind of task, how long those that are done took and what they used.

Times are added in whole microseconds, so that a sum does not depend on the order of its terms.
"""

from collections.abc import Sequence

from msgspec import Struct, field

from ensemble.journal.jobs import Job
from ensemble.journal.task_state import TaskState
from ensemble.model.attempt import Usage
from ensemble.scheduler.holding import held_by
from ensemble.scheduler.node import Hardware, hardware_of
from ensemble.summary.kinds import TaskKind

_MICROSECONDS = 1_000_000
# A shorter task is mostly its own start, above all under a launcher.
_SHORTEST_SECONDS = 1.5
_SHORTEST_LAUNCHED_SECONDS = 5
_IDLE_SHARE = 0.4
_CROWDED_SHARE = 1.5


class RunTimes(Struct, array_like=True, gc=False):
    """Sums up the run times of some tasks."""

    tasks: int = 0
    microseconds: int = 0
    longest: float = 0

    @property
    def mean(self) -> float:
        return self.microseconds / _MICROSECONDS / self.tasks

    def add(self, seconds: float) -> None:
        self.tasks += 1
        self.microseconds += round(seconds * _MICROSECONDS)
        self.longest = max(self.longest, seconds)


class Samples(Struct, array_like=True, gc=False):
    """Sums up the measurements of some tasks."""

    tasks: int = 0
    first: int = 0
    """The lowest of their indexes."""
    microseconds: int = 0
    cpu_microseconds: int = 0
    busiest: float = 0
    """The most cores that one of them has kept busy on average."""
    peak_mb: float = 0

    @property
    def seconds(self) -> float:
        return self.microseconds / _MICROSECONDS

    def add(self, index: int, seconds: float, usage: Usage) -> None:
        self.first = min(self.first, index) if self.tasks else index
        self.tasks += 1
        self.microseconds += round(seconds * _MICROSECONDS)
        self.cpu_microseconds += round(usage.cpu_seconds * _MICROSECONDS)
        self.busiest = max(self.busiest, usage.cpu_seconds / seconds)
        self.peak_mb = max(self.peak_mb, usage.peak_mb)


class KindUsage(Struct, array_like=True):
    """Holds the measurements of one kind of task."""

    measured: Samples = field(default_factory=Samples)
    long: int = 0
    """How many ran long enough for their use of cores to mean something. The two below are among these."""
    idle: Samples = field(default_factory=Samples)
    """Those that left most of their cores idle."""
    crowded: Samples = field(default_factory=Samples)
    """Those that used more CPUs than they held."""


class UsageMeter:
    """Adds tasks that are done to `kinds`."""

    def __init__(self, kinds: dict[TaskKind, KindUsage], jobs: Sequence[Job]) -> None:
        self._kinds, self._jobs = kinds, jobs
        self._hardware: dict[int, dict[str, Hardware]] = {}
        """By the job's number, and then by node."""

    def add(self, task: TaskState, kind: TaskKind, seconds: float) -> None:
        usage, job = task.usage, self._jobs[task.job - 1]
        if not (usage and seconds > 0 and job.rules):
            return
        sums = self._kinds.get(kind) or self._kinds.setdefault(kind, KindUsage())
        sums.measured.add(task.index, seconds, usage)
        if seconds < (_SHORTEST_LAUNCHED_SECONDS if job.rules.launches(kind.shape) else _SHORTEST_SECONDS):
            return
        cores, threads = self._held(task, job, job.rules.share_cores)
        sums.long += 1
        if usage.cpu_seconds <= _IDLE_SHARE * cores * seconds:
            sums.idle.add(task.index, seconds, usage)
        if usage.cpu_seconds > _CROWDED_SHARE * threads * seconds:
            sums.crowded.add(task.index, seconds, usage)

    def _held(self, task: TaskState, job: Job, share_cores: bool) -> tuple[float, int]:
        """Returns the cores and the hardware threads that the task has held."""
        if (nodes := self._hardware.get(job.number)) is None:
            nodes = self._hardware[job.number] = {}
            for topology, positions in job.hardware:
                nodes |= dict.fromkeys((job.nodes[position] for position in positions), hardware_of(topology))
        cores, threads = 0.0, 0
        for run in task.layout.runs if task.layout else ():
            for name in run.nodes:
                if hardware := nodes.get(name):
                    held = held_by(task.spec_as_run.shape, run.slots, hardware, share_cores)
                    cores += held.cores
                    threads += held.cpus.bit_count()
        return cores, threads
