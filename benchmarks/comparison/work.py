"""The work that every contender gets. The peers' timed scripts import this, so it stays light."""

import json
import os
import subprocess
import sys
from typing import Any, NamedTuple

BASH = "/bin/bash"
OUTPUT = "output"
"""Where a peer puts its tasks' files: one flat directory, unless each task has to have its own."""
RESULT = "result.txt"
"""The file in a task's directory to which a redirection writes."""
SET_UP = "env.sh"
"""A file in each run's home directory, which `pre_exec` may source."""
SET_UP_TEXT = """\
APPS=/opt/apps
module() {
    export A=1 PATH=$APPS/$2/bin:$PATH
    export MANPATH=$APPS/$2/man${MANPATH:+:$MANPATH}
}
"""


class Work(NamedTuple):
    tasks: int
    slots: int
    files: bool
    """Every task has its own stdout and stderr files. Otherwise no task has any."""
    chain: bool = False
    """Every task waits for the one before it."""
    program: str = "/bin/true"
    pre_exec: str = ""
    """A line of bash that runs before the program."""
    redirected: bool = False
    """The command redirects the program's input, and its output to `RESULT`."""
    detached: bool = False
    """The tasks are only submitted."""

    @property
    def is_shell_text(self) -> bool:
        """Whether every task is text for bash, which runs in a directory of its own."""
        return bool(self.pre_exec or self.redirected)

    @property
    def command(self) -> str:
        return f"{self.program} < /dev/null > {RESULT}" if self.redirected else self.program

    @property
    def script(self) -> str:
        """The whole task. With `-c`, bash becomes its last command, and so saves a process."""
        return f"{self.pre_exec} && {self.command}" if self.pre_exec else self.command


def received() -> tuple[Work, str]:
    """In a peer's script: the work, and the name of the set-up to do it with."""
    return Work(*json.loads(sys.argv[1])), sys.argv[2]


def announce(done: int) -> None:
    """In a peer's script: tells the harness how many tasks the peer saw succeed."""
    with open("done", "w") as file:
        file.write(str(done))


def task_options(work: Work) -> dict[str, Any]:
    """The keywords of `run_task`."""
    return {"program": work.program, "files": work.files, "script": work.script if work.is_shell_text else ""}


def run_task(number: int, _previous: object = None, *, program: str, files: bool, script: str) -> bool:
    """One task, for the peers that run Python functions. Only a `script` needs a shell."""
    if script:
        os.mkdir(directory := f"{OUTPUT}/{number}")
        with open(f"{directory}/out", "wb") as out, open(f"{directory}/err", "wb") as err:
            done = subprocess.run([BASH, "-c", script], cwd=directory, stdout=out, stderr=err, check=True)
        return done.returncode == 0
    if not files:
        return subprocess.run([program], check=True).returncode == 0
    with open(f"{OUTPUT}/{number}.out", "wb") as out, open(f"{OUTPUT}/{number}.err", "wb") as err:
        return subprocess.run([program], stdout=out, stderr=err, check=True).returncode == 0
