"""Drives the pilot's own core, scheduler, launch rendering and journal with simulated nodes and a simulated clock.

python -m benchmarks.simulated [small] [huge] [pipelines] [mixed] [--json FILE]

Only the workers and their sockets are played. Orders are encoded, and answers decoded, as on a real connection.
Times are this process's CPU time, less that of playing the workers.
"""

import argparse
import asyncio
import gc
import heapq
import json
import math
import random
import resource
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import msgspec
from msgspec.structs import replace

from ensemble.batch import local
from ensemble.coordinator.core.policy import Policy
from ensemble.journal.records import FORMAT, JobSubmitted, PilotStarted, PipelineAdded, SessionOpened
from ensemble.launching import launchers
from ensemble.model.job import JobHandle, JobRequest
from ensemble.model.shape import WHOLE_GPU, RankShape, Shape
from ensemble.model.sweep import Numbers, mark
from ensemble.model.task import PipelineSpec, StageSpec, Sweep, SweptTasks, TaskSpec
from ensemble.pilot import garbage_collection, signals, worker_news
from ensemble.pilot.attempts import Attempts
from ensemble.pilot.core import events
from ensemble.pilot.core.decisions import PilotCore
from ensemble.pilot.job_watch import JobWatch
from ensemble.pilot.journal_keeper import COMMIT_SECONDS, JournalKeeper
from ensemble.pilot.startup import Ready
from ensemble.pilot.worker_connections import HEAD
from ensemble.scheduler.rules import Rules
from ensemble.session import submission
from ensemble.session.config import Config
from ensemble.session.directory import Session
from ensemble.session.ownership import SessionJournal
from ensemble.summary import store
from ensemble.worker import process_tags, protocol
from launch_methods.base import Settings, Site
from launch_methods.recipe import Program, Recipe
from launch_methods.registry import METHODS
from resource_configs.catalog import load_machine
from tests.support.simulator.driver import CoreDriver

FRONTIER, GPUS, PIPELINES = 9408, 8, 100_000
LIMITS = {
    "no cap": (0, False),
    "100 sruns at once": (100, False),
    "100 sruns, and node-local mpirun": (100, True),
}
TICK_SECONDS = 0.1
"""The pilot takes in all that has happened since it last looked."""


def task(number: int, ranks: int) -> TaskSpec:
    shape = Shape((RankShape(ranks, cores=7, gpus=WHOLE_GPU),))
    return TaskSpec(f"task.{number:06d}", shape, Recipe((Program("./solver", ("--case", str(number))),)))


def sweep(size: int) -> SweptTasks:
    """Returns the tasks of one rank as a YAML file's `sweep` gives them."""
    recipe = Recipe((Program("./solver", ("--case", mark(0))),))
    model = replace(task(0, 1), recipe=recipe, name=f"case-{mark(0)}", values=(("case", mark(0)),))
    return SweptTasks((Sweep(model, ((Numbers(0, 1, size),),)),))


def write_session(directory: Path, tasks: Iterable[TaskSpec], chained: bool = False) -> None:
    """Writes all tasks in one stage; or if `chained`, in pipelines of two stages of one task."""
    journal = SessionJournal(Session(directory))
    specs = tasks if isinstance(tasks, SweptTasks) else tuple(tasks)
    pipelines = [PipelineSpec("pipeline.0000", (StageSpec("stage.0000", specs),))]
    if chained:
        stages = [StageSpec(f"stage.{n:04d}", (spec,)) for n, spec in enumerate(specs)]
        pipelines = [
            PipelineSpec(f"pipeline.{n:04d}", tuple(stages[n : n + 2])) for n in range(0, len(stages), 2)
        ]
    added = (PipelineAdded(0, each) for each in pipelines)
    submitted = JobSubmitted(0, JobHandle("local", local.own_id()))  # It is live while this process is.
    journal.create([SessionOpened(0, FORMAT), *added, submission.request(journal.session, 1), submitted])
    journal.release()


@dataclass
class Machine:
    """Plays the workers."""

    duration: Callable[[str], float]
    now: float = 0
    seconds: float = 0
    """Of CPU time, spent here."""
    sent: list[tuple[str, Sequence[Any]]] = field(default_factory=list)
    due: list[tuple[float, str, bytes]] = field(default_factory=list)

    def send(self, worker: str, orders: Sequence[protocol.Order]) -> None:
        msgspec.json.encode(orders)
        self.sent.append((worker, orders))

    def answers(self) -> list[tuple[str, bytes]]:
        began = time.process_time()
        for worker, orders in self.sent:
            for order in orders:
                if order["op"] in ("run", "start"):
                    line = (
                        b'[{"op":"ended","id":%d,"status":0,"report":"","stderr":"","usage":[412.5,950]}]\n'
                    )
                    heapq.heappush(
                        self.due, (self.now + self.duration(order["uid"]), worker, line % order["id"])
                    )
                elif order["op"] == "clean_up":
                    heapq.heappush(
                        self.due, (self.now, worker, b'[{"op":"cleaned_up","id":%d}]\n' % order["id"])
                    )
        self.sent.clear()
        self.now = max(self.now, self.due[0][0]) + TICK_SECONDS
        ready = []
        while self.due and self.due[0][0] <= self.now:
            ready.append(heapq.heappop(self.due)[1:])
        self.seconds += time.process_time() - began
        return ready


