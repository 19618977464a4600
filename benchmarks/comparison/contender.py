"""What the harness needs to know about a program that runs tasks."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from comparison.work import OUTPUT, RESULT, Work

HERE = Path(__file__).resolve().parent


class Failure(Exception):
    """Why a contender has no figure."""


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:200] or "no output"


def output_of(*argv: str | Path) -> str:
    try:
        done = subprocess.run(argv, capture_output=True, text=True, check=False)
    except OSError as error:
        raise Failure(f"cannot run {argv[0]}: {error.strerror}") from None
    if done.returncode != 0:
        raise Failure(f"{Path(argv[0]).name} failed: {last_line(done.stderr)}")
    return done.stdout


def expect(what: str, found: int, wanted: int) -> None:
    if found != wanted:
        raise Failure(f"{found} {what} instead of {wanted}")


class Contender:
    name: str
    task_directories = f"{OUTPUT}/*"
    """A pattern for the directories in which its tasks run, where they have their own."""

    def prepare(self, environments: Path) -> str:
        """Makes the contender ready to run, and returns its version."""
        raise NotImplementedError

    def setups(self, work: Work) -> tuple[str, ...]:
        """The set-ups worth trying; the fastest counts. There is none for work that it cannot do."""
        return ("default",)

    def command(self, work: Work, setup: str, directory: Path) -> list[str]:
        """Writes any input into `directory`, and returns the command to be timed there."""
        raise NotImplementedError

    def variables(self) -> dict[str, str]:
        return {}

    def check(self, work: Work, directory: Path) -> None:
        """After a command that exited with 0: raises `Failure` unless the work was done."""
        expect("output files", self.count_files(work, directory), 2 * work.tasks if work.files else 0)
        expect("redirected files", len(self.results(directory)), work.tasks if work.redirected else 0)

    def count_files(self, work: Work, directory: Path) -> int:
        if work.is_shell_text:
            return sum(1 for name in ("out", "err") for _ in directory.glob(f"{OUTPUT}/*/{name}"))
        return len(os.listdir(directory / OUTPUT))

    def results(self, directory: Path) -> list[Path]:
        """The files that the tasks' redirections have made."""
        return list(directory.glob(f"{self.task_directories}/{RESULT}"))


class PythonPeer(Contender):
    """A peer with a virtual environment of its own, in which its module is run as the timed script."""

    distribution: str
    environment: Path

    def prepare(self, environments: Path) -> str:
        self.environment = environments / self.name
        requirements = HERE / "requirements" / f"{self.name}.txt"
        # Written last, so that an interrupted or outdated installation is made again.
        installed = self.environment / "installed.txt"
        wanted = f"# {sys.version}\n{requirements.read_text()}"
        if not installed.exists() or installed.read_text() != wanted:
            print(f"installing {self.name} in {self.environment}", file=sys.stderr)
            if (self.environment / "pyvenv.cfg").exists():
                shutil.rmtree(self.environment)
            output_of(sys.executable, "-m", "venv", self.environment)
            output_of(self.python, "-m", "pip", "install", "--disable-pip-version-check", "-r", requirements)
            installed.write_text(wanted)
        question = f"from importlib.metadata import version; print(version({self.distribution!r}))"
        return output_of(self.python, "-c", question).strip()

    @property
    def python(self) -> str:
        return str(self.environment / "bin" / "python")

    def command(self, work: Work, setup: str, directory: Path) -> list[str]:
        return [self.python, "-m", type(self).__module__, json.dumps(work), setup]

    def variables(self) -> dict[str, str]:
        return {
            "VIRTUAL_ENV": str(self.environment),
            "PATH": f"{self.environment / 'bin'}:{os.environ['PATH']}",
            "PYTHONPATH": str(HERE.parent),
        }

    def check(self, work: Work, directory: Path) -> None:
        done = directory / "done"
        expect("tasks done", int(done.read_text()) if done.exists() else 0, work.tasks)
        super().check(work, directory)
