"""Sessions on disk whose journals the real core writes, while the tasks and the clock are only played."""

import math
import time
from pathlib import Path

import msgspec

from ensemble.batch import local
from ensemble.coordinator.core.policy import Policy
from ensemble.journal import records
from ensemble.journal.jobs import job_directory
from ensemble.journal.segments import Position
from ensemble.journal.state import SessionState
from ensemble.journal.writer import JournalWriter
from ensemble.model.cause import Cause
from ensemble.model.job import JobHandle, JobRequest
from ensemble.pilot.core import events
from ensemble.scheduler.rules import Rules
from ensemble.session.config import Config
from ensemble.session.directory import Session
from ensemble.views.observer import Observer
from launch_methods.base import Settings
from tests.support.simulator.driver import CoreDriver
from tests.support.simulator.specs import node
from tests.support.simulator.timeline import Timeline
from tests.support.simulator.workers import Fate, Workers


class Simulation:
    """`fate(task)` says how each attempt goes. The session counts as live while this process is."""

    def __init__(
        self,
        pipelines,
        fate=lambda task: Fate(),
        name="played",
        began=None,
        home="sessions",
        handle=None,
        groups=None,
        **config,
    ):
        self.began = time.time() - 100_000 if began is None else began
        self._timeline = Timeline(self.began)
        self.session, self._fate = Session(Path(home, name).absolute()), fate
        self.session.shared.mkdir(parents=True)
        self.session.inbox.mkdir()
        settings = {
            "resource": "played.machine",
            "topology": None,
            "share_cores": False,
            "on_failure": "continue",
        }
        settings |= {"job": JobRequest("local", name, 2), "launch": Settings("srun")} | config
        self._config = Config(records.FORMAT, name, self.now, origin="/", **settings)
        self.session.config_file.write_bytes(msgspec.json.encode(self._config))
        self.state, self._handle, self._unwritten = SessionState(), handle, []
        self._writer = JournalWriter(self.session.directory, Position(), None)
        self.record(records.SessionOpened(self.now, records.FORMAT))
        if groups:
            self.record(records.GroupsDefined(self.now, groups))
        self.record(*(records.PipelineAdded(self.now, each) for each in pipelines))
        self.submit()

    @property
    def now(self):
        return self._timeline.now

    @now.setter
    def now(self, time):
        self._timeline.now = time

    def start(self, nodes=2, topology=None, rules=None, start_up=0, walltime=None, queue=0):
        """`nodes` is a number, or names with their topologies."""
        self.now += queue
        self.record(records.PilotStarted(self.now, "head", walltime and self.now + walltime))
        self._timeline = Timeline(self.now)  # Nothing of an earlier job is still to happen.
        self.workers, policy = Workers(self._timeline, self._play), Policy(self._config.on_failure)
        policy = policy._replace(
            max_allocations=self._config.max_allocations, max_failures=self._config.max_failures
        )
        self._driver = CoreDriver(self.state, policy, self._unwritten.extend, self.workers.perform)
        self.core = self._driver.core
        self.now += start_up
        if isinstance(nodes, int):
            nodes = dict.fromkeys((f"n{i}" for i in range(nodes)), topology or node())
        return self.tell(events.NodesJoined(nodes, rules or Rules())) if nodes else self

    def run(self, seconds=None):
        """For so long, or to the end."""
        timeline, until = self._timeline, math.inf if seconds is None else self.now + seconds
        while not self.core.has_ended:
            timer = self.core.next_timer
            due = min(timeline.next_time, math.inf if timer is None else timer)
            if due > until or due == math.inf:
                self.now = self.now if seconds is None else until
                break
            timeline.run_until(due)
            self._driver.step(self.now, self.workers.take_news())
        return self._write()

    def tell(self, *news):
        self._driver.step(self.now, [*self.workers.take_news(), *news])
        return self._write()

    def stop(self, kind="walltime"):
        return self.tell(events.StopRequested(Cause(kind, f"the job was stopped: {kind}"))).run()

    def resume(self, after=0, retry_failed=False):
        self.now += after
        self.record(records.SessionResumed(self.now, retry_failed))
        return self.submit()

    def record(self, *news):
        for record in news:
            self.state.apply(record)
        self._unwritten += news
        return self._write()

    def named(self, name):
        return next(each for each in self.state.tasks.values() if name in (each.spec.name, each.path))

    @property
    def job_files(self):
        return self.session.job_files(self.state.job.directory)

    @property
    def position(self):
        return self._writer.position

    def observer(self):
        return Observer(self.session)

    def submit(self):
        number = len(self.state.jobs) + 1
        handle = self._handle or JobHandle("local", local.own_id(), self._config.job.nodes)
        (self.session.directory / job_directory(number)).mkdir(parents=True)
        return self.record(
            records.JobRequested(self.now, number, job_directory(number)),
            records.JobSubmitted(self.now, handle),
        )

    def _play(self, task):
        fate = self._fate(task)
        if fate.stderr:
            path = Path(task.stderr(str(self.session.shared)))
            path.parent.mkdir(exist_ok=True)
            path.write_text(fate.stderr)
        return fate

    def _write(self):
        self._writer.append(self._unwritten)
        self._writer.commit()
        self._unwritten.clear()
        return self