async def run(
    directory: Path,
    nodes: int,
    cap: int,
    duration: Callable[[str], float],
    node_local: bool = False,
    at_half: Callable[[], object] | None = None,
) -> tuple[PilotCore, float]:
    """Returns the core at its end, with the CPU seconds since it has begun to read the journal."""
    topology, session = load_machine("ornl.frontier", directory).topology(1, None), Session(directory)
    settings = Settings("srun", gpu_variable="ROCR_VISIBLE_DEVICES")
    config = Config(
        FORMAT,
        "simulated",
        0,
        "ornl.frontier",
        "/",
        JobRequest("slurm", "", nodes),
        settings,
        topology,
        False,
        "continue",
    )
    site = Site(
        settings, {f"frontier{n:05d}": topology for n in range(nodes)}, str(session.shared), "/", "slurm"
    )
    began, machine = time.process_time(), Machine(duration)

    garbage_collection.collect_rarely()
    session.write_config(config)
    stored = SessionJournal(session)
    journal, news = JournalKeeper(stored, PilotStarted(0, "simulated", job=1)), list[events.Event]()
    attempts = Attempts(
        session,
        config,
        list(site.nodes),
        process_tags.of_job("simulated", 1),
        {},
        lambda *new: news.extend(new),
        news.extend,
        JobWatch(session.host, config.job, None, None, news.append, lambda: signals.WALLTIME),
        stored.state,
    )
    attempts.connections.probes = dict.fromkeys([HEAD, *site.nodes])  # type: ignore[arg-type]
    attempts.connections.send = machine.send  # type: ignore[method-assign,assignment]
    own = (
        launchers.on_one_node(METHODS["mpirun"], launchers.own_settings(settings), ()) if node_local else None
    )
    attempts.begin(Ready(METHODS["srun"], site, [], None, own))
    news.append(events.NodesJoined(site.nodes, Rules(max_launches=cap, node_local_mpi=node_local)))
    lines = worker_news.NewsLines()

    def perform(actions: Sequence[events.Action]) -> None:
        for action in actions:
            if isinstance(action, events.StartTask):
                attempts.start(action)
        attempts.flush()

    driver = CoreDriver(stored.state, Policy(), journal.append, perform)
    core, committed = driver.core, time.process_time()
    while True:
        batch = news.copy()
        news.clear()
        driver.step(machine.now, batch)
        if core.state.ended is not None:
            journal.finish()
            assert core.state.state == "DONE", core.state.cause
            return core, time.process_time() - began - machine.seconds
        if time.process_time() > committed + COMMIT_SECONDS:  # The writer keeps all that is not committed.
            journal.commit_records()
            committed = time.process_time()
        if at_half and 2 * core.state.unfinished < core.state.counts.total():
            journal.commit_records()
            at_half, _ = None, at_half()
        attempts.on_news([(worker, lines.feed(data)) for worker, data in machine.answers()])


