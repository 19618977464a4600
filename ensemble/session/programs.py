"""Names the programs that tasks take from `PATH` or an absolute path, and reads what a job has found for them.

They are no inputs of an incremental run. A job records each once, since thousands of tasks run the same.
"""

import contextlib
from typing import NamedTuple

import msgspec

from ensemble.session.directory import JobFiles
from launch_methods import command, shell
from launch_methods.recipe import Program, Recipe, Word


class Wanted(NamedTuple):
    name: str
    search_paths: tuple[Word, ...]
    """What the task's `environment` sets `PATH` to, in turn."""


class FoundProgram(msgspec.Struct, frozen=True):
    """Says which file a name stood for. It is one line of a job's `programs.jsonl`."""

    wanted: Wanted
    path: str
    digest: str
    time: float
    host: str


def wanted_by(recipe: Recipe, program: Program) -> Wanted | None:
    """Returns what there is to look up for one of a task's programs, if anything."""
    name = command.first_word(program.executable)
    if name.startswith("/"):
        return Wanted(name, ())
    if not name or "/" in name or name in shell.BUILTINS:
        return None
    variables = recipe.environment + program.environment
    return Wanted(name, tuple([value for key, value in variables if key == "PATH"]) if variables else ())


def read(files: JobFiles) -> dict[Wanted, list[FoundProgram]]:
    """Returns the versions of each program that a job has seen, from the first to the latest."""
    found: dict[Wanted, list[FoundProgram]] = {}
    with contextlib.suppress(OSError):
        for line in files.programs.read_bytes().splitlines():
            with contextlib.suppress(msgspec.DecodeError, UnicodeError):  # A crash can leave half a line.
                program = msgspec.json.decode(line, type=FoundProgram)
                found.setdefault(program.wanted, []).append(program)
    return found
