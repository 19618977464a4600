"""Runs a session with pools without I/O: the coordinator's real core, and a real `PooledCore` for each job.

The batch system, the workers and the ways of orders and reports are played. Unlike `world.py` it has no files and
no processes, so it is quick enough for a million tasks.
"""

import math
from collections import deque
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import msgspec

from ensemble.coordinator.core.decisions import CoordinatorCore
from ensemble.coordinator.core.policy import Policy
from ensemble.journal import records
from ensemble.journal.pools import JobSettings, Pool
from ensemble.journal.reports import Report
from ensemble.journal.state import SessionState
from ensemble.model.cause import Cause
from ensemble.model.job import JobHandle, JobRequest, closing_seconds
from ensemble.pilot.core import events
from ensemble.pilot.core.pooled import PooledCore
from ensemble.pilot.link import copies_for_a_job
from ensemble.scheduler.rules import Rules
from launch_methods.base import Settings
from tests.support.simulator.timeline import Timeline
from tests.support.simulator.workers import Fate, Workers

PREEMPTED = Cause("preempted", "the job was preempted")
WALLTIME = Cause("walltime", "the job reached its walltime")
_COMMONEST = records.TaskStarted, records.TaskEnded, records.JobHeard
_NUMBERED = records.TaskStarted, records.JobRecord


def pool(name, node, nodes, minutes=60, min_nodes=0, min_minutes=0, **fields):
    request = JobRequest("slurm", name, nodes, minutes, min_nodes=min_nodes, min_minutes=min_minutes)
    return Pool(name, JobSettings(request, Settings("srun"), node, False), node, Rules(), **fields)


class Grant(NamedTuple):
    """Says what the site does with a job."""

    wait: float = 10
    """The seconds in the queue."""
    nodes: int = 0
    minutes: int = 0
    """For both, 0 is all that it has asked for."""
    setup: float = 2
    """The seconds from its start until its nodes are ready."""
    life: float = math.inf
    cause: Cause = PREEMPTED
    """After `life` seconds it is stopped for this cause."""
    clock: float = 0
    """How far its clock is ahead of the coordinator's."""


class ManyJobs:
    """Holds the session. `grant(job)` is the site, `fate(task)` an attempt's, and `delay()` the time of a message."""

    def __init__(
        self,
        pipelines,
        pools,
        fate=lambda task: Fate(),
        grant=lambda job: Grant(),
        delay=lambda: 0.3,
        step_seconds=0.5,
        policy=None,
        groups=None,
    ):
        self.timeline = Timeline(1000.0)
        self.fate, self.grant, self.delay, self._step_seconds = fate, grant, delay, step_seconds
        opening = [records.PoolsDefined(0, pools), records.GroupsDefined(0, groups or {})]
        self.state = SessionState([*opening, *(records.PipelineAdded(0, each) for each in pipelines)])
        self.jobs = {}
        """Each `PlayedJob` by its number, also once it is over."""
        self.listeners = []
        """Each is called with every record of the session."""
        self.attempt_listeners = []
        """Each is called with every `PlayedAttempt` as it ends, and whether it has been cut off."""
        self._policy, self._told, self._reporting = policy or Policy(), [], {}
        self.hand_over()
        self.timeline.after(0, self._step)

    def hand_over(self):
        """Replaces the coordinator with one that knows only the state."""
        self.core = CoordinatorCore(self.state, self._policy, "/session")

    def tell(self, *news):
        """Keeps requests or other events for the coordinator's next step."""
        self._told += news

    def run(self, seconds=math.inf):
        """Lets so much time pass, or less if the session ends. Returns its state."""
        until = self.timeline.now + seconds
        while self.state.ended is None and self.timeline.next_time <= until:
            self.timeline.run_next()
        return self.state

    def expect_report(self, played):
        self._reporting[played] = None

    def _step(self):
        now = self.timeline.now
        news = [report for played in self._reporting if (report := played.report(now))]
        self._reporting = {played: None for played in self._reporting if played.outbox}
        told, self._told = self._told, []
        for record in self.core.step(now, [*news, *told]):
            for listener in self.listeners:
                listener(record)
            if not isinstance(record, _COMMONEST):
                self._pass_on(record)
        self.timeline.after(self._step_seconds, self._step)

    def _pass_on(self, record):
        match record:
            case records.JobRequested():
                self.jobs[record.number] = PlayedJob(self, self.state.jobs[record.number - 1])
            case records.TasksAssigned():
                copies = copies_for_a_job(self.state, record.uids)
                self.jobs[record.job].order(events.TasksGiven(copies, record.turns, record.ways))
            case records.TasksRecalled() | records.JobClosing() | records.JobShrinking():
                self.jobs[record.job].order(record)
            case records.CancelAccepted() if record.uids:
                for played in self.jobs.values():
                    played.order(record)