def one_gpu_tasks(tasks: int, nodes: int, form: str = "sweep", status: bool = False) -> dict[str, float]:
    """Runs them in a process of its own, which reads the workflow as a pilot does, so that its memory is the pilot's.

    The `form` is `sweep`, `listed` or `chained`. With `status`, the pilot waits half way while that command is timed.
    """
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch, "session")
        directory.mkdir()
        specs = sweep(tasks) if form == "sweep" else (task(number, 1) for number in range(tasks))
        write_session(directory, specs, form == "chained")
        command = [sys.executable, "-m", "benchmarks.simulated", "--pilot", str(directory), str(nodes)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            found = {}
            if status:  # This process keeps the summary, as one beside a real pilot does.
                while not select.select([process.stdout], [], [], 0.1)[0]:
                    store.advance(directory)
                    gc.collect()
                while store.advance(directory):
                    gc.collect()
                found["status"] = median(status_seconds(directory) for _ in range(5))
            return found | json.loads(process.communicate()[0])


def status_seconds(directory: Path) -> float:
    """Returns the CPU time of one `ensemble status`."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    shown = subprocess.check_output([sys.executable, "-m", "ensemble", "status", str(directory)], text=True)
    assert "RUNNING" in shown, shown
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def pilot(directory: Path, nodes: int) -> None:
    def wait_for_parent() -> None:
        print(flush=True)
        sys.stdin.read()

    dice = random.Random(1)
    core, seconds = asyncio.run(
        run(directory, nodes, 0, lambda uid: dice.uniform(30, 90), at_half=wait_for_parent)
    )
    status = Path("/proc/self/status").read_text()
    peak = 1024 * int(status.partition("VmHWM:")[2].split()[0])
    print(json.dumps({"seconds": seconds, "rate": len(core.state.tasks) / seconds, "bytes": peak}))


def mixed_tasks(cap: int, node_local: bool, number: int) -> dict[str, Any]:
    dice = random.Random(1)
    widths = [round(2 ** dice.uniform(0, 9)) for _ in range(number)]
    minutes = [dice.uniform(1, 60) for _ in range(number)]
    with tempfile.TemporaryDirectory() as directory:
        write_session(Path(directory), (task(n, width * GPUS) for n, width in enumerate(widths)))
        core, seconds = asyncio.run(
            run(Path(directory), FRONTIER, cap, lambda uid: 60 * minutes[int(uid[5:])], node_local)
        )
    times = [(each.started or 0, each.ended or 0) for each in core.state.tasks.values()]
    # Tasks are in line by their number. The narrowest that waits says whether the free nodes could be used.
    narrowest, least = {}, math.inf
    for (start, _), width in sorted(zip(times, widths, strict=True), reverse=True):
        narrowest[start], least = narrowest.get(start, least), min(least, width)
    changes = sorted(
        [(t[0], w) for t, w in zip(times, widths, strict=True)]
        + [(t[1], -w) for t, w in zip(times, widths, strict=True)]
    )
    last_start = max(start for start, _ in times)
    busy, used, offered, any_used, waiting, curve = 0, 0.0, 0.0, 0.0, math.inf, []
    for (now, change), (then, _) in zip(changes, changes[1:], strict=False):  # noqa: RUF007
        busy, waiting = busy + change, narrowest.get(now, waiting) if change > 0 else waiting
        if now < last_start:
            any_used += busy * (then - now)
            used += busy * (then - now)
            offered += (FRONTIER if FRONTIER - busy >= waiting else busy) * (then - now)
        curve.append((now, busy / FRONTIER))
    # A task's turn has come when all before it have started.
    turn, longest = 0.0, 0.0
    for start, _ in times:
        longest, turn = max(longest, start - turn), max(turn, start)
    return {
        "busy": used / offered,
        "busy_until_the_last_start": any_used / (FRONTIER * last_start),
        "longest_wait_as_first_minutes": longest / 60,
        "hours": max(end for _, end in times) / 3600,
        "seconds": seconds,
        "curve": curve[:: max(1, len(curve) // 400)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["small", "pipelines", "mixed"])
    parser.add_argument("--tasks", type=int, default=1_000_000)
    parser.add_argument("--mixed-tasks", type=int, default=5000)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--pilot", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.pilot:
        pilot(Path(options.pilot[0]), int(options.pilot[1]))
        return
    results: dict[str, Any] = {}
    tasks = options.tasks

    def show(
        title: str, size: int, nodes: int, form: str = "sweep", status: bool = False
    ) -> dict[str, float]:
        found = one_gpu_tasks(size, nodes, form, status)
        print(
            f"{size:,} one-GPU tasks {title} on {nodes:,} nodes: {found['rate']:,.0f} tasks/s, {found['seconds']:.1f} s"
            f"; {found['bytes'] / 1e6:,.0f} MB at the peak, {found['bytes'] / size:,.0f} bytes a task"
            + (f"; `status` half way, {found['status']:.2f} s of CPU" if status else ""),
            flush=True,
        )
        return found

    if "small" in options.parts:
        results["small"] = {
            "frontier": show("of a sweep", tasks, FRONTIER),
            "94 nodes": show("of a sweep", tasks, 94),
            "listed": show("that are listed", tasks, FRONTIER, "listed"),
        }
    if "huge" in options.parts:
        results["huge"] = [
            show("of a sweep", size, FRONTIER, status=True) for size in (1000, tasks, 10 * tasks)
        ]
    if "pipelines" in options.parts:
        many, tenth = (one_gpu_tasks(2 * n, 94, "chained") for n in (PIPELINES, PIPELINES // 10))
        results["pipelines"] = {"all": many, "a tenth": tenth}
        print(
            f"{PIPELINES:,} pipelines of two stages: {many['seconds']:.1f} s, {many['bytes'] / 1e6:,.0f} MB"
        )
        print(f"  a tenth of them: {tenth['seconds']:.1f} s, {tenth['bytes'] / 1e6:,.0f} MB")
    for title, (cap, node_local) in LIMITS.items() if "mixed" in options.parts else ():
        found = results[title] = mixed_tasks(cap, node_local, options.mixed_tasks)
        print(
            f"{options.mixed_tasks:,} tasks of 1-512 nodes and 1-60 minutes, {title}: {found['hours']:.1f} h"
        )
        print(f"  GPUs busy while a task waits that the free ones could hold: {found['busy']:.1%}")
        print(f"  GPUs busy while any task waits: {found['busy_until_the_last_start']:.1%}")
        print(f"  longest wait of the first in line: {found['longest_wait_as_first_minutes']:.0f} min")
    if options.json:
        options.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
