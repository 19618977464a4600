"""Puts a real `Assignment` on a session's state, and lets a test play the jobs that report to it."""

from msgspec.structs import replace

from ensemble.coordinator.core.assignment import Assignment
from ensemble.coordinator.core.step_context import StepContext
from ensemble.journal import records
from ensemble.journal.pools import JobSettings, JobSize, Pool, Pools
from ensemble.journal.state import SessionState
from ensemble.model.job import JobRequest
from ensemble.model.states import DONE, WAITING
from ensemble.scheduler.rules import Rules
from launch_methods.base import Settings
from launch_methods.layout import Layout
from tests.support.simulator import specs

NODE, RULES = specs.node(), Rules()
SETTINGS = JobSettings(JobRequest("slurm", "test", 1), Settings("srun"), None, False)


def with_priority(task, priority):
    return replace(task, shape=replace(task.shape, priority=priority))


class Bench:
    """Tasks are known by their names, and jobs by their `Job`. The pools are "", "a" and "b"."""

    def __init__(self):
        pools = Pools(tuple(Pool(name, SETTINGS, NODE, RULES) for name in ("", "a", "b")))
        self.state = SessionState([records.PoolsDefined(0, pools)])
        self.context = StepContext(self.state)
        self.assignment = Assignment(self.context)
        self.tasks = {}
        self.recalled = {}
        """The names that the last step has recalled, by the job's number."""

    def job(self, nodes=1, node=NODE, pool="", seconds=None, clock=0, rules=RULES, joined=False):
        """Starts a job, whose clock is so far ahead."""
        number, time = len(self.state.jobs) + 1, self.context.now + clock
        own = SETTINGS if joined else None
        self.state.apply(records.JobRequested(time, number, "", None, "", pool, JobSize(nodes), own))
        job = self.state.jobs[-1]
        self.report(job, records.PilotStarted(time, "head", seconds and time + seconds, job=number))
        names, hardware = tuple(f"n{i}" for i in range(nodes)), ((node, tuple(range(nodes))),)
        self.report(job, records.NodesReady(time, names, hardware, rules, job=number))
        return job

    def add(self, *tasks, way=0):
        [pipeline] = specs.bag(*tasks)
        self.state.apply(records.PipelineAdded(0, pipeline))
        self.state.apply(records.StageOpened(0, pipeline.uid))
        for spec in tasks:
            task = self.tasks[spec.name] = self.state.tasks[spec.uid]
            self.assignment.add(task, way)

    def many(self, prefix, count, **fields):
        self.add(*(specs.task(f"{prefix}{number}", **fields) for number in range(count)))

    def report(self, job, record):
        self.state.apply(record)
        self.assignment.note(record, job)
        self.state.apply(records.JobHeard(self.context.now, "", 0, 0, record.time, job=job.number))

    def holder(self, name):
        return self.state.jobs[self.tasks[name].holder - 1]

    def start(self, *names):
        for name in names:
            job, uid = self.holder(name), self.tasks[name].spec.uid
            self.report(job, records.TaskStarted(self.context.now, uid, Layout(()), job.number))

    def end(self, *names):
        for name in names:
            self.report(
                self.holder(name), records.TaskEnded(self.context.now, self.tasks[name].spec.uid, DONE)
            )

    def give_back(self, *names, unfit=False, time=None):
        job, uids = self.holder(names[0]), tuple(self.tasks[name].spec.uid for name in names)
        self.report(job, records.TasksReturned(time or self.context.now, uids, unfit=unfit, job=job.number))
        for name in names:
            self.assignment.add(self.tasks[name], 0)

    def hand_over(self):
        """Replaces the assignment with one that knows only the state."""
        now, self.context = self.context.now, StepContext(self.state)
        self.assignment = Assignment(self.context)
        self.context.now = now
        for task in self.state.tasks.values():
            if task.state == WAITING and not task.holder:
                self.assignment.add(task, 0)

    def step(self, seconds=0):
        """Lets time pass, and returns the names that each job gets then, by its number."""
        self.context.now += seconds
        self.context.actions = []
        self.context.fire_timers()
        self.assignment.assign()
        found = {records.TasksAssigned: {}, records.TasksRecalled: {}}
        for record in self.context.actions:
            found[type(record)][record.job] = [self.state.tasks[uid].spec.name for uid in record.uids]
        self.recalled = found[records.TasksRecalled]
        return found[records.TasksAssigned]

    def run(self, seconds=0):
        """Takes a step, and starts all that it assigns."""
        given = self.step(seconds)
        self.start(*(name for names in given.values() for name in names))
        return given
