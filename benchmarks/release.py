"""Compares the rates of two commits, by running each one's own benchmarks in turn.

Each commit is installed in a virtual environment of its own. Needs what peers.py and testbed.py need.
"""

import argparse
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

from comparison.commits import install
from comparison.contender import Failure
from comparison.options import absolute, count
from comparison.results import OURS, table

# The rows and options are those that every commit's benchmarks know.
BENCHMARKS = {
    "peers": "benchmarks/peers.py --rows bare files chain single --peers --repeats 1",
    "functions": "benchmarks/functions.py --rows calls --peers --repeats 1",
    "testbed": "benchmarks/testbed.py --repeats 1 --srun-tasks 1",
    "simulated": "-m benchmarks.simulated small --tasks 200000",
}


def rates(tree: Path, benchmark: str) -> dict[str, float]:
    """Runs one benchmark of a commit, and returns Ensemble's rate for each of its rows."""
    file = tree / "figures.json"
    argv = [tree / ".venv/bin/python", *BENCHMARKS[benchmark].split(), "--json", file]
    done = subprocess.run(argv, cwd=tree, capture_output=True, text=True, check=False)
    if done.returncode:
        raise Failure(f"{benchmark} has failed in {tree}:\n{done.stdout}{done.stderr}")
    figures = json.loads(file.read_text())
    if benchmark == "simulated":
        return {"frontier": figures["small"]["frontier"]["rate"]}
    return {each["row"]: each["rate"] for each in figures["results"] if each["contender"] == OURS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", help="a commit, such as the last release")
    parser.add_argument("new", nargs="?", default="HEAD")
    parser.add_argument("--benchmarks", nargs="+", choices=list(BENCHMARKS), default=list(BENCHMARKS))
    parser.add_argument("--repeats", type=count, default=5)
    parser.add_argument("--environments", type=absolute, default="~/.cache/ensemble/commits", metavar="DIR")
    options = parser.parse_args()
    found: defaultdict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    try:
        trees = [install(commit, options.environments) for commit in (options.old, options.new)]
        for benchmark in options.benchmarks:
            for turn in range(options.repeats):
                for side in (turn % 2, 1 - turn % 2):  # Neither is always first.
                    for row, rate in rates(trees[side], benchmark).items():
                        found[f"{benchmark}: {row}"][side].append(rate)
                        commit = (options.old, options.new)[side]
                        print(
                            f"{benchmark}: {row} {turn + 1}/{options.repeats} {commit}: {rate:,.2f} a second",
                            file=sys.stderr,
                        )
    except Failure as failure:
        sys.exit(f"error: {failure}")
    rows = []
    for row, (old, new) in found.items():
        ratios = [after / before for before, after in zip(old, new, strict=True)]
        spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
        rows.append([row, f"{median(old):,.2f}", f"{median(new):,.2f}", f"{median(ratios):.2f}", spread])
    print(f"Tasks a second, as medians of {options.repeats} turns. Ratios are within a turn.")
    print(table(["Work", options.old, options.new, "Ratio", "Range"], rows))


if __name__ == "__main__":
    main()
