"""Times the views on a large session: `python -m benchmarks.view_times [TASKS] [NODES] [OPTIONS]`.

The real core and scheduler write the journal, for Frontier's nodes, and the tasks are only played. The session is
measured while it is queued, when half of its tasks are done, and at its end, each time beside a session of one task.
Needs the test extra, and Chromium for the report.
"""

import argparse
import gc
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from msgspec.structs import asdict, replace

from ensemble.batch import local
from ensemble.journal import records
from ensemble.journal.pools import Pools
from ensemble.journal.segments import Position
from ensemble.journal.task_state import TaskState
from ensemble.journal.writer import JournalWriter
from ensemble.model.attempt import Usage
from ensemble.model.cause import Cause
from ensemble.model.job import JobHandle
from ensemble.model.task import PipelineSpec
from ensemble.session.config import Config
from ensemble.session.directory import Session
from ensemble.summary import FEWEST_TASKS, store
from ensemble.summary.main import PAUSE_SECONDS
from resource_configs.catalog import load_machine
from tests.support.browser import Browser
from tests.support.simulator.many_jobs import ManyJobs, pool
from tests.support.simulator.played_session import Simulation
from tests.support.simulator.specs import pipeline, stage, task
from tests.support.simulator.workers import Fate

_JOBS = 50
_LARGEST_REPORT = 200_000
_LAG_SECONDS = PAUSE_SECONDS + 0.5
"""The age of a running job's summary just before the next one is ready."""
_SECONDS = {"prepare": 60, "solve": 300, "analyse": 90}
_MEASURER = """\
import resource, subprocess, sys, time
began = time.monotonic()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
use = resource.getrusage(resource.RUSAGE_CHILDREN)
print([time.monotonic() - began, use.ru_utime + use.ru_stime, use.ru_maxrss / 1024])
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def workflow(tasks: int, one_stage: bool) -> list[PipelineSpec]:
    """Returns one stage of tasks, or pipelines of ten tasks in three stages."""

    def solve(replicas: int):
        return stage("solve", *(task(f"replica-{i}", cores=7, gpus=1) for i in range(replicas)))

    if one_stage:
        return [pipeline("case", solve(tasks))]
    return [
        pipeline(
            f"case-{number}",
            stage("prepare", task("mesh", cores=14)),
            solve(8),
            stage("analyse", task("fit", cores=14)),
        )
        for number in range(tasks // 10)
    ]


def simulation(pipelines: list[PipelineSpec], home: Path) -> Simulation:
    chance = random.Random(1)

    def fate(started: TaskState) -> Fate:
        seconds = _SECONDS[started.stage.spec.name] * chance.uniform(0.5, 1.5)
        if chance.random() < 0.0005:
            return Fate(round(seconds / 2), Cause("exit", "the command exited with code 1"), stderr="NaN\n")
        return Fate(round(seconds), usage=Usage(round(0.98 * seconds, 2), 800))

    return Simulation(pipelines, fate, home.name, home=home)


class WithPools:
    """Writes the journal of a session whose jobs the real coordinator asks for, and gives tasks to."""

    def __init__(self, pipelines: list[PipelineSpec], nodes: int, home: Path) -> None:
        node, chance = load_machine("ornl.frontier").node.topology().at_smt(1), random.Random(1)
        pools = Pools((pool("batch", node, max(1, nodes // _JOBS), minutes=120, max_jobs=_JOBS),))
        self._jobs = ManyJobs(
            pipelines, pools, lambda task: Fate(_SECONDS[task.stage.spec.name] * chance.uniform(0.5, 1.5))
        )
        self.state, self.session = self._jobs.state, Session(home / home.name)
        self.session.shared.mkdir(parents=True)
        settings = asdict(pools.pools[0].settings)
        self.session.write_config(
            Config(records.FORMAT, home.name, 0, "played", "/", on_failure="continue", **settings)
        )
        self._writer = JournalWriter(self.session.directory, Position(), None)
        self._unwritten = [records.SessionOpened(0, records.FORMAT), records.PoolsDefined(0, pools)]
        self._unwritten += (records.PipelineAdded(0, each) for each in pipelines)
        self._jobs.listeners.append(self._note)

    def _note(self, record: records.Record) -> None:
        if isinstance(record, records.JobSubmitted):  # Each job counts as live while this process is.
            record = replace(record, handle=JobHandle("local", local.own_id()))
        self._unwritten.append(record)

    def run(self, seconds: float) -> "WithPools":
        self._jobs.run(seconds)
        self._writer.append(self._unwritten)
        self._writer.commit()
        self._unwritten.clear()
        return self


def with_pools(options: argparse.Namespace, scratch: str) -> None:
    large = WithPools(workflow(options.tasks, options.one_stage), options.nodes, Path(scratch, "large"))
    small = simulation(workflow(1, one_stage=True), Path(scratch, "small"))
    while large.state.counts["DONE"] < options.tasks // 20:
        large.run(10)
    print(f"{len(large.state.live_jobs)} jobs, {large.state.counts['RUNNING']:,} tasks at once")
    while store.advance(large.session.directory):
        pass
    large.run(_LAG_SECONDS)
    compare(large, small, options.repeats)


def summarize(played: Simulation) -> None:
    """Does what a client does after a commit, and a pilot at its end."""
    if len(played.state.tasks) >= FEWEST_TASKS:
        began = time.process_time()
        store.update(played.session.directory, played.state, played.position, played.now)
        print(f"  {time.process_time() - began:.2f} s of CPU to write the summary")


def measure(played: Simulation, *arguments: object) -> Cost:
    """Runs a command through a small process, since a child's peak memory starts at its parent's."""
    command = [sys.executable, "-c", _MEASURER, sys.executable, "-m", "ensemble", *map(str, arguments)]
    environment = os.environ | {"ENSEMBLE_SESSIONS": str(played.session.directory.parent)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    return Cost(*json.loads(subprocess.check_output(command, env=environment)))


def compare(large: Simulation, small: Simulation, repeats: int) -> None:
    """Prints the medians for the commands that start from the summary. The two sessions take turns."""

    def arguments(command: str, played: Simulation) -> list[object]:
        tasks = list(played.state.tasks.values())
        words = {"list": [], "status": [played.session.directory]}
        return [command, *words.get(command, [played.session.directory, tasks[len(tasks) // 4].path])]

    for command in ("status", "list", "inspect"):
        turns = [(played, arguments(command, played)) for played in (large, small)]
        rounds = [[measure(played, *words) for played, words in turns] for _ in range(repeats)]
        own, base = (Cost(*map(median, zip(*costs, strict=True))) for costs in zip(*rounds, strict=True))
        print(
            f"  {command:8}{own.cpu_seconds:6.2f} s of CPU, {own.cpu_seconds / base.cpu_seconds:.2f} times one task's;"
            f" {own.seconds:.2f} s, {own.seconds / base.seconds:.2f} times; {own.megabytes:.0f} MB",
            flush=True,
        )


def read_all_tasks(played: Simulation) -> None:
    """Prints the costs of the commands that replay the journal."""
    session = played.session.directory
    page = session.with_name("large.html")
    commands: list[tuple[str, ...]] = [("inspect",), ("inspect", "--json"), ("inspect", "--csv")]
    if len(played.state.tasks) <= _LARGEST_REPORT:
        commands.append(("report", "-o", str(page)))
    for command, *options in commands:
        cost = measure(played, command, session, *options)
        print(
            f"  {command:8}{cost.cpu_seconds:6.1f} s of CPU; {cost.megabytes:.0f} MB",
            *options[:1],
            flush=True,
        )
    if page.exists() and shutil.which("chromium"):
        browse(page)


def browse(file: Path) -> None:
    browser = Browser(file.with_name("profile"))
    try:
        began = time.monotonic()
        browser.open(file)
        print(f"{time.monotonic() - began:6.1f} s  to open and draw {os.path.getsize(file) / 1e6:.1f} MB")
        for what, script in (
            ("draw all again", "drawCharts()"),
            ("zoom to a tenth", "zoom(0.4 * LENGTH, 0.5 * LENGTH, 0.4 * ROWS, 0.5 * ROWS)"),
            ("find the task under the mouse", "attemptAt(600, 200)"),
            ("sort by time", "document.querySelectorAll('#list th button')[4].click()"),
            ("search", "byId('search').value = 'case-77'; listTasks()"),
        ):
            took = browser.driver.execute_script(
                f"const t = performance.now(); {script}; return performance.now() - t"
            )
            print(f"{took:6.0f} ms to {what}")
    finally:
        browser.driver.quit()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", type=int, nargs="?", default=100_000)
    parser.add_argument("nodes", type=int, nargs="?", default=2000)
    parser.add_argument("--one-stage", action="store_true", help="in place of pipelines of ten tasks")
    parser.add_argument("--pools", action="store_true", help=f"in {_JOBS} jobs, and only while they run")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--whole", action="store_true", help="also time the commands that read all tasks")
    parser.add_argument(
        "--keep", type=Path, help="a new directory for a copy of the session at each measurement"
    )
    options = parser.parse_args()
    gc.disable()  # It would take most of the simulation's time.
    with tempfile.TemporaryDirectory() as scratch:
        if options.pools:
            with_pools(options, scratch)
            return
        large = simulation(workflow(options.tasks, options.one_stage), Path(scratch, "large"))
        small = simulation(workflow(1, one_stage=True), Path(scratch, "small"))

        def measure_both(phase: str) -> None:
            compare(large, small, options.repeats)
            if options.keep:
                shutil.copytree(large.session.directory, options.keep / phase)

        print("queued")
        summarize(large)
        measure_both("queued")

        node = load_machine("ornl.frontier").node.topology().at_smt(1)
        for played, nodes in ((large, options.nodes), (small, 1)):
            played.start({f"frontier{number:05}": node for number in range(nodes)}, start_up=30)
        while large.state.unfinished > options.tasks // 2:
            large.run(10)
        print(f"running, {large.state.counts['RUNNING']:,} tasks at once")
        summarize(large)
        summarize(large.run(_LAG_SECONDS))
        large.run(_LAG_SECONDS)
        measure_both("running")

        for played in (large, small):
            while played.state.ended is None:
                played.run(10)
        print("ended")
        summarize(large)
        measure_both("ended")
        for folder in ("journal", "summary"):
            size = sum(map(os.path.getsize, large.session.directory.glob(f"{folder}/*")))
            print(f"  {size / 1e6:.0f} MB in {folder}/")
        if options.whole:
            read_all_tasks(large)


if __name__ == "__main__":
    main()