class PlayedJob:
    """Plays one job from its submission to its end. `began` and `ended` are when it has held its nodes."""

    def __init__(self, session, job):
        self._session, self._timeline, self.job = session, session.timeline, job
        self.grant = session.grant(job)
        self.nodes = self.grant.nodes or job.size.nodes
        self.began = self.ended = self._core = self._timer = None
        self.outbox = deque()
        """Its batches of records, each after the time from which the coordinator can read it."""
        self._last_order = 0
        self._workers = _JobWorkers(session, self._wake)
        self._is_awake = False
        self._write([records.JobSubmitted(self._now, JobHandle("slurm", str(job.number), job.size.nodes))])
        self._timeline.after(self.grant.wait, self._begin)

    @property
    def _now(self):
        return self._timeline.now + self.grant.clock

    def order(self, order):
        """Sends it an order, which never overtakes an earlier one."""
        self._last_order = max(self._last_order + 1e-6, self._timeline.now + self._session.delay())
        self._timeline.after(self._last_order - self._timeline.now, self._receive, order)

    def report(self, now):
        found = []
        while self.outbox and self.outbox[0][0] <= now:
            found += self.outbox.popleft()[1]
        if not found:
            return None
        end = found.pop() if isinstance(found[-1], records.JobEnded) else None
        if found and self.began is not None:
            found.append(records.JobHeard(now, "played", 0, 0, found[-1].time, job=self.job.number))
        return Report(self.job.number, found, end)

    def _write(self, batch):
        batch = [
            msgspec.structs.replace(each, job=self.job.number) if isinstance(each, _NUMBERED) else each
            for each in batch
        ]
        self.outbox.append((self._timeline.now + self._session.delay(), batch))
        self._session.expect_report(self)

    def _begin(self):
        if self.ended is not None:
            return
        state, job, timeline = self._session.state, self.job, self._timeline
        if job.size.after and self._session.jobs[job.size.after].ended is None:
            timeline.after(self.grant.wait or 1, self._begin)
            return
        self.began, seconds = timeline.now, 60 * (self.grant.minutes or job.size.minutes or math.inf)
        usable = seconds - closing_seconds(seconds)
        own = SessionState(jobs=[*state.jobs[: job.number - 1], replace(deepcopy(job), closing=None)])
        own.apply(
            started := records.PilotStarted(
                self._now, "head", self._now + usable if usable < math.inf else None
            )
        )
        self._write([started])
        self._core, kind = PooledCore(own, Policy(pools=state.pools.pools)), state.pools.named(job.pool)
        nodes = {f"job{job.number}-{number}": kind.node for number in range(self.nodes)}
        timeline.after(
            self.grant.setup, self._workers.post, events.NodesJoined(nodes, kind.rules, next(iter(nodes)))
        )
        timeline.after(usable, self._workers.post, events.StopRequested(WALLTIME))
        timeline.after(self.grant.life, self._workers.post, events.StopRequested(self.grant.cause))

    def _receive(self, order):
        if self.began is not None:
            self._workers.post(order)
        elif isinstance(order, records.JobClosing) and self.ended is None:
            self.ended = self._timeline.now
            self._write([records.JobEnded(self._now, Cause("canceled", "the job was canceled"))])

    def _wake(self):
        if not self._is_awake and self.ended is None:
            self._is_awake = True
            self._timeline.after(0, self._step)

    def _step(self):
        self._is_awake = False
        actions = self._core.step(self._now, self._workers.take_news())
        if written := [action for action in actions if isinstance(action, records.AnyRecord)]:
            self._write(written)
        self._workers.perform([action for action in actions if not isinstance(action, records.AnyRecord)])
        if self._core.has_ended:
            self.ended, self._core = self._timeline.now, None
        elif (due := self._core.next_timer) not in (None, self._timer):
            self._timer = due
            self._timeline.after(max(0, due - self._now) + 1e-6, self._wake)


class _JobWorkers(Workers):
    """Wakes the pilot with each piece of news, and ends staging by itself."""

    def __init__(self, session, wake):
        super().__init__(session.timeline, session.fate)
        self._listeners, self._wake, self._cut_off = session.attempt_listeners, wake, set()

    def post(self, *news):
        super().post(*news)
        self._wake()

    def stop(self, uid):
        if attempt := self.running.get(uid):
            self._cut_off.add(attempt)
        super().stop(uid)

    def prefetch(self, task, node):
        self.post(events.TaskReturned(task.spec.uid))

    def stage(self, task):
        super().stage(task)
        self.timeline.after(1, self.end_staging, task.spec.uid)

    def end(self, attempt, fate, successor=None):
        if self.running.get(attempt.uid) is attempt:
            for listener in self._listeners:
                listener(attempt, attempt in self._cut_off)
            self._cut_off.discard(attempt)
        super().end(attempt, fate, successor)
