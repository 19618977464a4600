"""Bootstraps a confidence interval for a median, in two batches on one allocation. Needs only Python."""

import random
import statistics
import sys

from ensemble import Executor


def simulate(seed):
    generator = random.Random(seed)
    return [generator.gauss(10, 2) for _ in range(1000)]


def resampled_median(samples, seed):
    return statistics.median(random.Random(seed).choices(samples, k=len(samples)))


resource = sys.argv[1] if len(sys.argv) > 1 else "local.localhost"
with Executor(resource, nodes=1, walltime=10) as pool:
    samples = [value for run in pool.map(simulate, range(8)) for value in run]
    # `samples` is stored once, however many calls take it.
    medians = sorted(pool.map(resampled_median, [samples] * 200, range(200)))

print(f"median {statistics.median(samples):.2f}, 95% interval {medians[5]:.2f} to {medians[-6]:.2f}")
