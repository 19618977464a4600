"""GNU parallel. It knows no dependencies: a chain is one slot that halts at the first failure."""

import shlex
from pathlib import Path

from comparison.contender import Contender, Failure, output_of
from comparison.work import BASH, OUTPUT, Work
from comparison.xargs import after_directories, in_own_directory, write_numbers


class GnuParallel(Contender):
    name = "parallel"

    def prepare(self, environments: Path) -> str:
        version = output_of("parallel", "--version")
        if not version.startswith("GNU parallel"):
            raise Failure("the installed `parallel` is not GNU's")
        return version.split()[2]

    def setups(self, work: Work) -> tuple[str, ...]:
        # One Perl process is the bottleneck, so its manual suggests several for fast jobs.
        return ("plain",) if work.chain or work.tasks <= work.slots else ("plain", "nested")

    def command(self, work: Work, setup: str, directory: Path) -> list[str]:
        numbers = write_numbers(work, directory)
        if work.is_shell_text:
            command = self._command(work, setup, numbers, in_own_directory(work, "{}"))
            return ["env", f"PARALLEL_SHELL={BASH}", *after_directories(numbers, command)]
        redirections = f">{OUTPUT}/{{}}.out 2>{OUTPUT}/{{}}.err" if work.files else "{}"
        return self._command(work, setup, numbers, f"exec {shlex.quote(work.program)} {redirections}")

    def _command(self, work: Work, setup: str, numbers: str, task: str) -> list[str]:
        # Grouping would buffer every task's output in temporary files.
        parallel = ["parallel", "--ungroup", "--halt", "now,fail=1"]
        if setup == "plain":
            return [*parallel, f"-j{1 if work.chain else work.slots}", "-a", numbers, task]
        one_share_a_slot = [f"-j{work.slots}", "--pipepart", "--block", "-1", "-a", numbers]
        return [*parallel, *one_share_a_slot, "-q", "-I,,", *parallel, "-j1", task]

    def variables(self) -> dict[str, str]:
        return {"PARALLEL_SHELL": "/bin/sh"}
