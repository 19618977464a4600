"""Compiles tasks that need no YAML: the words of one command, or the lines of a list of commands."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from ensemble import paths
from ensemble.exceptions import Refused
from ensemble.model.task import SweptTasks, TaskSpec
from ensemble.workflow import identity
from ensemble.workflow.compile import TaskProblem, compile_task
from ensemble.workflow.description import TaskFields
from ensemble.workflow.fields import Verbatim
from ensemble.workflow.sweeps.folding import of_texts, stage_tasks
from ensemble.workflow.yaml.shellscan import ends_in_prose
from ensemble.workflow.yaml.sweep import MAX_TASKS
from resource_configs import textfile
from resource_configs.errors import ConfigError
from resource_configs.mistakes import ValidationError, first_mistake

STDIN = Path("-")
_OPTIONS = {"executable": "the command", "arguments": "the command", "workdir": "the current directory"}
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*DISBATCH\b", re.MULTILINE)


@dataclass(frozen=True)
class Commands:
    """Holds tasks that run in the current directory, and the list that they are from, if there is one."""

    tasks: tuple[TaskSpec, ...] | SweptTasks
    file: Path | None = None
    text: str | None = None
    line_numbers: Sequence[int] = ()
    """One for each task."""
    warnings: Sequence[str] = ()

    def place(self, uid: str) -> str:
        """Returns where a task is written, as the start of a message."""
        position = identity.number_of(uid)
        if position is None or position >= len(self.line_numbers):
            return ""
        return f"{self.file or 'stdin'}:{self.line_numbers[position]}: "


def of_words(words: Sequence[str], fields: Mapping[str, str]) -> Commands:
    """Returns the task that runs exactly these words. `fields` has the task's options, by their names in YAML."""
    program, *arguments = words
    if not program.strip():
        raise Refused("the command is empty. Give a program after `--`.")
    if not arguments and " " in program and not os.path.exists(program):
        raise Refused(
            "the command is one word with spaces in it, and no file has that name. Drop the quotes, or for shell "
            "text write: -- bash -c 'TEXT'"
        )
    # In quotes even where `shlex` would leave them out, since the shell takes `a=b` for an assignment.
    executable = program if re.fullmatch(r"[\w./+-]+", program) else "'" + program.replace("'", "'\\''") + "'"
    task = _compile({**fields, "executable": executable, "arguments": list(map(Verbatim, arguments))})
    return Commands((task,))


def of_lines(file: Path, fields: Mapping[str, str]) -> Commands:
    """Returns one task for each line of shell text. Its name is the given one, or `line`, with the line's number."""
    model = _compile({**fields, "executable": ":"})
    place, prefix = "stdin" if file == STDIN else str(file), model.name or "line"
    try:
        text = textfile.read_stream(sys.stdin.buffer, place) if file == STDIN else textfile.read_text(file)
    except ConfigError as error:
        raise Refused(str(error)) from None
    recipe, program = model.recipe, model.recipe.programs[0]
    numbers, lines = _command_lines(text, place)

    def task(number: str, line: str) -> TaskSpec:
        own = replace(recipe, programs=(replace(program, executable=line),))
        return replace(model, name=f"{prefix}-{number}", recipe=own)

    labels = list(map(str, numbers))
    tasks = stage_tasks([of_texts(task, labels, lines) if len(lines) > 1 else task(labels[0], lines[0])])
    warnings = []
    if found := _DIRECTIVE.search(text):
        number = text.count("\n", 0, found.start()) + 1
        warnings.append(f"{place}:{number}: disBatch's directives are comments here, and have no effect.")
    return Commands(tasks, None if file == STDIN else file, text, numbers, warnings)


def _command_lines(text: str, place: str) -> tuple[list[int], list[str]]:
    """Returns the numbers of the lines that are commands, and those lines."""
    if text.startswith("{\\rtf"):
        raise Refused(f"{place}: it is rich text. Save it as plain text.")
    numbers: list[int] = []
    lines: list[str] = []
    for number, line in _stripped_lines(text):
        if line.endswith("\\") and _continues(line):
            raise Refused(
                f"{place}:{number}: the line ends in a backslash, but each line is a task of its own. Join the lines."
            )
        if len(lines) == MAX_TASKS:
            raise Refused(f"{place}:{number}: the limit is {MAX_TASKS:,} commands. Split the list.")
        numbers.append(number)
        lines.append(line)
    if not lines:
        raise Refused(f"{place}: there is no command in it. Write one on each line.")
    return numbers, lines


def _stripped_lines(text: str) -> Iterator[tuple[int, str]]:
    # Not `splitlines`, which also splits at characters that an editor counts no line for.
    for number, written in enumerate(text.split("\n"), 1):
        if (line := written.strip()) and not line.startswith("#"):
            yield number, line


def _continues(line: str) -> bool:
    return (len(line) - len(line.rstrip("\\"))) % 2 == 1 and not ends_in_prose(line)


def _compile(fields: Mapping[str, object]) -> TaskSpec:
    try:
        directory = str(paths.current_directory())
        return compile_task(
            identity.uid("task", 0), TaskFields.model_validate({**fields, "workdir": directory})
        )
    except ValidationError as error:
        (key, *_), message, _ = first_mistake(error)
    except TaskProblem as problem:
        key, message = problem.key, problem.message
    raise Refused(f"{_OPTIONS.get(str(key)) or '--' + str(key).replace('_', '-')}: {message}")
