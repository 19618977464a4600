"""Measures what it costs the pilot when many different shapes wait, on the simulated Frontier of simulated.py.

python -m benchmarks.shapes [--tasks N] [--nodes N] [--json FILE]

Each task has one of 700 shapes, drawn by chance. It is compared with as many tasks of one shape in the middle of those,
which take about the same part of the machine, and with as many tasks of one rank and one GPU.
"""

import argparse
import asyncio
import json
import random
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

from benchmarks.simulated import run, write_session
from ensemble.model.shape import WHOLE_GPU, RankShape, Shape
from ensemble.model.task import TaskSpec
from launch_methods.recipe import Program, Recipe


def shape(ranks: int, cores: int, gpus: int, memory_gb: int) -> Shape:
    return Shape((RankShape(ranks, cores=cores, gpus=gpus * WHOLE_GPU, memory_mb=1024 * memory_gb),))


CORES, GPUS, MEMORY_GB = range(1, 8), (0, 1), (1, 2, 4, 6, 8, 12, 16, 24, 32, 48)
MANY = [shape(*each) for each in product((1, 2, 4, 8, 16), CORES, GPUS, MEMORY_GB)]
MIDDLE = shape(6, 4, 1, 16)
ONE_GPU = shape(1, 7, 1, 0)


def rate(shapes: Sequence[Shape], tasks: int, nodes: int) -> float:
    """Returns the tasks that the pilot gets through in a second of CPU time."""
    dice = random.Random(1)
    specs = (
        TaskSpec(f"task.{n:06d}", dice.choice(shapes), Recipe((Program("./solver", ("--case", str(n))),)))
        for n in range(tasks)
    )
    with tempfile.TemporaryDirectory() as directory:
        write_session(Path(directory), specs)
        _, seconds = asyncio.run(run(Path(directory), nodes, 0, lambda uid: dice.uniform(30, 90)))
    return tasks / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", type=int, default=20_000)
    parser.add_argument("--nodes", type=int, default=500)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    runs = {f"{len(MANY)} shapes": MANY, "one shape of six ranks": [MIDDLE], "one rank, one GPU": [ONE_GPU]}
    rates: dict[str, float] = {}
    print(f"{options.tasks:,} tasks on {options.nodes:,} nodes")
    for title, shapes in runs.items():
        with ProcessPoolExecutor(1) as process:  # So that no run finds another's caches.
            rates[title] = process.submit(rate, shapes, options.tasks, options.nodes).result()
        many = next(iter(rates.values()))
        ratio = "" if shapes is MANY else f"; {len(MANY)} shapes run at {many / rates[title]:.2f} of that"
        print(f"  {title}: {rates[title]:,.0f} tasks/s{ratio}")
    if options.json:
        options.json.write_text(json.dumps(rates))


if __name__ == "__main__":
    main()
