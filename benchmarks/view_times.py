"""Times the views on large sessions: `python -m benchmarks.view_times [TASKS] [NODES] [--keep DIRECTORY]`.

The real core and scheduler write the journal, for Frontier's nodes; the tasks are only played, and the run stops
when about nine in ten are done. Needs the test extra, and Chromium for the report.
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ensemble.model.attempt import Usage
from ensemble.model.cause import Cause
from resource_configs.catalog import load_machine
from tests.support.browser import Browser
from tests.support.simulated_sessions import Fate, Simulation, pipeline, stage, task

_LARGEST_REPORT = 200_000


def play(tasks: int, nodes: int, home: Path) -> Path:
    """Ten tasks a pipeline, in three stages."""
    chance = random.Random(1)
    pipelines = [
        pipeline(
            f"case-{number}",
            stage("prepare", task("mesh", cores=14)),
            stage("solve", *(task(f"replica-{i}", cores=7, gpus=1) for i in range(8))),
            stage("analyse", task("fit", cores=14)),
        )
        for number in range(tasks // 10)
    ]

    def fate(task):
        seconds = {"prepare": 60, "solve": 300, "analyse": 90}[task.stage.spec.name] * chance.uniform(
            0.5, 1.5
        )
        if chance.random() < 0.0005:
            return Fate(round(seconds / 2), Cause("exit", "the command exited with code 1"), stderr="NaN\n")
        return Fate(round(seconds), usage=Usage(round(0.98 * seconds, 2), 800))

    node = load_machine("ornl.frontier").node.topology().at_smt(1)
    played = Simulation(pipelines, fate, "large", time.time() - 2700 * tasks / 10 / (8 * nodes) * 0.9, home)
    played.start({f"frontier{number:05}": node for number in range(nodes)}, start_up=30)
    while played.state.unfinished > tasks // 10:
        played.run(10)
    return played.session.directory


def measure(*arguments: object) -> None:
    """Through a small process, since a child's peak memory starts at its parent's."""
    code = (
        "import resource, subprocess, sys, time; began = time.monotonic();"
        "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True);"
        "use = resource.getrusage(resource.RUSAGE_CHILDREN);"
        "print(f'{time.monotonic() - began:6.1f} s  {use.ru_utime + use.ru_stime:6.1f} s of CPU  '"
        " f'{use.ru_maxrss / 1024:6.0f} MB', end='')"
    )
    subprocess.run(
        [sys.executable, "-c", code, sys.executable, "-m", "ensemble", *map(str, arguments)], check=True
    )
    print(" ", arguments[0], *(word for word in arguments[2:] if isinstance(word, str)), flush=True)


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
            ("search", "byId('search').value = 'case-77'; listTasks(15)"),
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
    parser.add_argument("--keep", type=Path, help="a new directory in which the session stays")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        session = play(options.tasks, options.nodes, options.keep or Path(scratch))
        print(
            f"journal: {sum(map(os.path.getsize, session.glob('journal/*.jsonl'))) / 1e6:.0f} MB", flush=True
        )
        measure("status", session)
        for more in ((), ("case-77/solve/replica-3",), ("--json",), ("--csv",)):
            measure("inspect", session, *more)
        if options.tasks <= _LARGEST_REPORT:
            measure("report", session, "-o", file := session.with_name("large.html"))
            if shutil.which("chromium"):
                browse(file)


if __name__ == "__main__":
    main()
