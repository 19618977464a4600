"""Plays a batch system with Slurm's habits, and each job's batch script."""

from ensemble.batch.base import (
    FORGOTTEN,
    Allocation,
    BatchError,
    BatchSystem,
    JobRefused,
    JobStatus,
    NodeGrant,
)
from ensemble.exceptions import Refused
from ensemble.model.cause import Cause
from ensemble.model.job import JobHandle
from ensemble.pilot import signals
from ensemble.worker import pilot_watchdog
from tests.support.simulator.pilot import Pilot

_KILL_WAIT = 30
_REMEMBERED_SECONDS = 300
_SIGNAL_CAUSES = {
    "canceled": Cause("canceled", "the job was canceled"),
    "walltime": signals.WALLTIME,
    "preempted": Cause("preempted", "Slurm ended the job, due to preemption"),
    "node_lost": Cause("node_lost", "Slurm ended the job, due to node failure"),
}


def number_in(world, script):
    """Returns the job's number or the successor's name, which is the last word of the pilot's command."""
    word = world.files.find(script).data.splitlines()[-2].split()[-1].decode()
    return int(word) if word.isdecimal() else word


class SimulatedBatchSystem(BatchSystem):
    """Takes, describes and cancels jobs. It may refuse, stay silent, or queue a job and report a failure."""

    name, title, program = "slurm", "Slurm", "sbatch"
    takes_min_nodes = takes_min_minutes = True

    def __init__(self, world):
        self._world = world
        self.jobs = {}
        """By id."""

    def submit(self, request, script, log):
        world = self._world
        world.step("sbatch", is_critical=True)
        if world.faults.happens("refused submission"):
            raise JobRefused("sbatch: error: Invalid account")
        self._enforce_the_rules(request)
        job = self.enqueue(lambda handle: BatchJob(world, handle, number_in(world, script), request), request)
        world.truth.on_submitted(job)
        world.step("submitted", is_critical=True)
        if world.faults.happens("unconfirmed submission"):
            raise Refused("sbatch: error: Socket timed out on send/recv operation")
        return job.handle

    def enqueue(self, make, request):
        """Queues the job that `make` returns for a new handle."""
        handle = JobHandle("slurm", str(len(self.jobs) + 101), request.nodes)
        job = self.jobs[handle.id] = make(handle)
        if (before := self.jobs.get(request.after)) and before.phase != "ended":
            before.successors.append(job)
        else:
            job.release()
        return job

    def status(self, job):
        self._world.step("squeue", job.id)
        status = None if self._world.faults.happens("silent batch system") else self.jobs[job.id].status
        self._world.step("answered", status)
        return status

    def find(self, request):
        self._world.step("squeue", request.mark)
        if self._world.faults.happens("silent batch system"):
            raise BatchError("Socket timed out")
        found = next((job.handle for job in self.live_jobs() if job.request.mark == request.mark), None)
        self._world.step("answered", found)
        return found

    def cancel(self, job):
        self._world.step("scancel", job.id, is_critical=True)
        if self._world.faults.happens("failed scancel"):
            raise BatchError("Socket timed out")
        self.jobs[job.id].stop("canceled")

    def allocation(self, launch_node):
        host = self._world.current_host()
        job = self.jobs[host.enclosing_job().id]
        error = host.time() - self._world.timeline.now
        return Allocation(
            dict.fromkeys(job.nodes, NodeGrant()), job.limit + error, started=job.started + error
        )

    def live_jobs(self):
        return [job for job in self.jobs.values() if job.phase != "ended"]

    def submitted(self):
        """Returns the jobs that the session has submitted, as against those that have joined it."""
        return [job for job in self.jobs.values() if not job.is_own]

    def _enforce_the_rules(self, request):
        world, site = self._world, self._world.site
        if not request.mark or (request.after and request.after not in self.jobs):
            world.fail(f"a job has the mark {request.mark!r}, and comes after {request.after!r}")
        if world.current_host().enclosing_job():
            if not request.submit_from_jobs:
                world.fail("a job submits, though the machine file says that it cannot")
            if site.jobs_lack_sbatch:
                world.faults.note("job without sbatch")
                raise JobRefused("sbatch: No such file or directory")
        if 0 < site.most_jobs <= len(self.live_jobs()) or world.faults.happens("other jobs of the user"):
            world.faults.note("limit on jobs")
            raise JobRefused("sbatch: error: QOSMaxSubmitJobPerUserLimit", is_at_limit=True)


