"""`xargs -P`: the limit, since it starts processes and keeps no record of them."""

from pathlib import Path

from comparison.contender import Contender, output_of
from comparison.work import OUTPUT, Work


def write_numbers(work: Work, directory: Path) -> str:
    file = directory / "numbers"
    file.write_text("".join(f"{number}\n" for number in range(work.tasks)))
    return str(file)


class Xargs(Contender):
    name = "xargs"

    def prepare(self, environments: Path) -> str:
        return output_of("xargs", "--version").splitlines()[0].split()[-1]

    def command(self, work: Work, setup: str, directory: Path) -> list[str]:
        slots = 1 if work.chain else work.slots
        # It cannot redirect, so output files cost it a shell a task.
        redirected = ["sh", "-c", f'exec "$0" >{OUTPUT}/$1.out 2>{OUTPUT}/$1.err'] if work.files else []
        return ["xargs", "-a", write_numbers(work, directory), "-n1", f"-P{slots}", *redirected, work.program]
