"""Measures what reading and checking large sweeps costs the client, and prints the table in docs/performance.md."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml

CHECK = """
import gc, sys
gc.disable()
from pathlib import Path
from ensemble.client.job import target
from ensemble.client.yaml_request import request_from_yaml
target.resolve(request_from_yaml(Path(sys.argv[1])))
"""
ROWS = 300_000


def numbers(count: int) -> dict[str, Any]:
    return {"n": {"from": 1, "to": count}}


def task(sweep: dict[str, Any], **fields: Any) -> dict[str, Any]:
    return {"name": "t{{n}}", "sweep": sweep, "command": "./md --seed {{n}} > out", **fields}


def stages(*tasks: dict[str, Any]) -> dict[str, Any]:
    return {"stages": [{"name": f"s{number}", "tasks": [each]} for number, each in enumerate(tasks)]}


ORDINARY = task(
    {"T": [300, 350]} | numbers(5_000_000),
    name="{{T}}-{{n}}",
    pre_exec=["export T={{T}}"],
    templates=["deck"],
    creates=["out"],
    download_output_data=["out > results/{{T}}-{{n}}"],
)
CASES = {
    "10,000,000 copies with `pre_exec`, a template, `creates` and staging": stages(ORDINARY),
    "300,000 rows of a CSV file with four columns": stages(task({"file": "cases.csv"}, arguments=["{{T}}"])),
    "300,000 copies, and a task `after` them": {
        "tasks": [task(numbers(ROWS)), {"command": "ls", "after": "t*"}]
    },
    "100,000 copies, and a task that links a file of each": stages(
        task(numbers(100_000)), {"command": "ls", "link_input_data": "{{sandbox:s0/*}}/out > {{n}}"}
    ),
    "100,000 copies with a value in `metadata`": stages(task(numbers(100_000), metadata={"seed": "{{n}}"})),
    "100,000 copies of a pipeline of one task": {
        "sweep": numbers(100_000),
        "tasks": [{"command": "./md {{n}}"}],
    },
}


def cost(*arguments: str | Path) -> str:
    """Runs Python, and returns its CPU time and its greatest memory as two cells."""
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    child = os.posix_spawn(sys.executable, [sys.executable, *arguments], os.environ, file_actions=quiet)
    _, status, used = os.wait4(child, 0)
    if status:
        sys.exit(f"this has failed: {arguments}")
    return f"{used.ru_utime + used.ru_stime:.1f} s | {used.ru_maxrss // 1024:,} MB"


def main() -> None:
    print("| File | Time | Memory |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "deck").write_text("seed {{n}}\n")
        with open(f"{directory}/cases.csv", "w") as table:
            table.write("n,T,material,note\n")
            table.writelines(f"{n},{200 + n % 70_000 / 100},{('Fe', 'Cu')[n % 2]},new\n" for n in range(ROWS))
        file = Path(directory, "run.yaml")
        for title, document in CASES.items():
            file.write_text(yaml.safe_dump(document, sort_keys=False))
            print(f"| {title} | {cost('-c', CHECK, file)} |")
        file.write_text("tasks:\n" + "".join(f"- command: ./md {n}\n" for n in range(100_000)))
        print(f"| 100,000 tasks written out one by one | {cost('-c', CHECK, file)} |")
        file.write_text(yaml.safe_dump(stages(task(numbers(ROWS)))))
        print(f"| all of `ensemble plan` for 300,000 copies | {cost('-m', 'ensemble', 'plan', file)} |")


if __name__ == "__main__":
    main()
