"""`xargs -P`: the limit, since it starts processes and keeps no record of them."""

from pathlib import Path

from comparison.contender import Contender, output_of
from comparison.work import BASH, OUTPUT, Work


def write_numbers(work: Work, directory: Path) -> str:
    file = directory / "numbers"
    file.write_text("".join(f"{number}\n" for number in range(work.tasks)))
    return str(file)


def in_own_directory(work: Work, number: str) -> str:
    """The text with which bash runs the task that `number` stands for."""
    return f"cd {OUTPUT}/{number} && exec >out 2>err && {work.script}"


def after_directories(numbers: str, command: list[str]) -> list[str]:
    """A command that first makes all the tasks' directories. A `mkdir` in each task would be one more process."""
    return ["sh", "-c", f'(cd {OUTPUT} && xargs -a "$0" mkdir) && exec "$@"', numbers, *command]


class Xargs(Contender):
    name = "xargs"

    def prepare(self, environments: Path) -> str:
        return output_of("xargs", "--version").splitlines()[0].split()[-1]

    def command(self, work: Work, setup: str, directory: Path) -> list[str]:
        slots = 1 if work.chain else work.slots
        numbers = write_numbers(work, directory)
        xargs = ["xargs", "-a", numbers, "-n1", f"-P{slots}"]
        if work.is_shell_text:
            return after_directories(numbers, [*xargs, BASH, "-c", in_own_directory(work, "$0")])
        # It cannot redirect, so output files cost it a shell a task.
        redirected = ["sh", "-c", f'exec "$0" >{OUTPUT}/$1.out 2>{OUTPUT}/$1.err'] if work.files else []
        return [*xargs, *redirected, work.program]
