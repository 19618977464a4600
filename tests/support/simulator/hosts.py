"""Plays the computers, and gives each process the `Host` through which the product's code reaches the world."""

from dataclasses import dataclass, field

from greenlet import getcurrent

from ensemble.batch.base import BatchError, BatchSystem, JobStatus
from ensemble.model.cause import Cause
from ensemble.session.host import Host
from tests.support.simulator.file_system import SimulatedDisk


@dataclass(eq=False)
class Node:
    """Is one computer, whose clock is ahead by `clock_error` seconds."""

    name: str
    clock_error: float = 0
    cache: dict = field(default_factory=dict)
    """What it has seen of each path, and until when it will believe that."""


class SimulatedHost(Host):
    """Is the world as one process sees it. `job` is the batch job that the process is part of."""

    def __init__(self, world, process, job=None):
        self._world, self._timeline, self.process, self._job = world, world.timeline, process, job
        self._first_error = process.node.clock_error
        self.disk = SimulatedDisk(world, process)
        self.systems = {"slurm": world.batch_system, "local": _Processes(world, process.node)}

    def name(self):
        return self.process.node.name

    def time(self):
        # A pilot's clock does not follow when its node's is set.
        return self._timeline.now + (self._first_error if self._job else self.process.node.clock_error)

    def monotonic(self):
        return self._timeline.now - self._world.began

    def sleep(self, seconds):
        getcurrent().sleep(seconds)

    def wait(self, stop, seconds):
        if not stop.is_set():
            self.sleep(seconds)
        return stop.is_set()

    def process_id(self):
        return self.process.id

    def enclosing_job(self):
        return self._job

    def start_here(self, script, log):
        self._world.step("start", script, is_critical=True)
        return self._world.batch_system.jobs[self._job.id].start_pilot(script)


class _Processes(BatchSystem):
    """Answers as the `local` system does: only about the processes of its own node."""

    def __init__(self, world, node):
        self._world, self._node = world, node

    def status(self, job):
        self._world.step("ask about", job.id)
        if job.id.partition(":")[0] != self._node.name:
            return None
        return JobStatus("running" if any(each.id == job.id for each in self._world.processes) else "ended")

    def cancel(self, job):
        if self.status(job) is None:
            raise BatchError("the pilot runs on another host")
        for each in self._world.batch_system.live_jobs():
            if each.pilot and each.pilot.process.id == job.id and each.pilot.process.is_alive:
                each.pilot.on_signal(Cause("canceled", "the pilot got SIGTERM"))
