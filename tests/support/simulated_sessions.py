"""Sessions on disk whose journals the real core writes, while the tasks and the clock are only played."""

import heapq
import time
from itertools import count
from pathlib import Path
from typing import NamedTuple

import msgspec

from ensemble.batch import local
from ensemble.journal import records
from ensemble.journal.records import Record
from ensemble.journal.segments import Position
from ensemble.journal.state import SessionState
from ensemble.journal.writer import JournalWriter
from ensemble.model.attempt import AttemptEnd, Usage
from ensemble.model.cause import Cause
from ensemble.model.job import JobHandle, JobRequest
from ensemble.model.shape import WHOLE_GPU, RankShape, Shape
from ensemble.model.task import PipelineSpec, StageSpec, TaskSpec
from ensemble.pilot.core import events
from ensemble.pilot.core.decisions import PilotCore
from ensemble.pilot.core.policy import Policy
from ensemble.scheduler.rules import Rules
from ensemble.session.config import Config
from ensemble.session.directory import Session, job_directory
from ensemble.views.observer import Observer
from launch_methods.base import Settings
from launch_methods.recipe import Program, Recipe
from resource_configs.topology import Topology, regular_cores, spread_gpus

FAILURE = Cause("exit", "it exited with code 1")
_uids = count()


def node(cores=4, gpus=0, threads=1, memory_mb=0):
    made = regular_cores(1, cores, threads)
    return Topology(made, spread_gpus(gpus, made), memory_mb=memory_mb)


def task(name, ranks=1, cores=1, gpus=0, memory_mb=0, command="./solver", ranks_per_node=0, **fields):
    rank = RankShape(ranks, cores=cores, gpus=round(gpus * WHOLE_GPU), memory_mb=memory_mb)
    return TaskSpec(
        f"task.{next(_uids):06}", Shape((rank,), ranks_per_node), Recipe((Program(command),)), name, **fields
    )


def stage(name, *tasks, callback=False):
    return StageSpec(f"stage.{next(_uids):06}", tasks, name, callback)


def pipeline(name, *stages):
    return PipelineSpec(f"pipeline.{next(_uids):06}", stages, name)


def bag(*tasks):
    return [pipeline("p", stage("s", *tasks))]


class Fate(NamedTuple):
    seconds: float = 10
    cause: Cause | None = None
    usage: Usage | None = None
    stderr: str = ""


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
        **config,
    ):
        self.now = self.began = time.time() - 100_000 if began is None else began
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
        self._exits, self._numbers, self._running = [], count(), {}
        self.record(records.SessionOpened(self.now, records.FORMAT))
        self.record(*(records.PipelineAdded(self.now, each) for each in pipelines))
        self._submit()

    def start(self, nodes=2, topology=None, rules=None, start_up=0, walltime=None, queue=0):
        """`nodes` is a number, or names with their topologies."""
        self.now += queue
        self.record(records.PilotStarted(self.now, "head", walltime and self.now + walltime))
        self._core = PilotCore(self.state, Policy(self._config.on_failure))
        self.now += start_up
        if isinstance(nodes, int):
            nodes = dict.fromkeys((f"n{i}" for i in range(nodes)), topology or node())
        return self.tell(events.NodesJoined(nodes, rules or Rules())) if nodes else self

    def run(self, seconds=None):
        """For so long, or to the end."""
        until = float("inf") if seconds is None else self.now + seconds
        while not self._core.has_ended:
            timer = self._core.next_timer
            due = min(
                self._exits[0][0] if self._exits else float("inf"), float("inf") if timer is None else timer
            )
            if due > until or due == float("inf"):
                self.now = self.now if seconds is None else until
                break
            self.now, news = max(self.now, due), []
            while self._exits and self._exits[0][0] <= self.now:
                _, number, exited = heapq.heappop(self._exits)
                if self._running.get(exited.uid) == number:
                    del self._running[exited.uid]
                    news.append(exited)
            self._step(news)
        return self._write()

    def tell(self, *news):
        self._step(news)
        return self._write()

    def stop(self, kind="walltime"):
        return self.tell(events.StopRequested(Cause(kind, f"the job was stopped: {kind}"))).run()

    def resume(self, after=0, retry_failed=False):
        self.now += after
        self._exits.clear()
        self.record(records.SessionResumed(self.now, retry_failed))
        return self._submit()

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

    def _submit(self):
        number = len(self.state.jobs) + 1
        handle = self._handle or JobHandle("local", local.own_id(), self._config.job.nodes)
        (self.session.directory / job_directory(number)).mkdir(parents=True)
        return self.record(
            records.JobRequested(self.now, number, job_directory(number)),
            records.JobSubmitted(self.now, handle),
        )

    def _step(self, news):
        for action in self._core.step(self.now, news):
            if isinstance(action, Record):
                self._unwritten.append(action)
            elif isinstance(action, events.StartTask):
                self._exit(action.task, self._fate(action.task))
            elif isinstance(action, events.StopTask):
                self._exit(self.state.tasks[action.uid], Fate(0, Cause("signal", "it got SIGTERM")))

    def _exit(self, task, fate):
        uid = task.spec.uid
        self._running[uid] = number = next(self._numbers)
        exited = events.TaskExited(uid, AttemptEnd(1 if fate.cause else 0, fate.cause, fate.usage))
        heapq.heappush(self._exits, (self.now + fate.seconds, number, exited))
        if fate.stderr:
            path = Path(task.stderr(str(self.session.shared)))
            path.parent.mkdir(exist_ok=True)
            path.write_text(fate.stderr)

    def _write(self):
        self._writer.append(self._unwritten)
        self._writer.commit()
        self._unwritten.clear()
        return self
