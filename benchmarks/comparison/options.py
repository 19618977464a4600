"""The options and the ending that the benchmark commands share."""

import argparse
import json
import os
import platform
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from comparison.results import Series, Verdict, as_json, show

CPUS = len(os.sched_getaffinity(0))


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def absolute(text: str) -> Path:
    return Path(text).expanduser().resolve()


def common_parser(description: str | None, rows: Collection[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description,
        epilog="Exits with 1 if a run failed or a contender is missing, but not for a missed target.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--rows", nargs="+", choices=list(rows), default=list(rows), help="the work to time")
    parser.add_argument("--tasks", type=count, default=10_000, help="the number of independent tasks")
    parser.add_argument("--repeats", type=count, default=3, help="timed runs of each contender")
    parser.add_argument("--timeout", type=count, default=900, help="seconds after which a run has failed")
    parser.add_argument("--json", type=absolute, metavar="FILE", help="also write every figure here")
    return parser


def add_peer_options(parser: argparse.ArgumentParser, peers: list[str], setups: Sequence[str] = ()) -> None:
    """`setups` are further choices, as PEER:SETUP, for a peer in only that set-up."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ensemble", "peers")
    add = parser.add_argument
    add("--peers", nargs="*", choices=[*peers, *setups], default=peers, help="who runs beside Ensemble")
    add("--slots", type=count, default=CPUS, help="tasks at a time, for every contender")
    add("--environments", type=absolute, default=str(cache), metavar="DIR", help="where peers are installed")
    add("--scratch", type=absolute, default=tempfile.gettempdir(), metavar="DIR", help="where runs write")


def add_turn_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--release", metavar="COMMIT", help="also run Ensemble as it was at this commit")
    add("--enough", type=count, metavar="SECONDS", help="do not repeat a contender whose runs add up to this")


def is_due(series: Series, options: argparse.Namespace) -> bool:
    """Whether a contender takes part in the next round."""
    return not series.failure and not (options.enough and sum(series.runs) >= options.enough)


def finish(
    options: argparse.Namespace,
    titles: dict[str, str],
    results: Sequence[Series],
    verdicts: Sequence[Verdict],
    **facts: Any,
) -> int:
    """Prints the tables, writes the JSON file, and returns the exit status."""
    machine = f"{CPUS} CPUs, {platform.platform()}, Python {platform.python_version()}"
    print(f"{machine}. Whole-command wall time, median of up to {options.repeats} interleaved runs.")
    show(titles, results, verdicts)
    if options.json:
        data = {"machine": machine, "options": vars(options), **facts, **as_json(results, verdicts)}
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps(data, indent=2, default=str) + "\n")
    return int(any(series.failure for series in results))
