"""Runs a study with Ensemble and with Snakemake: from the start, with nothing to do, and after one edit.

Needs what peers.py needs. Snakemake is installed on first use.
"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from comparison.contender import Failure
from comparison.measure import TimedOut
from comparison.options import add_peer_options, common_parser, count, finish
from comparison.results import Series
from comparison.study import COPY_CASE, ECHO_CASE, SHELL_CASE, IncrementalEnsemble, Runner, Snakemake, Study

ROWS = {
    "fresh": "tasks that each write a file, with `creates` and `results`",
    "shell": "the same, with a pipe in the command",
    "unchanged": "finished tasks with `creates`, and nothing to do",
    "edited": "one of them changed, with a gather over all",
}
COMMANDS = {"fresh": ECHO_CASE, "shell": SHELL_CASE}
RERUNS = {"unchanged": Study.run_unchanged, "edited": Study.run_with_one_change}


def parse_options() -> argparse.Namespace:
    parser = common_parser(__doc__, ROWS)
    add_peer_options(parser, [Snakemake.name])
    add = parser.add_argument
    add("--finished", type=count, default=100_000, help="the tasks of a finished study")
    add("--patience", type=count, default=60, help="seconds after which Snakemake is stopped in `edited`")
    parser.set_defaults(tasks=1000, repeats=1)
    return parser.parse_args()


@contextmanager
def noting_failure(*spoilt: Series) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        for series in spoilt:
            series.fail(str(failure))


def in_turn(runners: list[Runner], turn: int) -> list[Runner]:
    """Nobody is always first."""
    return runners[::-1] if turn % 2 else runners


def report(ours: Series, peer: Series | None = None, stopped_after: float = 0) -> None:
    """Prints one row as soon as it is measured. A peer that was stopped has no series."""
    words = [
        f"{each.contender} " + (each.failure or f"{median(each.runs):.2f} s") for each in (ours, peer) if each
    ]
    if ours.runs and peer and peer.runs:
        words.append(f"a lead of {ours.rate / peer.rate:.3g}")
    elif ours.runs and stopped_after:
        lead = stopped_after / median(ours.runs)
        words.append(f"{Snakemake.name} stopped after {stopped_after} s, a lead of over {lead:.3g}")
    print(f"{ours.row}, {ours.tasks:,} tasks: {', '.join(words)}", flush=True)


def fresh_runs(row: str, runners: list[Runner], scratch: Path, options: argparse.Namespace) -> list[Series]:
    found = {runner: Series(row, runner.name, runner.setup, options.tasks) for runner in runners}
    for turn in range(options.repeats + 1):  # Turn 0 warms the caches.
        for runner in (each for each in in_turn(runners, turn) if not found[each].failure):
            directory, tasks = scratch / f"{runner.name}-{row}-{turn}", options.tasks if turn else 2
            with noting_failure(found[runner]):
                study = Study(runner, directory, tasks, COMMANDS[row], options.slots, options.timeout)
                seconds = study.run_all()
                found[runner].runs += [seconds] if turn else []
    report(*found.values())
    return list(found.values())


def reruns(
    rows: list[str], runners: list[Runner], scratch: Path, options: argparse.Namespace
) -> list[Series]:
    """Finishes one study for each runner, and times all the rows on it."""
    tasks = options.finished
    found = {
        row: {runner: Series(row, runner.name, runner.setup, tasks) for runner in runners} for row in rows
    }
    studies = {}
    for runner in runners:
        print(f"{runner.name} finishes a study of {tasks:,} tasks, which is not timed", file=sys.stderr)
        directory = scratch / f"{runner.name}-finished"
        studies[runner] = Study(runner, directory, tasks, COPY_CASE, options.slots, options.timeout)
        with noting_failure(*(found[row][runner] for row in rows)):
            runner.finish(studies[runner])
    for row, series in found.items():
        for turn in range(options.repeats):
            for runner in (each for each in in_turn(list(series), turn) if not series[each].failure):
                may_stop = row == "edited" and isinstance(runner, Snakemake)
                studies[runner].timeout = options.patience if may_stop else options.timeout
                try:
                    series[runner].runs.append(RERUNS[row](studies[runner]))
                except Failure as failure:
                    series[runner].fail(str(failure))
                    if may_stop and isinstance(failure, TimedOut):
                        del series[runner]
        report(*series.values(), stopped_after=options.patience if len(series) < len(runners) else 0)
    return [each for series in found.values() for each in series.values()]


def main() -> int:
    options = parse_options()
    runners: list[Runner] = [IncrementalEnsemble(), *([Snakemake()] if options.peers else [])]
    try:
        versions = {runner.name: runner.prepare(options.environments) for runner in runners}
    except Failure as failure:
        sys.exit(f"error: {failure}")
    print(", ".join(map(" ".join, versions.items())) + f"; {options.slots} slots each.", flush=True)
    options.scratch.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix="campaign-", dir=options.scratch))
    titles = {row: title for row, title in ROWS.items() if row in options.rows}
    results = []
    for row in (row for row in titles if row in COMMANDS):
        results += fresh_runs(row, runners, scratch, options)
    if rows := [row for row in titles if row in RERUNS]:
        results += reruns(rows, runners, scratch, options)
    status = finish(options, titles, results, [], versions=versions)
    if status:
        print(f"\nThe studies are kept in {scratch}.")
    else:
        shutil.rmtree(scratch)
    return status


if __name__ == "__main__":
    sys.exit(main())
