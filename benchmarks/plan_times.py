"""Times `ensemble plan` for the largest runs, and prints the table in docs/performance.md."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

GPU_RANK = {"cores_per_rank": 7, "gpus_per_rank": 1}
CASES = {
    "10 tasks of 384 ranks, 640 Summit nodes": (
        ("ornl.summit", 640),
        10 * [{"ranks": 384, "cores_per_rank": 1, "gpus_per_rank": 1}],
    ),
    "1 task of 75,776 ranks, 9,472 Frontier nodes": (
        ("ornl.frontier", 9472),
        [{"ranks": 75_776, **GPU_RANK}],
    ),
    "10,000 single ranks, 128 Frontier nodes": (("ornl.frontier", 128), 10_000 * [GPU_RANK]),
    "10,000 MPI tasks of 70 kinds, 128 Frontier nodes": (
        ("ornl.frontier", 128),
        [{"ranks": 2 + i % 7, "cores_per_rank": 1 + i % 5, "gpus_per_rank": i % 2} for i in range(10_000)],
    ),
}


def median_run(file: Path, *options: str) -> tuple[float, bytes]:
    """The seconds and the output of the middle one of three."""
    runs = []
    for _ in range(3):
        start = time.perf_counter()
        output = subprocess.check_output([sys.executable, "-m", "ensemble", "plan", file, *options])
        runs.append((time.perf_counter() - start, output))
    return sorted(runs)[1]


def main() -> None:
    print("| Run | Text | Lines | `--json` | Size |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "run.yaml")
        for title, ((machine, nodes), tasks) in CASES.items():
            resource = {"resource": machine, "project": "ABC123", "walltime": 60, "nodes": nodes}
            named = [{"name": f"t{i}", "command": "./solver", **task} for i, task in enumerate(tasks)]
            file.write_text(yaml.safe_dump({"resource": resource, "tasks": named}))
            (short, text), (long, data) = median_run(file), median_run(file, "--json")
            lines, size = len(text.splitlines()), len(data) / 1e6
            print(f"| {title} | {short:.1f} s | {lines} | {long:.1f} s | {size:.1f} MB |")


if __name__ == "__main__":
    main()
