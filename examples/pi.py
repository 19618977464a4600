"""Estimates pi: four tasks throw darts at the same time, and a fifth adds up their hits."""

import sys
from pathlib import Path

from ensemble import AppManager, Pipeline, Stage, Task

DARTS = 200_000
THROW = f"""
import random, sys
random.seed(sys.argv[1])
print(sum(random.random() ** 2 + random.random() ** 2 < 1 for _ in range({DARTS})))
"""
ADD_UP = f"""
import sys
hits = [int(open(name).read()) for name in sys.argv[1:]]
print(4 * sum(hits) / len(hits) / {DARTS})
"""

throws = [
    Task(
        name=f"seed-{seed}",
        executable=sys.executable,
        arguments=["-c", THROW, seed],
        stdout=f"../hits-{seed}",
    )
    for seed in range(4)
]
total = Task(
    name="total",
    executable=sys.executable,
    arguments=["-c", ADD_UP, *(f"$SHARED/hits-{seed}" for seed in range(4))],
    stdout="pi.txt",
)

manager = AppManager(on_failure="abort")
manager.resource_desc = {"resource": "local.localhost"}
manager.workflow = [Pipeline(name="pi", stages=[Stage("throw", throws), Stage("add", total)])]
manager.run()
print("pi is about", Path(total.path, "pi.txt").read_text().strip())
