"""Times Ensemble on the four-node Slurm test bed, and counts the Slurm steps that each run uses.

Needs root, Slurm and Open MPI. The bed is started for this command, with only loopback, and ends with it.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml
from comparison.bed import run_sealed, start_slurm
from comparison.contender import Failure, expect, last_line, output_of
from comparison.options import common_parser, count, finish
from comparison.ours import finished_tasks, run_command
from comparison.results import OURS, Series, Target, Verdict, judge
from comparison.work import OUTPUT, Work

TESTS = Path(__file__).resolve().parent.parent / "tests"
NODES, CORES_PER_NODE = 4, 8
SLOTS = NODES * CORES_PER_NODE
HANDFUL = 5
ROWS = {"small": "single-rank /bin/true tasks on four nodes", "mpi": "two-rank MPI tasks on four nodes"}
RATE = Target("small", "20 times the rate of one srun a task", 20, ("srun",))

Run = Callable[["Bed", Path], float]


class Bed:
    def __init__(self, directory: Path, options: argparse.Namespace) -> None:
        self.directory, self.options = directory, options
        start_slurm(directory / "bed", NODES)

    def steps(self) -> set[str]:
        """Every step launched so far, as Slurm's own node logs have them. Batch scripts are not among them."""
        logs = "".join(log.read_text() for log in self.directory.glob("bed/log/node*.log"))
        return set(re.findall(r"launch task StepId=(\d+\.\d+)", logs))

    def wait_until_idle(self) -> None:
        deadline = time.monotonic() + self.options.timeout
        while output_of("squeue", "-h"):
            if time.monotonic() > deadline:
                raise Failure(f"a job is still there after {self.options.timeout} s")
            time.sleep(0.1)

    def clear(self) -> None:
        output_of("scancel", "--me")
        self.wait_until_idle()

    def time_ensemble(self, directory: Path, work: Work, keys: dict[str, Any], **fields: Any) -> float:
        resource = {"resource": "generic.slurm", "nodes": NODES, "walltime": 60} | keys
        argv = run_command(directory, resource, work, **fields)
        log = directory / "log"
        with log.open("wb") as file:
            start = time.perf_counter()
            try:
                done = subprocess.run(
                    argv, cwd=directory, stdout=file, stderr=file, timeout=self.options.timeout, check=False
                )
            except subprocess.TimeoutExpired:
                raise Failure(f"not finished after {self.options.timeout} s") from None
            seconds = time.perf_counter() - start
        if done.returncode != 0:
            raise Failure(f"exit status {done.returncode}: {last_line(log.read_text(errors='replace'))}")
        return seconds


def small_tasks(bed: Bed, directory: Path) -> float:
    work = Work(bed.options.tasks, SLOTS, files=bed.options.files)
    seconds = bed.time_ensemble(directory, work, bed.options.resource)
    finished_tasks(work, directory)
    return seconds


def one_srun_a_task(bed: Bed, directory: Path) -> float:
    """One batch job, in which xargs keeps as many sruns going as Ensemble has slots."""
    tasks = bed.options.srun_tasks
    (directory / OUTPUT).mkdir()
    (directory / "nodes").write_text("".join(f"node{1 + number % NODES}\n" for number in range(tasks)))
    # With --overlap and a named node, no srun has to wait for Slurm to find it a core.
    srun = "srun --overlap --mem=0 --cpu-bind=none -N1 -n1 -w {}"
    files = f"-o {OUTPUT}/%s.out -e {OUTPUT}/%s.err" if bed.options.files else ""
    script = f"xargs -a nodes -P{SLOTS} -I{{}} {srun} {files} /bin/true && touch done"
    before, start = bed.steps(), time.perf_counter()
    output_of("sbatch", f"-N{NODES}", "--exclusive", f"--chdir={directory}", "-o", "log", "--wrap", script)
    bed.wait_until_idle()
    seconds = time.perf_counter() - start
    if not (directory / "done").exists():
        raise Failure(f"an srun failed: {last_line((directory / 'log').read_text())}")
    expect("steps", len(bed.steps() - before), tasks)
    expect("output files", len(os.listdir(directory / OUTPUT)), 2 * tasks if files else 0)
    return seconds


