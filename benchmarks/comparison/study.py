"""A study that is run again after edits, as Ensemble's and as Snakemake's users write it.

Both run the same shell commands in the same directory. Each row of cases.csv is a task that writes its value to a file,
and a gather adds those up. The files' times show what a contender has really run.
"""

import csv
import io
import os
from pathlib import Path

import yaml

from comparison.contender import Failure, PythonPeer, expect, output_of
from comparison.measure import timed
from comparison.ours import ENSEMBLE, Ensemble

ECHO_CASE = "echo {value} >out/{n}.txt"
"""Ensemble starts this one without a shell."""
SHELL_CASE = "echo {value} | cat >out/{n}.txt"
COPY_CASE = "cp values/{value} out/{n}.txt"
"""For a study with a gather. It needs no shell, which shortens the untimed first run of a large one."""
GATHER = "grep -rh . out | awk '{ sum += $1 } END { print sum }' >sum.txt"
VALUES = 100

SNAKEFILE = """\
import csv

with open("cases.csv") as lines:
    VALUES = {{row["n"]: row["value"] for row in csv.DictReader(lines)}}

rule all:
    input: [f"out/{{n}}.txt" for n in VALUES]
{gather}
rule case:
    output: "out/{{n}}.txt"
    params: value=lambda wildcards: VALUES[wildcards.n]
    shell: {case!r}
"""


class Study:
    """One contender's copy of the study."""

    def __init__(
        self, runner: "Runner", directory: Path, tasks: int, command: str, slots: int, timeout: float
    ) -> None:
        self.runner, self.directory, self.command, self.slots = runner, directory, command, slots
        self.values = {str(n): n % VALUES for n in range(1, tasks + 1)}
        self.gathers, self.timeout = command == COPY_CASE, timeout
        (directory / "out").mkdir(parents=True)
        (directory / "values").mkdir()
        for value in range(VALUES):
            (directory / "values" / str(value)).write_text(f"{value}\n")
        self._write_cases()
        runner.describe(self)

    def file(self, case: str) -> Path:
        return self.directory / "out" / f"{case}.txt"

    @property
    def middle(self) -> str:
        """The case that gets edited."""
        return str((len(self.values) + 1) // 2)

    def run_all(self) -> float:
        seconds = self.run([*self.values, *(["gather"] if self.gathers else [])])
        expect("right files", sum(self._is_right(case) for case in self.values), len(self.values))
        self.runner.check_results(self)
        return seconds

    def run_unchanged(self) -> float:
        return self.run([])

    def run_with_one_change(self) -> float:
        self.values[self.middle] = (self.values[self.middle] + 1) % VALUES
        self._write_cases()
        return self.run([self.middle, "gather"])

    def run(self, due: list[str], *arguments: str) -> float:
        """Returns the seconds of the contender's command, which has to run exactly the tasks that are `due`."""
        before = self._times()
        argv = [*self.runner.command_for(self), *arguments]
        seconds = timed(argv, self.directory, self.runner.variables(), self.timeout).seconds
        found = [task for task, time in self._times().items() if time != before.get(task)]
        expect("tasks run", len(found), len(due))
        if set(found) != set(due):
            raise Failure("other tasks have run than those that were due")
        if "gather" in due:
            expect("as the sum", int((self.directory / "sum.txt").read_text()), sum(self.values.values()))
        return seconds

    def _times(self) -> dict[str, int]:
        """Returns, by task, when its file was written."""
        with os.scandir(self.directory / "out") as files:
            times = {file.name.removesuffix(".txt"): file.stat().st_mtime_ns for file in files}
        total = self.directory / "sum.txt"
        return times | ({"gather": total.stat().st_mtime_ns} if total.exists() else {})

    def _is_right(self, case: str) -> bool:
        return self.file(case).exists() and self.file(case).read_text() == f"{self.values[case]}\n"

    def _write_cases(self) -> None:
        rows = "".join(f"{case},{value}\n" for case, value in self.values.items())
        (self.directory / "cases.csv").write_text(f"n,value\n{rows}")


class IncrementalEnsemble(Ensemble):
    setup = "default"

    def describe(self, study: Study) -> None:
        case = {
            "name": "case-{{n}}",
            "sweep": {"file": "cases.csv"},
            "command": study.command.format(n="{{n}}", value="{{value}}"),
            "creates": ["out/{{n}}.txt"],
        }
        if study.gathers:
            tasks = [case, {"name": "gather", "after": "case-*", "command": GATHER, "creates": ["sum.txt"]}]
        else:
            tasks = [case | {"results": {"found": {"file": "out/{{n}}.txt", "match": r"^(\d+)"}}}]
        resource = {"resource": "local.localhost", "cpus": study.slots}
        document = {"resource": resource, "defaults": {"workdir": "{{here}}"}, "tasks": tasks}
        (study.directory / "study.yaml").write_text(yaml.safe_dump(document))

    def command_for(self, study: Study) -> list[str]:
        return [*ENSEMBLE, "run", "study.yaml", "--incremental"]

    def finish(self, study: Study) -> None:
        study.run_all()

    def check_results(self, study: Study) -> None:
        if not study.gathers:
            (session,) = (file.parent for file in study.directory.glob("sessions/*/session.json"))
            rows = csv.DictReader(io.StringIO(output_of(*ENSEMBLE, "results", session, "--csv")))
            right = sum(row["found"] == str(study.values[row["n"]]) for row in rows)
            expect("right results", right, len(study.values))


class Snakemake(PythonPeer):
    name = distribution = "snakemake"
    setup = "greedy"

    def describe(self, study: Study) -> None:
        command = GATHER.replace("{", "{{").replace("}", "}}")
        gather = f'    output: "sum.txt"\n    shell: {command!r}\n' if study.gathers else ""
        case = study.command.format(n="{wildcards.n}", value="{params.value}")
        (study.directory / "Snakefile").write_text(SNAKEFILE.format(gather=gather, case=case))

    def command_for(self, study: Study) -> list[str]:
        # The default scheduler starts a solver for each choice of jobs, which these have no use for.
        options = ["--cores", str(study.slots), "--scheduler", self.setup, "--quiet", "all"]
        options += [
            "--max-checksum-file-size",
            "0",
        ]  # Or the gather would have all its inputs read once more.
        return [self.python, "-m", "snakemake", *options, "--"]

    def finish(self, study: Study) -> None:
        """Leaves the files of a finished study, without the hour that it takes to run 100,000 jobs.

        Only the case that gets edited really runs. The others have no records to be read, which spares Snakemake time.
        """
        for case, value in study.values.items():
            if case != study.middle:
                study.file(case).write_text(f"{value}\n")
        study.run([study.middle], os.path.relpath(study.file(study.middle), study.directory))
        (study.directory / "sum.txt").write_text(f"{sum(study.values.values())}\n")

    def check_results(self, study: Study) -> None:
        """Snakemake takes no values from files."""


Runner = IncrementalEnsemble | Snakemake
