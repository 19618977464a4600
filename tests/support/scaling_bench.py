"""Puts the real coordinator's core on a batch system and pilots that are only played, to watch it scale."""

from collections import defaultdict
from dataclasses import dataclass, field

from ensemble.coordinator.core.decisions import CoordinatorCore
from ensemble.coordinator.core.policy import Policy
from ensemble.journal import records
from ensemble.journal.pools import JobSettings, Pool, Pools
from ensemble.journal.reports import Report
from ensemble.journal.state import SessionState
from ensemble.model.attempt import AttemptEnd
from ensemble.model.cause import Cause
from ensemble.model.job import JobHandle, JobRequest, closing_seconds
from ensemble.model.states import DONE, FAILED, WAITING
from ensemble.readiness import timing
from ensemble.scheduler.queue import Scheduler
from ensemble.scheduler.rules import Rules
from launch_methods.base import Settings
from tests.support.simulator import specs

NODE = specs.node()
_OF_THE_POOL = "least_nodes", "max_jobs", "shrink", "node_share"


def pool(name="", nodes=1, minutes=60, node=NODE, **fields):
    """Returns a pool. The `fields` are its own, or its `JobRequest`'s."""
    own = {key: fields.pop(key) for key in _OF_THE_POOL if key in fields}
    request = JobRequest("slurm", "test", nodes, minutes, **fields)
    return Pool(name, JobSettings(request, Settings("srun"), node, False), node, Rules(), **own)


@dataclass
class _Pilot:
    scheduler: Scheduler
    began: float
    deadline: float
    nodes: set[str]
    waiting: dict = field(default_factory=dict)
    running: dict = field(default_factory=dict)
    """The end and the nodes of each task."""


