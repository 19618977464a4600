"""Sessions with pools whose journals are written record by record, so that a test can show the views any moment."""

from pathlib import Path

import msgspec

from ensemble.batch.base import JobStatus
from ensemble.journal import records
from ensemble.journal.jobs import job_directory
from ensemble.journal.pools import JobSettings, JobSize, Pool, Pools
from ensemble.journal.segments import Position
from ensemble.journal.state import SessionState
from ensemble.journal.writer import JournalWriter
from ensemble.model.cause import Cause
from ensemble.model.job import JobHandle, JobRequest
from ensemble.scheduler.rules import Rules
from ensemble.session.config import Config
from ensemble.session.directory import Session
from ensemble.session.host import Host
from ensemble.views.observer import Observer
from launch_methods.base import Settings
from launch_methods.layout import Layout, Slot
from tests.support import journals
from tests.support.simulator.specs import bag, node, task

PREEMPTED = Cause("preempted", "the batch job was preempted")


def pool(name, topology, max_jobs=4):
    request = JobRequest("slurm", "played", 8, 60, queue=f"{name}-queue")
    return Pool(
        name, JobSettings(request, Settings("srun"), topology, False), topology, Rules(), max_jobs=max_jobs
    )


class _Host(Host):
    """Has the session's clock, and a Slurm that says what `words` has, or else what the journal does."""

    def __init__(self, played):
        self._played, self.systems = played, {**Host.systems, "slurm": self}

    def time(self):
        return self._played.now

    def status(self, handle):
        job = next(each for each in self._played.state.jobs if each.handle == handle)
        phase = "ended" if job.ended else "running" if job.started else "queued"
        return self._played.words.get(job.number, JobStatus(phase))

    def ending_in(self, log, job):
        return None


class PooledRecords:
    """Has the pools `sim`, with nodes of 4 cores and 2 GPUs, and `post`, with 4 cores. Job N has the id 100 + N."""

    def __init__(self, pipelines, max_node_hours=0):
        self.now, self.words, self.state = 1e9, {}, SessionState()
        self.session = Session(Path("sessions/played").absolute(), _Host(self))
        self.session.shared.mkdir(parents=True)
        pools = Pools((pool("sim", node(4, gpus=2)), pool("post", node(4))), max_node_hours=max_node_hours)
        first = msgspec.structs.asdict(pools.pools[0].settings)
        config = Config(
            records.FORMAT, "played", self.now, "played.machine", "/", on_failure="continue", **first
        )
        self.session.config_file.write_bytes(msgspec.json.encode(config))
        self._writer = JournalWriter(self.session.directory, Position(), None, journals.UnsyncedDisk())
        self.history = []
        self.add(records.SessionOpened, records.FORMAT).add(records.PoolsDefined, pools)
        for each in pipelines:
            self.add(records.PipelineAdded, each).add(records.StageOpened, each.uid)
        self._by_name = {task.spec.name: task for task in self.state.tasks.values()}

    def add(self, kind, *fields, **named):
        record = kind(self.now, *fields, **named)
        self.state.apply(record)
        self.history.append(record)
        self._writer.append([record])
        self._writer.commit()
        return self

    def wait(self, seconds):
        self.now += seconds
        return self

    def uid(self, name):
        return self._by_name[name].spec.uid

    def observer(self, from_summary=False):
        return Observer(self.session, from_summary)

    def request(self, pool, nodes=1, **size):
        """Returns the number of the new job, as do `submit` and `start`."""
        number = len(self.state.jobs) + 1
        (self.session.directory / job_directory(number)).mkdir(parents=True)
        self.add(
            records.JobRequested, number, job_directory(number), pool=pool, size=JobSize(nodes, 60, **size)
        )
        return number

    def submit(self, pool, nodes=1, **size):
        job = self.request(pool, nodes, **size)
        self.add(records.JobSubmitted, JobHandle("slurm", str(100 + job), nodes), job=job)
        return job

    def start(self, pool, *nodes, topology=None, **size):
        job = self.submit(pool, len(nodes), **size)
        hardware = ((topology or self.state.pools.named(pool).node, tuple(range(len(nodes)))),)
        self.add(records.PilotStarted, nodes[0], self.now + 3600, job=job)
        self.add(records.NodesReady, nodes, hardware, Rules(), job=job)
        return job

    def assign(self, job, *names):
        return self.add(records.TasksAssigned, tuple(map(self.uid, names)), job=job)

    def run(self, job, name, node, cpus, gpus=()):
        if not self._by_name[name].holder:
            self.assign(job, name)
        layout = Layout.from_nodes([(node, (Slot(tuple(cpus), tuple(gpus)),))])
        return self.add(records.TaskStarted, self.uid(name), layout, job)

    def finish(self, *names):
        for name in names:
            self.add(records.TaskEnded, self.uid(name), "DONE")
        return self

    def end(self, job, cause=None):
        """Ends a job for this cause, or else as idle."""
        if held := tuple(uid for uid, task in self.state.tasks.items() if task.holder == job):
            self.add(records.TasksReturned, held, cause, job=job)
        if cause is None:
            self.add(records.JobClosing, "idle", job=job)
        return self.add(records.JobEnded, cause, job=job)

    def turn_away(self, pool):
        job = self.request(pool)
        return self.add(records.JobEnded, Cause("pilot", "QOSMaxSubmitJobPerUserLimit"), "limit", job=job)


def overlapping_jobs():
    """Returns a session that has ended after three jobs, of which two have overlapped and shared the node n1.

    The first has n0 for 360 s, and n1 for 180 s. The second has half of n1 from 180 s until it is preempted at 540 s.
    After a gap, the third has n2 for 360 s, and runs `fit` again.
    """
    played = PooledRecords(bag(task("md", gpus=2, pool="sim"), task("fit", cores=2, pool="post")))
    first = played.start("sim", "n0", "n1")
    played.run(first, "md", "n0", [0], [0, 1]).wait(180).add(records.NodesReleased, ("n1",), job=first)
    second = played.turn_away("post").start("post", "n1", topology=node(2), node_share=0.5)
    played.run(second, "fit", "n1", [0, 1]).wait(180).finish("md").end(first)
    played.wait(180).end(second, PREEMPTED).wait(1000)
    third = played.start("post", "n2")
    played.run(third, "fit", "n2", [0, 1]).wait(360).finish("fit").end(third)
    return played.add(records.SessionEnded, "DONE")
