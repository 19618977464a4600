"""Times Python calls, start-up and shutdown included, beside Dask, Parsl and the standard library.

Needs what peers.py needs. Every contender has one worker for each CPU, and every result is checked.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from comparison.contender import Failure, last_line
from comparison.dask import Dask
from comparison.options import CPUS, absolute, add_turn_options, common_parser, count, finish, is_due
from comparison.ours import Release
from comparison.parsl import Parsl
from comparison.results import OURS, RELEASE, Series
from comparison.sealed import plain_environment, read_timing, seal

ROWS = {
    "calls": "empty Python calls through map",
    "submit": "empty Python calls, each through submit",
    "uneven": "calls through map, of which a few sleep: 16 scattered ones and the last 16, for 0.1 s each",
    "chain": "calls that each take the future of the one before",
}
EMPTY = """\
def call(n):
    return n
"""
NEXT = """\
def call(n):
    return n + 1
"""
# The long calls at the end follow thousands of short ones, so they would all land in one batch of a fixed size.
UNEVEN = """\
import time

def call(n):
    if n % {spacing} == {spacing} // 2 or n >= {tasks} - 16:
        time.sleep(0.1)
    return n
"""
SCRIPT = """\
{function}
if __name__ == "__main__":
    inputs, slots = range({tasks}), {slots}
    {body}
    assert results == list(inputs)
