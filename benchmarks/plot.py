"""Draws the manual's plot from the other benchmarks' --json files. Needs matplotlib.

python benchmarks/plot.py PEERS.json FUNCTIONS.json SIMULATED.json docs/images/performance.png
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

ROWS = {
    "pre_exec": "10,000 tasks with a pre_exec line",
    "source": "10,000 tasks that source a file first",
    "redirection": "10,000 tasks with a redirection",
    "bare": "10,000 tasks, no files",
    "files": "10,000 tasks with output files",
    "chain": "A chain of 500 stages",
    "calls": "10,000 Python calls",
}
NAMES = {
    "ensemble": "Ensemble",
    "hyperqueue": "HyperQueue",
    "parsl": "Parsl",
    "dask": "Dask",
    "dask in one process": "Dask",
    "entk": "EnTK",
    "parallel": "GNU parallel",
}
NOT_PEERS = ("xargs", "ProcessPoolExecutor")


def rates(axes, results, row):
    """Each contender in its best set-up."""
    found = sorted((each for each in results if each["row"] == row), key=lambda each: each["rate"])
    best = {NAMES.get(each["contender"], each["contender"]): each["rate"] for each in found}
    names = sorted(best, key=best.get)
    colours = ["#0b6fb8" if n == "Ensemble" else "#d5d9de" if n in NOT_PEERS else "#8b949e" for n in names]
    bars = axes.barh(names, [best[name] for name in names], color=colours)
    axes.bar_label(bars, [f"{best[n]:,.{int(best[n] < 10)}f}" for n in names], padding=3)
    axes.set(title=ROWS[row], xlabel="tasks a second", xticks=[], xlim=(0, 1.2 * max(best.values())))


def main(peers, functions, simulated, picture):
    results = [each for name in (peers, functions) for each in json.loads(Path(name).read_text())["results"]]
    results = [each for each in results if each["rate"] and each["contender"] != "release"]
    rows = [row for row in ROWS if any(each["row"] == row for each in results)]
    pairs = [[rows[start], rows[min(start + 1, len(rows) - 1)]] for start in range(0, len(rows), 2)]
    figure = Figure(figsize=(9, 2.5 * (len(pairs) + 1)), layout="constrained")
    panels = figure.subplot_mosaic([*pairs, ["busy", "busy"]])
    for row in rows:
        rates(panels[row], results, row)
    for title, run in json.loads(Path(simulated).read_text()).items():
        if curve := run.get("curve"):
            panels["busy"].plot(
                [t / 3600 for t, _ in curve], [100 * busy for _, busy in curve], label=title, lw=1
            )
    panels["busy"].set(title="Simulated: mixed tasks on 9,408 nodes", xlabel="hours", ylabel="GPUs busy, %")
    panels["busy"].legend(frameon=False, loc="lower center")
    for axes in panels.values():
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    main(*sys.argv[1:])
