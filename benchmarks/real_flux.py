"""Times Ensemble beside `flux submit --cc`, each in a job of its own under the Flux on PATH.

Needs root, Flux and hwloc's lstopo. The cluster is started for this command, with only loopback, and ends with it.
The clock runs inside the job, so the start of the job's instance is charged to neither.
"""

import argparse
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import yaml
from comparison.bed import run_sealed
from comparison.contender import Failure, expect, last_line, output_of
from comparison.options import common_parser, count, finish
from comparison.ours import finished_tasks, run_command
from comparison.results import OURS, Series, Target, judge
from comparison.work import Work

BED = Path(__file__).resolve().parent.parent / "tests" / "testbed" / "flux-testbed"
FLUX = "flux submit --cc"
ROWS = {"small": "single-rank /bin/true tasks", "ranks": "/bin/true tasks of two ranks"}
RANKS = {"small": 1, "ranks": 2}
TARGETS = (
    Target("small", f"10 times the rate of {FLUX}", 10, (FLUX,)),
    Target("ranks", f"0.7 of the rate of {FLUX}", 0.7, (FLUX,)),
)
_TIMED = """\
#!/bin/bash
start=$EPOCHREALTIME
{command} || exit
echo "$start $EPOCHREALTIME" >times
flux jobs --no-header --count=0 --filter=completed --format={{ntasks}} >jobs
"""


def time_in_a_job(options: argparse.Namespace, directory: Path, argv: list[str]) -> float:
    """Returns the seconds that the command took. The file `jobs` then has the size of each Flux job that it ran."""
    (script := directory / "job.sh").write_text(_TIMED.format(command=shlex.join(argv)))
    size = (f"--nodes={options.nodes}", "--exclusive", f"--time-limit={options.timeout}s")
    job = output_of("flux", "batch", *size, f"--cwd={directory}", f"--output={directory}/log", script).strip()
    output_of("flux", "job", "wait-event", job, "clean")
    if not (directory / "jobs").exists():
        raise Failure(last_line((directory / "log").read_text(errors="replace")))
    start, end = map(float, (directory / "times").read_text().split())
    return end - start


def expect_jobs(directory: Path, jobs: int, ranks: int) -> None:
    expect(f"Flux jobs of {ranks} ranks", (directory / "jobs").read_text().split().count(str(ranks)), jobs)


def ensemble(options: argparse.Namespace, series: Series, directory: Path) -> float:
    work, ranks = Work(series.tasks, options.nodes * options.cores, files=True), RANKS[series.row]
    node = {"cores_per_socket": options.cores, "memory_mb": 16000}
    machine = {"node": node, "batch": {"system": "flux"}, "launch": {"method": "flux"}}
    (file := directory / "machine.yaml").write_text(yaml.safe_dump(machine))
    seconds = time_in_a_job(
        options, directory, run_command(directory, {"resource": str(file)}, work, ranks=ranks)
    )
    finished_tasks(work, directory)
    expect_jobs(directory, series.tasks if ranks > 1 else 0, ranks)
    return seconds


def flux_submit(options: argparse.Namespace, series: Series, directory: Path) -> float:
    ranks = RANKS[series.row]
    argv = ["flux", "submit", f"--cc=1-{series.tasks}", f"--ntasks={ranks}", "--wait", "--quiet", "/bin/true"]
    seconds = time_in_a_job(options, directory, argv)
    expect_jobs(directory, series.tasks, ranks)
    return seconds


def benchmark(options: argparse.Namespace) -> int:
    bed = options.inside / "bed"
    output_of(BED, "up", bed, str(options.nodes), "1", str(options.cores), "1", "0")
    os.environ["PATH"] = f"{bed}/bin:{os.environ['PATH']}"
    sizes = {"small": options.tasks, "ranks": options.two_rank_tasks}
    entries: list[tuple[Series, Callable[[argparse.Namespace, Series, Path], float]]] = [
        (Series(row, contender, setup, sizes[row]), run)
        for row in options.rows
        for contender, setup, run in ((OURS, "output files", ensemble), (FLUX, "no files", flux_submit))
    ]
    for turn in range(1, options.repeats + 1):
        for series, run in entries:
            if series.failure:
                continue
            directory = Path(tempfile.mkdtemp(prefix=f"{series.row}-", dir=options.inside))
            try:
                series.runs.append(run(options, series, directory))
                shutil.rmtree(directory, ignore_errors=True)
            except Failure as failure:
                series.fail(f"{failure} (see {directory})")
            outcome = series.failure or f"{series.runs[-1]:.3f} s"
            print(f"{series.row} {turn}/{options.repeats} {series.contender}: {outcome}", file=sys.stderr)
    results = [series for series, _ in entries]
    verdicts = [judge(target, results) for target in TARGETS if target.row in options.rows]
    version = output_of("flux", "version").split()[1]
    return finish(options, {row: ROWS[row] for row in options.rows}, results, verdicts, flux=version)


def main() -> int:
    parser = common_parser(__doc__, ROWS)
    parser.set_defaults(tasks=2000)
    parser.add_argument("--two-rank-tasks", type=count, default=200, help="the number of tasks of two ranks")
    parser.add_argument("--nodes", type=count, default=4, help="the number of nodes")
    parser.add_argument("--cores", type=count, default=8, help="the cores that each node pretends to have")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if os.geteuid() != 0 or not shutil.which("flux"):
        parser.error("the test bed needs root, and `flux` on PATH")
    return run_sealed(__file__, options.inside, lambda: benchmark(options))


if __name__ == "__main__":
    sys.exit(main())
