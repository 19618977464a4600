"""Runs a burst of tasks and a long tail on the Slurm test bed, with Ensemble's pools and with Parsl's elastic blocks.

It prints when each ends, and the node seconds that Slurm has recorded for its jobs. Needs root and Slurm. Parsl is
installed on first use. The bed is started for this command, with only loopback, and ends with it.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path
from statistics import median
from typing import NamedTuple

import yaml
from comparison.bed import run_sealed, start_slurm
from comparison.contender import Failure, expect, last_line, output_of
from comparison.options import absolute, count
from comparison.ours import ENSEMBLE
from comparison.parsl import Parsl

NODES, CORES, SLOTS = 4, 8, 2
"""A task takes half a node. With a worker for each pretended core, Parsl's start would be a large part of its time."""
BURST, SHORT, LONG = 4 * NODES * SLOTS, 6, 90
TARGET = 0.7


class Work(NamedTuple):
    """Holds the seconds of the tasks that are ready at once, and of those that follow them one by one."""

    title: str
    burst: list[int]
    chain: list[int]


class Setup(NamedTuple):
    title: str
    is_ours: bool
    nodes: int
    """Of each job. There may be as many as fill the bed."""
    is_tuned: bool = True
    is_sorted: bool = False
    """Whether the script submits the long tasks first. Ensemble does that by their `duration`."""


class Run(NamedTuple):
    seconds: float
    node_seconds: float
    jobs: int


SETUPS = {
    "small": Setup("Ensemble, jobs of 1 node", True, 1),
    "shrink": Setup(f"Ensemble, one job of {NODES} nodes with `shrink`", True, NODES),
    "parsl": Setup("Parsl, blocks of 1 node, tuned", False, 1),
    "parsl-sorted": Setup("Parsl, blocks of 1 node, tuned, long tasks first", False, 1, is_sorted=True),
    "parsl-defaults": Setup("Parsl, blocks of 1 node, its default times", False, 1, is_tuned=False),
    "parsl-large": Setup(f"Parsl, one block of {NODES} nodes, tuned", False, NODES),
}


