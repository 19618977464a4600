"""Plays many seeds, or shows one step by step.

python -m tests.support.simulator --seeds 100000
python -m tests.support.simulator --replay 4711
"""

import argparse
import gc
import re
import sys
import time
from collections import Counter, defaultdict

from ensemble.pilot import garbage_collection
from tests.support.simulator.pools import has_pools
from tests.support.simulator.world import World


def play_seeds(seeds):
    """Returns how often each fault has happened, in how many seeds, and the seeds that have failed, by message."""
    times, seeds_with, failures = Counter(), Counter(), defaultdict(list)
    played = 0
    try:
        for seed in seeds:
            world = World(seed)
            try:
                world.play()
            except Exception as error:
                first_line = f"{type(error).__name__}: {error}".partition("\n")[0]
                failures[re.sub(r"\d[\da-f]*", "N", first_line)[:150]].append(seed)
            played += 1
            if not played % 200:
                gc.collect()  # A reader of summaries freezes all objects, which puts the collector off.
            times += world.faults.counts
            seeds_with.update(world.faults.counts.keys())
    except KeyboardInterrupt:
        pass
    return played, times, seeds_with, failures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--seeds", type=int, default=1000, help="how many to play; Ctrl-C reports on those so far"
    )
    parser.add_argument("--first", type=int, default=0, help="the seed to begin with")
    parser.add_argument(
        "--step",
        type=int,
        default=1,
        help="from seed to seed; each fourth has dependencies",
    )
    parser.add_argument("--pools", action="store_true", help="play only the seeds with pools, each seventh")
    parser.add_argument(
        "--replay", type=int, metavar="SEED", help="print each call, fault and record of one seed"
    )
    options = parser.parse_args()
    if options.replay is not None:
        World(options.replay, trace=print).play()
        return 0
    garbage_collection.collect_rarely()
    share = 7 if options.pools else 1
    seeds = range(options.first, options.first + share * options.seeds * options.step, options.step)
    played, times, seeds_with, failures = play_seeds(filter(has_pools, seeds) if options.pools else seeds)
    print(f"{'fault':32}{'times':>12}{'seeds':>10}")
    for kind in sorted(times, key=str.lower):
        print(f"{kind:32}{times[kind]:12,}{seeds_with[kind]:10,}")
    for message, seeds in failures.items():
        print(f"FAILED in {len(seeds):,}, such as {seeds[:5]}: {message}")
    failed = sum(map(len, failures.values()))
    print(f"{played:,} seeds in {time.process_time():.0f} s of CPU time; {failed:,} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