class Bench:
    """A test starts and ends jobs by their numbers, or sets `queue_seconds` to have them start by themselves.

    A task runs for its `seconds`, by name; or else for its `duration`; or else for 100 s.
    """

    def __init__(self, pipelines, *pools, groups=None, policy=Policy(), queue_seconds=None, **limits):  # noqa: B008
        first = [records.PoolsDefined(0, Pools(pools, **limits)), records.GroupsDefined(0, groups or {})]
        self.state = SessionState([*first, *(records.PipelineAdded(0, each) for each in pipelines)])
        self.policy, self.queue_seconds = policy, queue_seconds
        self.now, self.records = 0.0, []
        self.seconds, self.failing = {}, set()
        self.refusal = lambda job: ""
        self.node_hours = 0.0
        """What the site has billed."""
        self._pilots, self._reports, self._ends = {}, defaultdict(list), {}
        self.hand_over()

    def hand_over(self):
        """Replaces the core with one that knows only the state."""
        self.core = CoordinatorCore(self.state, self.policy, "/session")

    @property
    def jobs(self):
        return self.state.jobs

    def sizes(self):
        return [(job.pool, job.size.nodes) for job in self.jobs]

    def closings(self):
        return {job.number: job.closing.why for job in self.jobs if job.closing}

    def hold(self, name=""):
        return self.state.holds[name].kind

    def start(self, number, nodes=None, minutes=None, node=None, setup=0):
        job = self.jobs[number - 1]
        node, left = node or job.settings.topology, 60 * (minutes or job.size.minutes) - setup
        names = tuple(f"n{i}" for i in range(nodes or job.size.nodes))
        deadline = self.now + left - closing_seconds(left)
        self._pilots[number] = _Pilot(
            Scheduler(dict.fromkeys(names, node), Rules()), self.now - setup, deadline, set(names)
        )
        self._reports[number] += [
            records.PilotStarted(self.now, "head", deadline, job=number),
            records.NodesReady(self.now, names, ((node, tuple(range(len(names)))),), Rules(), job=number),
        ]
        return self

    def end(self, number, kind=None, refusal=""):
        cause = kind and Cause(kind, f"it met with {kind}")
        self._ends[number] = records.JobEnded(self.now, cause, refusal, job=number)
        if pilot := self._pilots.pop(number, None):
            self._bill(number, pilot, len(pilot.nodes))
        return self

    def step(self, seconds=0):
        """Lets time pass in one leap, and then all act until nothing more happens."""
        self.now += seconds
        for _ in range(200):
            self._play()
            for number in self._pilots:
                if self._reports.get(number):
                    self._reports[number].append(records.JobHeard(self.now, "", 0, 0, self.now, job=number))
            numbers = sorted({*self._reports, *self._ends})
            reports = [Report(n, self._reports.pop(n, []), self._ends.pop(n, None)) for n in numbers]
            self.records += (new := self.core.step(self.now, reports))
            for record in new:
                self._obey(record)
            if not new:
                return self
        raise AssertionError(f"it never comes to rest: {self.records[-20:]}")

    def run(self, seconds=100_000, tick=10):
        """Takes steps for so long, or until the session has ended."""
        end = self.now + seconds
        self.step()
        while self.state.ended is None and self.now < end:
            self.step(tick)
        return self

    def _obey(self, record):
        if isinstance(record, (records.TasksAssigned, records.TasksRecalled)) and (
            pilot := self._pilots.get(record.job)
        ):
            tasks = [self.state.tasks[uid] for uid in record.uids]
            if isinstance(record, records.TasksRecalled):
                self._give_back(record.job, pilot, [task for task in tasks if task.index in pilot.waiting])
                return
            for task in tasks:
                pilot.waiting[task.index] = task
                pilot.scheduler.submit(task.index, task.spec.shape)

    def _give_back(self, number, pilot, tasks):
        for task in tasks:
            assert task.state == WAITING
            pilot.scheduler.withdraw(task.index)
            del pilot.waiting[task.index]
        if tasks:
            self._reports[number].append(
                records.TasksReturned(self.now, tuple(t.spec.uid for t in tasks), job=number)
            )

    def _play(self):
        for job in self.state.live_jobs:
            if job.number in self._ends:
                continue
            if job.closing:
                self.end(job.number, None if job.number in self._pilots else "canceled")
            elif job.handle is None and (refusal := self.refusal(job)):
                self.end(job.number, "pilot", refusal)
            elif job.handle is None:
                handle = JobHandle("slurm", str(100 + job.number))
                self._reports[job.number].append(records.JobSubmitted(self.now, handle, job=job.number))
            elif pilot := self._pilots.get(job.number):
                self._work(job, pilot)
            elif self.queue_seconds and not (job.size.after and self.jobs[job.size.after - 1].ended is None):
                self.queue_seconds(job) <= self.now - job.submitted and self.start(job.number)

    def _work(self, job, pilot):
        reports = self._reports[job.number]
        for task, (end, _) in list(pilot.running.items()):
            if end <= min(self.now, pilot.deadline):
                del pilot.running[task]
                pilot.scheduler.release(task.index)
                outcome = (
                    (FAILED, AttemptEnd(cause=Cause("exit", "")))
                    if task.spec.name in self.failing
                    else (DONE,)
                )
                reports.append(records.TaskEnded(self.now, task.spec.uid, *outcome))
        if self.now >= pilot.deadline:
            self.end(job.number, "walltime")
            return
        late = [
            task for task in pilot.waiting.values() if timing.too_late_for(task, self.now, pilot.deadline)
        ]
        self._give_back(job.number, pilot, late)
        for index, layout in pilot.scheduler.schedule():
            task = pilot.waiting.pop(index)
            seconds = self.seconds.get(task.spec.name, task.spec.duration or 100)
            pilot.running[task] = self.now + seconds, {name for run in layout.runs for name in run.nodes}
            reports.append(records.TaskStarted(self.now, task.spec.uid, layout, job.number))
        if job.shrinks_to and not pilot.waiting:
            idle = pilot.nodes.difference(*(nodes for _, nodes in pilot.running.values()))
            if released := tuple(sorted(idle)[: max(0, len(pilot.nodes) - job.shrinks_to)]):
                for name in released:
                    pilot.scheduler.remove_node(name)
                pilot.nodes -= set(released)
                self._bill(job.number, pilot, len(released))
                reports.append(records.NodesReleased(self.now, released, job=job.number))

    def _bill(self, number, pilot, nodes):
        size = self.jobs[number - 1].size
        self.node_hours += nodes * size.node_share * min(self.now - pilot.began, 60 * size.minutes) / 3600
