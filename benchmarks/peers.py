"""Runs Ensemble beside its peers on the same work, and prints the ratios.

Needs Linux with `unshare` and `ip`, and root or user namespaces. The Python peers are installed on first use;
GNU parallel comes from the system (apt-get install parallel).
"""

import argparse
import shutil
import sys

from comparison.contender import Contender, Failure
from comparison.dask import Dask
from comparison.entk import EnTK
from comparison.gnu_parallel import GnuParallel
from comparison.hyperqueue import HyperQueue
from comparison.measure import audit, measure
from comparison.options import add_peer_options, common_parser, count, finish
from comparison.ours import Ensemble
from comparison.parsl import Parsl
from comparison.results import Series, Target, judge
from comparison.work import Work
from comparison.xargs import Xargs

PEERS = {peer.name: peer for peer in (Xargs(), GnuParallel(), HyperQueue(), Parsl(), Dask(), EnTK())}
ROWS = {
    "bare": "/bin/true tasks, no output files",
    "files": "/bin/true tasks, each with its own output files",
    "chain": "a chain of one-task stages, with output files",
    "single": "one task, from command to exit, with output files",
}
TARGETS = [
    Target("bare", "0.7 of the rate of xargs", 0.7, ("xargs",)),
    Target("bare", "twice the best peer", 2, ("parallel", "hyperqueue", "parsl", "dask")),
    Target("files", "1.5 times the best peer", 1.5, ("parallel", "hyperqueue", "parsl", "dask", "entk")),
    Target("files", "100 times EnTK", 100, ("entk",)),
    Target(
        "chain", "half the best peer's time a step", 2, ("parallel", "hyperqueue", "parsl", "dask", "entk")
    ),
    Target("single", "less time than any workflow peer", 1, ("hyperqueue", "parsl", "dask", "entk")),
    Target("single", "a twentieth of EnTK's time", 20, ("entk",)),
]


def parse_options() -> argparse.Namespace:
    parser = common_parser(__doc__, ROWS)
    add_peer_options(parser, list(PEERS))
    add = parser.add_argument
    add("--stages", type=count, default=500, help="the length of the chain")
    add("--entk-tasks", type=count, default=500, help="the most independent tasks that EnTK gets")
    add("--entk-stages", type=count, default=20, help="the longest chain that EnTK gets")
    options = parser.parse_args()
    if shutil.which("unshare") is None:
        parser.error("this needs `unshare`, from util-linux")
    return options


def work_of(row: str, contender: Contender, options: argparse.Namespace) -> Work:
    tasks, stages = options.tasks, options.stages
    if isinstance(contender, EnTK):
        tasks, stages = min(tasks, options.entk_tasks), min(stages, options.entk_stages)
    size = {"chain": stages, "single": 1}.get(row, tasks)
    return Work(size, options.slots, files=row != "bare", chain=row == "chain")


def run_row(
    row: str, contenders: list[Contender], missing: dict[str, str], options: argparse.Namespace
) -> list[Series]:
    entries = []
    for contender in contenders:
        work = work_of(row, contender, options)
        for setup in contender.setups(work):
            series = Series(row, contender.name, setup, work.tasks, failure=missing.get(contender.name))
            entries.append((contender, work, series))
    # Round 0 is the audit. Each round starts one place further on, so that nobody is always first.
    for turn in range(options.repeats + 1):
        first = turn % len(entries)
        for contender, work, series in entries[first:] + entries[:first]:
            if series.failure:
                continue
            try:
                if turn == 0:
                    audit(contender, series.setup, work, options.scratch, options.timeout)
                else:
                    series.runs.append(
                        measure(contender, series.setup, work, options.scratch, options.timeout)
                    )
            except Failure as failure:
                series.fail(str(failure))
            outcome = series.failure or (f"{series.runs[-1]:.3f} s" if turn else "audited")
            print(
                f"{row} {turn}/{options.repeats} {series.contender} ({series.setup}): {outcome}",
                file=sys.stderr,
            )
    return [series for _, _, series in entries]


def main() -> int:
    options = parse_options()
    options.scratch.mkdir(parents=True, exist_ok=True)
    contenders = [Ensemble(), *(peer for name, peer in PEERS.items() if name in options.peers)]
    versions, missing = {}, {}
    for contender in contenders:
        try:
            versions[contender.name] = contender.prepare(options.environments)
        except Failure as failure:
            missing[contender.name] = f"missing: {failure}"
    titles = {row: title for row, title in ROWS.items() if row in options.rows}
    results = [series for row in titles for series in run_row(row, contenders, missing, options)]
    verdicts = [judge(target, results) for target in TARGETS if target.row in titles]
    print(", ".join(map(" ".join, versions.items())) + f"; {options.slots} slots each.")
    return finish(options, titles, results, verdicts, versions=versions)


if __name__ == "__main__":
    sys.exit(main())
