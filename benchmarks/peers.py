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
from comparison.options import add_peer_options, add_turn_options, common_parser, count, finish, is_due
from comparison.ours import Ensemble, Release
from comparison.parsl import Parsl
from comparison.results import Series
from comparison.work import SET_UP, Work
from comparison.xargs import Xargs

PEERS = {peer.name: peer for peer in (Xargs(), GnuParallel(), HyperQueue(), Parsl(), Dask(), EnTK())}
SETUPS = ("parallel:plain", "parallel:nested", "dask:threads", "dask:processes")
ROWS = {
    "pre_exec": "`export A=1`, then /bin/true, each with its own directory and output files",
    "source": "`source env.sh && module load app`, then /bin/true, each with its own directory and output files",
    "redirection": "`/bin/true < /dev/null > result.txt`, each with its own directory and output files",
    "bare": "/bin/true tasks, no output files",
    "files": "/bin/true tasks, each with its own output files",
    "chain": "a chain of one-task stages, with output files",
    "single": "one task, from command to exit, with output files",
    "detach": "`run --detach` of a sweep",
}
PRE_EXEC = {"pre_exec": "export A=1", "source": f"source ~/{SET_UP} && module load app"}


def parse_options() -> argparse.Namespace:
    parser = common_parser(__doc__, ROWS)
    add_peer_options(parser, list(PEERS), SETUPS)
    add_turn_options(parser)
    add = parser.add_argument
    add("--stages", type=count, default=500, help="the length of the chain")
    add("--sweep", type=count, default=300_000, help="the tasks that are submitted with --detach")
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
    size = {"chain": stages, "single": 1, "detach": options.sweep}.get(row, tasks)
    return Work(
        size,
        options.slots,
        files=row != "bare",
        chain=row == "chain",
        pre_exec=PRE_EXEC.get(row, ""),
        redirected=row == "redirection",
        detached=row == "detach",
    )


def setups_of(contender: Contender, work: Work, options: argparse.Namespace) -> list[str]:
    """Those of a contender's set-ups for this work that the options ask for."""
    if isinstance(contender, Ensemble):
        return list(contender.setups(work))
    if work.detached:
        return []
    name = contender.name
    return [setup for setup in contender.setups(work) if {name, f"{name}:{setup}"} & set(options.peers)]


def run_row(
    row: str, contenders: list[Contender], missing: dict[str, str], options: argparse.Namespace
) -> list[Series]:
    entries = []
    for contender in contenders:
        work = work_of(row, contender, options)
        for setup in setups_of(contender, work, options):
            series = Series(row, contender.name, setup, work.tasks, failure=missing.get(contender.name))
            entries.append((contender, work, series))
    # Round 0 is the audit. Each round starts one place further on, so that nobody is always first.
    for turn in range(options.repeats + 1):
        first = turn % len(entries)
        for contender, work, series in entries[first:] + entries[:first]:
            if not is_due(series, options):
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
            outcome = series.last if turn or series.failure else "audited"
            print(
                f"{row} {turn}/{options.repeats} {series.contender} ({series.setup}): {outcome}",
                file=sys.stderr,
            )
    return [series for _, _, series in entries]


def main() -> int:
    options = parse_options()
    options.scratch.mkdir(parents=True, exist_ok=True)
    chosen = {each.partition(":")[0] for each in options.peers}
    contenders: list[Contender] = [Ensemble(), *([Release(options.release)] if options.release else [])]
    contenders += [peer for name, peer in PEERS.items() if name in chosen]
    versions, missing = {}, {}
    for contender in contenders:
        try:
            versions[contender.name] = contender.prepare(options.environments)
        except Failure as failure:
            missing[contender.name] = f"missing: {failure}"
    titles = {row: title for row, title in ROWS.items() if row in options.rows}
    results = [series for row in titles for series in run_row(row, contenders, missing, options)]
    print(", ".join(map(" ".join, versions.items())) + f"; {options.slots} slots each.")
    return finish(options, titles, results, [], versions=versions)


if __name__ == "__main__":
    sys.exit(main())