def work_of(row: str, seed: int) -> Work:
    if row == "chain":
        return Work(
            f"{BURST} tasks of {SHORT} s, then three of {LONG // 3} s in turn",
            [SHORT] * BURST,
            [LONG // 3] * 3,
        )
    burst = [SHORT] * BURST + [LONG] * SLOTS
    random.Random(seed).shuffle(burst)
    return Work(f"{BURST} tasks of {SHORT} s, with {SLOTS} of {LONG} s among them", burst, [])


def our_command(work: Work, setup: Setup, directory: Path) -> list[str]:
    def stage(times: list[int]) -> dict[str, object]:
        return {
            "tasks": [
                {"command": f"sleep {each}", "duration": each, "cores_per_rank": CORES // SLOTS}
                for each in times
            ]
        }

    resource = {"resource": "generic.slurm", "walltime": 30, "nodes": setup.nodes}
    resource |= {"max_jobs": NODES // setup.nodes, "shrink": setup.nodes > 1}
    stages = [stage(work.burst), *(stage([each]) for each in work.chain)]
    (directory / "run.yaml").write_text(yaml.safe_dump({"resource": resource, "stages": stages}))
    return [*ENSEMBLE, "run", "run.yaml"]


class Bed:
    def __init__(self, directory: Path, parsl: Parsl) -> None:
        self._directory, self._parsl, self._records = directory, parsl, directory / "bed" / "log" / "jobs"
        # Slurm writes a line when a job ends, and one for the time until then when it shrinks.
        os.environ["TESTBED_EDIT"] = (
            f"printf 'JobCompType=jobcomp/filetxt\\nJobCompLoc={self._records}\\n' >>slurm.conf"
        )
        start_slurm(directory / "bed", NODES)

    def measure(self, work: Work, setup: Setup) -> Run:
        directory, before = Path(tempfile.mkdtemp(dir=self._directory)), len(self._lines())
        if setup.is_ours:
            argv, variables = our_command(work, setup, directory), {}
        else:
            sizes = {"nodes": setup.nodes, "jobs": NODES // setup.nodes, "slots": SLOTS}
            burst = sorted(work.burst, reverse=True) if setup.is_sorted else work.burst
            arguments = {"burst": burst, "chain": work.chain, "is_tuned": setup.is_tuned, **sizes}
            argv = [self._parsl.python, "-m", "comparison.elastic_parsl", json.dumps(arguments)]
            variables = self._parsl.variables()
        log, start = directory / "log", time.perf_counter()
        with log.open("wb") as file:
            try:
                done = subprocess.run(
                    argv,
                    cwd=directory,
                    env=os.environ | variables,
                    stdout=file,
                    stderr=file,
                    timeout=600,
                    check=False,
                )
            except subprocess.TimeoutExpired:
                raise Failure(f"{setup.title} has not finished in {directory}") from None
        seconds = time.perf_counter() - start
        if done.returncode:
            raise Failure(f"{setup.title} has failed in {directory}: {last_line(log.read_text())}")
        expect("tasks done", self._count_done(setup, directory), len(work.burst) + len(work.chain))
        while output_of("squeue", "-h"):
            if time.perf_counter() - start > seconds + 60:
                raise Failure(f"{setup.title} has left a job")
            time.sleep(0.2)
        jobs: dict[str, list[dict[str, str]]] = {}
        for line in self._lines()[before:]:
            if line["NodeList"] != "(null)":
                jobs.setdefault(line["JobId"], []).append(line)
        return Run(seconds, sum(map(_node_seconds, jobs.values())), len(jobs))

    def _lines(self) -> list[dict[str, str]]:
        lines = self._records.read_text().splitlines() if self._records.exists() else []
        return [dict(word.split("=", 1) for word in line.split() if "=" in word) for line in lines]

    @staticmethod
    def _count_done(setup: Setup, directory: Path) -> int:
        if not setup.is_ours:
            return int((directory / "done").read_text())
        [session] = directory.glob("sessions/*/session.json")
        tasks = json.loads(output_of(*ENSEMBLE, "inspect", session.parent, "--json"))["tasks"]
        return sum(task["state"] == "DONE" for task in tasks)


def _node_seconds(lines: list[dict[str, str]]) -> float:
    """Returns what one job has held, given its lines.

    Slurm overwrites the start when it resizes a job. Its submission stands in, since the bed has no other job.
    """
    total, since = 0.0, lines[0]["SubmitTime" if len(lines) > 1 else "StartTime"]
    for line in lines:
        held = datetime.fromisoformat(line["EndTime"]) - datetime.fromisoformat(since)
        total, since = total + int(line["NodeCnt"]) * held.total_seconds(), line["EndTime"]
    return total


def show(title: str, runs: dict[str, list[Run]]) -> None:
    middle = {name: Run(*map(median, zip(*each, strict=True))) for name, each in runs.items()}
    print(f"\n{title}\n\n| Set-up | End, s | Node seconds | Jobs |\n|---|---|---|---|")
    for name, run in middle.items():
        print(f"| {SETUPS[name].title} | {run.seconds:.0f} | {run.node_seconds:.0f} | {run.jobs:g} |")
    print()
    for name, peer in middle.items():
        alike = (
            run
            for key, run in middle.items()
            if SETUPS[key].is_ours and SETUPS[key].nodes == SETUPS[name].nodes
        )
        if not SETUPS[name].is_ours and (ours := next(alike, None)):
            cost, end = ours.node_seconds / peer.node_seconds, ours.seconds / peer.seconds
            verdict = "met" if cost <= TARGET and end <= 1 else "missed"
            print(
                f"Beside {SETUPS[name].title}: {cost:.2f} of its node seconds, {end:.2f} of its time ({verdict})"
            )


def benchmark(options: argparse.Namespace, parsl: Parsl, version: str) -> int:
    bed = Bed(options.inside, parsl)
    print(
        f"Parsl {version}; medians of {options.repeats}. The target is no later end, in {TARGET} of the node seconds."
    )
    for row in options.rows:
        runs: dict[str, list[Run]] = {name: [] for name in options.setups}
        if row == "chain":
            runs.pop("parsl-sorted", None)  # Its burst is sorted anyway.
        for turn in range(options.repeats):
            for name, found in runs.items():
                found.append(bed.measure(work_of(row, turn), SETUPS[name]))
                print(f"{row} {turn + 1}/{options.repeats} {name}: {found[-1]}", file=sys.stderr)
        show(work_of(row, 0).title, runs)
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add, rows = parser.add_argument, ["stragglers", "chain"]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ensemble", "peers")
    add("--rows", nargs="+", choices=rows, default=rows, help="the work to run")
    add("--setups", nargs="+", choices=list(SETUPS), default=list(SETUPS), help="who runs it")
    add("--repeats", type=count, default=3, help="runs of each, with the long tasks in other places")
    add("--environments", type=absolute, default=str(cache), metavar="DIR", help="where Parsl is installed")
    add("--inside", type=Path, help=argparse.SUPPRESS)
    options, parsl = parser.parse_args(), Parsl()
    try:
        version = parsl.prepare(options.environments)
    except Failure as failure:
        sys.exit(f"error: {failure}")
    # The sealed process has another home.
    sys.argv += ["--environments", str(options.environments)]
    return run_sealed(__file__, options.inside, lambda: benchmark(options, parsl, version))


if __name__ == "__main__":
    sys.exit(main())
