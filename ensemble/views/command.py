"""Shows a task's command as one could type it. Variables stay names, since their values may be secrets."""

import re
from shlex import quote

from ensemble.model.task import TaskSpec
from ensemble.text import printable
from launch_methods.recipe import Part, Program, Word
from launch_methods.shell import OPERATORS

_VARIABLE = re.compile(r"(\$(?:[A-Za-z]\w*|_\w+|\{[A-Za-z_]\w*\}))", re.ASCII)


def command(task: TaskSpec) -> str | None:
    """Returns a task's command line, or None for a Python function.

    Rank groups with different commands are joined as mpirun joins them.
    """
    return None if task.call else " : ".join(dict.fromkeys(map(_program, task.recipe.programs)))


def _program(program: Program) -> str:
    text = program.executable.strip()
    return " ".join([text if text.isprintable() else printable(text), *map(_word, program.arguments)])


def _word(word: Word) -> str:
    if isinstance(word, str) and "$" not in word:
        return word if word in OPERATORS else _literal(word)
    pieces = []
    for part in (Part(word, literal=False),) if isinstance(word, str) else word:
        texts = [part.text] if part.literal else _VARIABLE.split(part.text)
        pieces += [f'"{text}"' if i % 2 else _literal(text) for i, text in enumerate(texts) if text]
    return "".join(pieces) or "''"


def _literal(text: str) -> str:
    if text.isprintable():
        return quote(text)
    escaped = (
        c
        if c.isprintable() and c not in "'\\"
        else "".join(f"\\x{b:02x}" for b in c.encode(errors="replace"))
        for c in text
    )
    return f"$'{''.join(escaped)}'"