class BatchJob:
    """Is one job, from the queue to the moment at which its last process is gone."""

    is_own = False
    """Whether the user has submitted it, rather than the session."""

    def __init__(self, world, handle, number, request):
        self._world, self._timeline = world, world.timeline
        self.handle, self.number, self.request = handle, number, request
        self.successors = []
        """The jobs that may start only after this one has ended."""
        self.phase, self.ending, self.is_preempted = "queued", None, False
        self.nodes, self.limit, self.pilot = [], None, None
        self.started = self.ended = None

    @property
    def status(self):
        if self.phase == "ended" and self._timeline.now > self.ended + _REMEMBERED_SECONDS:
            return FORGOTTEN
        return JobStatus(self.phase, ending=self.ending if self.phase == "ended" else None)

    def may_run(self, spec):
        return spec.pool in ("", self.request.queue)

    def release(self):
        """Lets the job start after its wait in the queue."""
        self._timeline.after(self._world.random.choice(self._world.site.queue_seconds), self.start)

    def start(self):
        if self.phase != "queued":
            return
        world, request = self._world, self.request
        nodes = world.random.sample(world.compute_nodes, self._granted(request.min_nodes, request.nodes))
        self.phase, self.nodes, self.started = "running", [node.name for node in nodes], self._timeline.now
        self.set_limit(self._timeline.now + 60 * self._granted(request.min_minutes, request.minutes))
        self._run_script(nodes[0])

    def set_limit(self, limit):
        self.limit = limit
        self._timeline.after(limit - self._timeline.now, self._at_the_limit, limit)

    def stop(self, ending):
        """Signals all of the job's processes, and kills those that are still there after a while."""
        if self.ending or self.phase == "ended":
            return
        self.ending = ending
        if self.phase == "queued":
            self._finish()
            return
        self._signal(_SIGNAL_CAUSES[ending])
        self._timeline.after(_KILL_WAIT, self._kill)

    def preempt(self, grace):
        """Ends the job after so many seconds, in which its tasks go on; with 0, without notice."""
        if not grace:
            self.stop("preempted")
        elif not self.is_preempted:
            self._world.faults.note("grace time")
            self.is_preempted = True
            self.set_limit(min(self.limit, self._timeline.now + grace))
            self.pilot.on_notice(_SIGNAL_CAUSES["preempted"])

    def give_up_the_pilot(self):
        """Does what a worker does that has found the pilot silent."""
        if self.phase == "running":
            self._put(pilot_watchdog.LOST, b"")
            self.stop("canceled")

    def _run_script(self, node):
        self.pilot = Pilot(self._world, self, node)
        self.pilot.process.on_exit.append(self._after_the_pilot)

    def _signal(self, cause):
        self.pilot.process.frozen_until = 0 if self.pilot.is_suspended else self.pilot.process.frozen_until
        self.pilot.on_signal(cause)

    def _kill_all(self):
        self.pilot.process.end()

    def _granted(self, least, most):
        return self._world.random.choice([least, most]) if least else most

    def _at_the_limit(self, limit):
        if limit == self.limit and self.phase == "running" and not self.ending:
            self._world.faults.note("killed at the walltime")
            self.stop("preempted" if self.is_preempted else "walltime")

    def _kill(self):
        if self.phase == "running":
            self.phase = "killed"
            self._kill_all()
            self._finish()

    def _after_the_pilot(self):
        random, pilot = self._world.random, self.pilot
        if self.phase == "killed":
            return
        if not pilot.process.has_crashed:
            self._put("exit", b"%d\n" % pilot.exit_status)
            # The job stays in the system while its workers end their tasks.
            self._timeline.after(random.choice([0, 0.1, 6]), self._finish)
        elif (roll := random.random()) < 0.5:
            self._timeline.after(random.uniform(1, 70), self.give_up_the_pilot)
        elif roll < 0.9:
            self._timeline.after(random.uniform(1, 70), self.stop, "node_lost")

    def _finish(self):
        if self.phase != "ended":
            self.phase, self.ended = "ended", self._timeline.now
            if self.pilot:
                self.pilot.workers.end_all()
            self._world.log("job", self.handle.id, "has left the batch system")
            self._world.truth.pools.on_left(self)
            self._world.wake_clients()
            self._world.wake_coordinator()
            for job in self.successors:
                job.release()

    def _put(self, name, data):
        self._world.files.put(
            self._world.directory / f"jobs/{self.number}/{name}", data, self.pilot.process.node
        )
