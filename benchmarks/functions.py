"""Times empty Python calls through `map`, start-up and shutdown included, beside Dask, Parsl and the standard library.

Needs what peers.py needs. Every contender has one worker for each CPU, and every result is checked.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from comparison.contender import Failure, last_line
from comparison.dask import Dask
from comparison.options import CPUS, absolute, common_parser, finish
from comparison.parsl import Parsl
from comparison.results import Series, Target, judge
from comparison.sealed import plain_environment, read_timing, seal

ROWS = {"calls": "empty Python calls through map"}
TARGETS = [
    Target("calls", "five times Dask distributed", 5, ("dask",)),
    Target("calls", "five times Parsl", 5, ("parsl",)),
]
SCRIPT = """\
def empty(n):
    return n

if __name__ == "__main__":
    inputs, slots = range({tasks}), {slots}
    {body}
    assert results == list(inputs)
"""
DASK = """import dask, distributed
    dask.config.set({{
        "distributed.scheduler.worker-saturation": float("inf"), "distributed.worker.profile.enabled": False
    }})
    with distributed.LocalCluster(dashboard_address=None, {}) as cluster, distributed.Client(cluster) as client:
        results = client.gather(client.map(empty, inputs))"""
# By contender: the peer whose environment it needs, its set-up, and its script.
CONTENDERS = {
    "ensemble": (
        None,
        "default",
        """from ensemble import Executor
    with Executor(cpus=slots) as pool:
        results = list(pool.map(empty, inputs))""",
    ),
    "ProcessPoolExecutor": (
        None,
        "default",
        """from concurrent.futures import ProcessPoolExecutor
    with ProcessPoolExecutor(slots) as pool:
        results = list(pool.map(empty, inputs))""",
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
        results = [future.result() for future in list(map(parsl.python_app(empty), inputs))]""",
    ),
}


def measure(python: str, body: str, tasks: int, timeout: float) -> float:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "calls.py").write_text(SCRIPT.format(tasks=tasks, slots=CPUS, body=body))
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


def main() -> int:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ensemble", "peers")
    parser, others = common_parser(__doc__, ROWS), list(CONTENDERS)[1:]
    parser.add_argument("--peers", nargs="*", choices=others, default=others, help="who runs beside Ensemble")
    parser.add_argument(
        "--environments", type=absolute, default=str(cache), metavar="DIR", help="where peers are installed"
    )
    options = parser.parse_args()
    results = [
        Series("calls", name, CONTENDERS[name][1], options.tasks) for name in ("ensemble", *options.peers)
    ]
    versions = {}
    # Round 0 installs, and warms the caches. Each round starts one place further on.
    for turn in range(options.repeats + 1):
        first = turn % len(results)
        for series in (each for each in results[first:] + results[:first] if not each.failure):
            peer, _, body = CONTENDERS[series.contender]
            try:
                if peer and turn == 0:
                    versions[peer.name] = peer.prepare(options.environments)
                tasks = options.tasks if turn else 10
                seconds = measure(peer.python if peer else sys.executable, body, tasks, options.timeout)
            except Failure as failure:
                series.fail(str(failure))
                continue
            if turn:
                series.runs.append(seconds)
                print(f"{turn}/{options.repeats} {series.contender}: {seconds:.3f} s", file=sys.stderr)
    print(", ".join([*map(" ".join, versions.items()), f"{CPUS} slots each."]))
    return finish(options, ROWS, results, [judge(target, results) for target in TARGETS], versions=versions)


if __name__ == "__main__":
    sys.exit(main())