def mpi_tasks(bed: Bed, directory: Path) -> float:
    program = directory / "allreduce"
    output_of("mpicc.openmpi", TESTS / "support" / "programs" / "allreduce.c", "-o", program)
    work = Work(bed.options.mpi_tasks, SLOTS, files=True, program=str(program))
    keys = {"mpi": "pmix"} | bed.options.resource | bed.options.mpi_resource
    seconds = bed.time_ensemble(directory, work, keys, ranks=2)
    # Under the wrong launcher both processes are rank 0 of 1, and still succeed.
    for task in finished_tasks(work, directory):
        found = sorted(re.findall(r"rank=\d+ size=\d+ sum=\d+", Path(task["stdout"]).read_text()))
        if found != ["rank=0 size=2 sum=3", "rank=1 size=2 sum=3"]:
            raise Failure(f"{task['path']} printed {found}")
    return seconds


def run_once(bed: Bed, series: Series, run: Run) -> int:
    """Adds a run to `series`, and returns the number of steps that it used."""
    directory = Path(tempfile.mkdtemp(prefix=f"{series.row}-{series.contender}-", dir=bed.directory))
    before = bed.steps()
    try:
        series.runs.append(run(bed, directory))
        shutil.rmtree(directory, ignore_errors=True)
    except Failure as failure:
        series.fail(f"{failure} (see {directory})")
    bed.clear()
    return len(bed.steps() - before)


def judge_steps(series: Series, steps: list[int]) -> Verdict:
    text = ("the right sums, and " if series.row == "mpi" else "") + f"at most {HANDFUL} steps a run"
    if not series.runs:
        return Verdict(series.row, text, None, "not measured")
    return Verdict(series.row, text, f"steps: {max(steps)}", "met" if max(steps) <= HANDFUL else "MISSED")


def benchmark(options: argparse.Namespace) -> int:
    bed = Bed(options.inside, options)
    titles = {row: title for row, title in ROWS.items() if row in options.rows}
    output = "output files" if options.files else "no files"
    entries: list[tuple[Series, Run]] = [
        (Series("small", OURS, output, options.tasks), small_tasks),
        (Series("small", "srun", output, options.srun_tasks), one_srun_a_task),
        (Series("mpi", OURS, "output files", options.mpi_tasks), mpi_tasks),
    ]
    entries = [entry for entry in entries if entry[0].row in titles]
    steps: dict[str, dict[str, list[int]]] = {row: {} for row in titles}
    for turn in range(1, options.repeats + 1):
        for series, run in entries:
            if not series.failure:
                used = run_once(bed, series, run)
                steps[series.row].setdefault(series.contender, []).append(used)
                outcome = series.failure or f"{series.runs[-1]:.3f} s, steps: {used}"
                print(f"{series.row} {turn}/{options.repeats} {series.contender}: {outcome}", file=sys.stderr)
    results = [series for series, _ in entries]
    verdicts = [judge(RATE, results)] if RATE.row in titles else []
    verdicts += [judge_steps(each, steps[each.row][OURS]) for each in results if each.contender == OURS]
    return finish(options, titles, results, verdicts, steps=steps)


def mapping(text: str) -> dict[str, Any]:
    try:
        keys = yaml.safe_load(text)
    except yaml.YAMLError:
        keys = None
    if not isinstance(keys, dict):
        raise argparse.ArgumentTypeError("must be a YAML mapping, such as '{smt: 1}'")
    return keys


def parse_options() -> argparse.Namespace:
    parser = common_parser(__doc__, ROWS)
    add = parser.add_argument
    add("--srun-tasks", type=count, default=1000, help="the number of tasks that get one srun each")
    add("--mpi-tasks", type=count, default=200, help="the number of MPI tasks")
    add("--files", action="store_true", help="give single-rank tasks output files, on both sides")
    add("--resource", type=mapping, default="{}", metavar="YAML", help="further resource keys for every row")
    add(
        "--mpi-resource",
        type=mapping,
        default="{node_local_mpi: true}",
        metavar="YAML",
        help="further resource keys for the MPI row",
    )
    add("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if os.geteuid() != 0:
        parser.error("the test bed needs root")
    return options


def main() -> int:
    options = parse_options()
    return run_sealed(__file__, options.inside, lambda: benchmark(options))


if __name__ == "__main__":
    sys.exit(main())
