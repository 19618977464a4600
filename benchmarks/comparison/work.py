"""The work that every contender gets. The peers' timed scripts import this, so it stays light."""

import json
import subprocess
import sys
from typing import NamedTuple

OUTPUT = "output"
"""Where a peer puts its tasks' files: one flat directory, which costs less than a sandbox a task."""


class Work(NamedTuple):
    tasks: int
    slots: int
    files: bool
    """Every task has its own stdout and stderr files. Otherwise no task has any."""
    chain: bool = False
    """Every task waits for the one before it."""
    program: str = "/bin/true"


def received() -> tuple[Work, str]:
    """In a peer's script: the work, and the name of the set-up to do it with."""
    return Work(*json.loads(sys.argv[1])), sys.argv[2]


def announce(done: int) -> None:
    """In a peer's script: tells the harness how many tasks the peer saw succeed."""
    with open("done", "w") as file:
        file.write(str(done))


def run_task(number: int, _previous: object = None, *, program: str, files: bool) -> bool:
    """One task, for the peers that run Python functions. It needs no shell."""
    if not files:
        return subprocess.run([program], check=True).returncode == 0
    with open(f"{OUTPUT}/{number}.out", "wb") as out, open(f"{OUTPUT}/{number}.err", "wb") as err:
        return subprocess.run([program], stdout=out, stderr=err, check=True).returncode == 0