"""
ENSEMBLE = """from ensemble import Executor
    with Executor(cpus=slots) as pool:
        results = list(pool.map(call, inputs))"""
DASK = """import dask, distributed
    dask.config.set({{
        "distributed.scheduler.worker-saturation": float("inf"), "distributed.worker.profile.enabled": False
    }})
    with distributed.LocalCluster(dashboard_address=None, {}) as cluster, distributed.Client(cluster) as client:
        results = client.gather(client.map(call, inputs))"""
# By contender: the peer whose environment it needs, its set-up, and its script.
CONTENDERS = {
    OURS: (None, "default", ENSEMBLE),
    RELEASE: (None, "default", ENSEMBLE),
    "ProcessPoolExecutor": (
        None,
        "default",
        """from concurrent.futures import ProcessPoolExecutor
    with ProcessPoolExecutor(slots) as pool:
        results = list(pool.map(call, inputs))""",
    ),
    "dask": (Dask(), "processes", DASK.format('host="127.0.0.1", n_workers=slots, threads_per_worker=1')),
    "dask in one process": (
        Dask(),
        "threads",
        DASK.format("processes=False, n_workers=1, threads_per_worker=slots"),
    ),
    "parsl": (
        Parsl(),
        "prefetch, no logs",
        """import parsl
    from parsl.executors import HighThroughputExecutor
    from parsl.launchers import SimpleLauncher
    from parsl.logconfigs.noop import NoopLogging
    from parsl.providers import LocalProvider

    provider = LocalProvider(launcher=SimpleLauncher(), init_blocks=1, min_blocks=1, max_blocks=1)
    executor = HighThroughputExecutor(
        address="127.0.0.1", max_workers_per_node=slots, prefetch_capacity=32 * slots, encrypted=False,
        provider=provider,
    )
    config = parsl.Config(
        executors=[executor], strategy="none", strategy_period=0.05, initialize_logging=NoopLogging(),
        usage_tracking=0,
    )
    with parsl.load(config):
        results = [future.result() for future in list(map(parsl.python_app(call), inputs))]""",
    ),
}
TAKE_NO_FUTURES = ("ProcessPoolExecutor", RELEASE)


def script_of(row: str, body: str, tasks: int) -> str:
    if row == "submit":  # Parsl's calls are made one by one in any case.
        one_by_one = "[future.result() for future in [{}.submit(call, n) for n in inputs]]"
        body = body.replace("list(pool.map(call, inputs))", one_by_one.format("pool"))
        body = body.replace("client.map(call, inputs)", "[client.submit(call, n) for n in inputs]")
    if row == "chain":
        return chain_of(body, tasks)
    function = UNEVEN.format(tasks=tasks, spacing=max(1, tasks // 16)) if row == "uneven" else EMPTY
    return SCRIPT.format(function=function, tasks=tasks, slots=CPUS, body=body)


def chain_of(body: str, length: int) -> str:
    """Returns a script that submits a whole chain, and then waits for its end."""
    start, _, last = body.rpartition("\n")
    executor = "client" if "client" in last else "pool"
    app = "parsl.python_app(call)" if "parsl" in last else f"partial({executor}.submit, call)"
    lines = (
        f"future, step = 0, {app}",
        "for _ in inputs:",
        "    future = step(future)",
        "results = list(range(future.result()))",
    )
    body = "\n        ".join([start, *lines])
    return SCRIPT.format(
        function=f"from functools import partial\n{NEXT}", tasks=length, slots=CPUS, body=body
    )


def measure(python: str, script: str, timeout: float) -> float:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "calls.py").write_text(script)
        variables = dict(plain_environment(directory))
        variables["PATH"] = f"{os.path.dirname(python)}:{variables['PATH']}"
        argv = seal([python, "calls.py"], result := directory / "timing.json")
        try:
            done = subprocess.run(
                argv,
                cwd=directory,
                env=variables,
                capture_output=True,
                text=True,
                timeout=timeout,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise Failure(f"not finished after {timeout:g} s") from None
        if (timing := read_timing(result)) is None or timing.status != 0:
            raise Failure(last_line(done.stderr))
        return timing.seconds


def run_row(
    row: str, pythons: dict[str, str], missing: dict[str, str], options: argparse.Namespace
) -> list[Series]:
    tasks = options.length if row == "chain" else options.tasks
    results = [
        Series(row, name, CONTENDERS[name][1], tasks, failure=missing.get(name))
        for name in (*pythons, *missing)
        if row != "chain" or name not in TAKE_NO_FUTURES
    ]
    for turn in range(options.repeats):  # Each round starts one place further on.
        first = turn % len(results)
        for series in (each for each in results[first:] + results[:first] if is_due(each, options)):
            script = script_of(row, CONTENDERS[series.contender][2], tasks)
            try:
                series.runs.append(measure(pythons[series.contender], script, options.timeout))
            except Failure as failure:
                series.fail(str(failure))
            print(f"{row} {turn + 1}/{options.repeats} {series.contender}: {series.last}", file=sys.stderr)
    return results


def main() -> int:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ensemble", "peers")
    parser, others = (
        common_parser(__doc__, ROWS),
        [name for name in CONTENDERS if name not in (OURS, RELEASE)],
    )
    parser.add_argument("--peers", nargs="*", choices=others, default=others, help="who runs beside Ensemble")
    parser.add_argument(
        "--environments", type=absolute, default=str(cache), metavar="DIR", help="where peers are installed"
    )
    parser.add_argument("--length", type=count, default=500, help="the calls in the chain")
    add_turn_options(parser)
    options = parser.parse_args()
    pythons, versions, missing = {}, {}, {}
    for name in (OURS, *([RELEASE] if options.release else []), *options.peers):
        peer, _, body = CONTENDERS[name]
        installed = Release(options.release) if name == RELEASE else peer
        try:
            if installed:
                versions[installed.name] = installed.prepare(options.environments)
            python = installed.python if installed else sys.executable
            measure(python, script_of("calls", body, 10), options.timeout)  # This warms the caches.
            pythons[name] = python
        except Failure as failure:
            missing[name] = f"missing: {failure}"
    titles = {row: title for row, title in ROWS.items() if row in options.rows}
    results = [series for row in titles for series in run_row(row, pythons, missing, options)]
    print(", ".join([*map(" ".join, versions.items()), f"{CPUS} slots each."]))
    return finish(options, titles, results, [], versions=versions)


if __name__ == "__main__":
    sys.exit(main())
