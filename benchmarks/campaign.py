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
from comparison.options import add_peer_options, common_parser, count, finish
from comparison.results import OURS, Series, Target, Verdict, fastest, judge
from comparison.study import IncrementalEnsemble, Runner, Snakemake, Study

ROWS = {
    "fresh": "shell tasks that each write a file, with `creates` and `results`",
    "unchanged": "finished tasks with `creates`, and nothing to do",
    "edited": "one of them changed, with a gather over all",
}
RERUNS = {"unchanged": Study.run_unchanged, "edited": Study.run_with_one_change}
TARGETS = [
    Target("fresh", "a fifth of Snakemake's time", 5, ("snakemake",)),
    Target("unchanged", "a quarter of Snakemake's time", 4, ("snakemake",)),
    Target("edited", "a quarter of Snakemake's time", 4, ("snakemake",)),
]
MOST_GROWTH = 12


def parse_options() -> argparse.Namespace:
    parser = common_parser(__doc__, ROWS)
    add_peer_options(parser, [Snakemake.name])
    parser.add_argument("--finished", type=count, default=100_000, help="the tasks of a finished study")
    parser.set_defaults(tasks=1000, repeats=1)
    options = parser.parse_args()
    if options.finished < 10:
        parser.error("--finished must be 10 or more, since a tenth of it runs too")
    return options


def tenth(row: str) -> str:
    return f"{row}-tenth"


@contextmanager
def noting_failure(*spoilt: Series) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        for series in spoilt:
            series.fail(str(failure))
    for series in spoilt:
        outcome = series.failure or (f"{series.runs[-1]:.3f} s" if series.runs else "set up")
        print(f"{series.row} {series.contender}: {outcome}", file=sys.stderr)


def in_turn(runners: list[Runner], turn: int) -> list[Runner]:
    """Nobody is always first."""
    return runners[::-1] if turn % 2 else runners


def fresh_runs(runners: list[Runner], scratch: Path, options: argparse.Namespace) -> list[Series]:
    found = {runner: Series("fresh", runner.name, runner.setup, options.tasks) for runner in runners}
    for turn in range(options.repeats + 1):  # Turn 0 warms the caches.
        for runner in (each for each in in_turn(runners, turn) if not found[each].failure):
            directory, tasks = scratch / f"{runner.name}-fresh-{turn}", options.tasks if turn else 2
            with noting_failure(found[runner]):
                seconds = Study(runner, directory, tasks, False, options.slots, options.timeout).run_all()
                found[runner].runs += [seconds] if turn else []
    return list(found.values())


def reruns(runners: list[Runner], is_tenth: bool, scratch: Path, options: argparse.Namespace) -> list[Series]:
    rows = [row for row in RERUNS if row in options.rows]
    tasks = options.finished // 10 if is_tenth else options.finished
    found, studies = {}, {}
    for runner in runners if rows else ():
        for row in rows:
            found[row, runner] = Series(tenth(row) if is_tenth else row, runner.name, runner.setup, tasks)
        directory = scratch / f"{runner.name}-{tasks}"
        studies[runner] = Study(runner, directory, tasks, True, options.slots, options.timeout)
        with noting_failure(*(found[row, runner] for row in rows)):
            runner.finish(studies[runner])
    for row in rows:
        for turn in range(options.repeats):
            for runner in (each for each in in_turn(runners, turn) if not found[row, each].failure):
                with noting_failure(found[row, runner]):
                    found[row, runner].runs.append(RERUNS[row](studies[runner]))
    return list(found.values())


def judge_growth(row: str, results: list[Series]) -> Verdict:
    text = f"ten times the tasks in {MOST_GROWTH} times the time"
    whole, part = fastest(results, row, OURS), fastest(results, tenth(row), OURS)
    if whole is None or part is None:
        return Verdict(row, text, None, "not measured")
    growth = median(whole.runs) / median(part.runs)
    return Verdict(row, text, f"{growth:.3g} x", "met" if growth <= MOST_GROWTH else "MISSED")


def main() -> int:
    options = parse_options()
    runners: list[Runner] = [IncrementalEnsemble(), *([Snakemake()] if options.peers else [])]
    try:
        versions = {runner.name: runner.prepare(options.environments) for runner in runners}
    except Failure as failure:
        sys.exit(f"error: {failure}")
    options.scratch.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix="campaign-", dir=options.scratch))
    results = fresh_runs(runners, scratch, options) if "fresh" in options.rows else []
    for is_tenth in (True, False):
        results += reruns(runners, is_tenth, scratch, options)

    titles = {row: title for row, title in ROWS.items() if row in options.rows}
    verdicts = [judge(target, results) for target in TARGETS if target.row in titles]
    verdicts += [judge_growth(row, results) for row in RERUNS if row in titles]
    titles |= {tenth(row): "the same, with a tenth of the tasks" for row in RERUNS if row in titles}
    print(", ".join(map(" ".join, versions.items())) + f"; {options.slots} slots each.")
    status = finish(options, titles, results, verdicts, versions=versions)
    if status:
        print(f"\nThe studies are kept in {scratch}.")
    else:
        shutil.rmtree(scratch)
    return status


if __name__ == "__main__":
    sys.exit(main())
