"""Finds tasks whose ranks start MPI more than once, which a launch does not allow."""

import os
import re
import shutil
from collections.abc import Sequence
from functools import cache

from ensemble.model.task import TaskSpec
from ensemble.workflow.sweeps.marks import with_marks, word_mark
from ensemble.workflow.yaml.shellrisks import Word
from ensemble.workflow.yaml.shellscan import outline
from launch_methods.recipe import Recipe, texts_of
from launch_methods.shell import argument
from resource_configs.regexes import regex

# A program's table of libraries and symbols is near its start.
_HEAD_BYTES = 4 * 2**20
_LINKS_MPI = regex(rb"\0(?:libmpi\w*\.so|MPI_Init|mpi_init_)")
_IMPORTS_MPI = regex(rb"^(?:from mpi4py import .*\bMPI\b|import mpi4py\.MPI)", re.MULTILINE)
_NAMED_FOR_MPI = regex(r"[_.-]mpi(?:_d)?$")
_PYTHON = regex(r"python[0-9.]*")
_BEFORE_A_PROGRAM = regex(r"time|exec|env|nohup|nice|-.*|\w+=.*", re.DOTALL)
_HAS_SEVERAL = regex(r"[;&\n]")
_ALTERNATIVE = regex(r"\|\||;;|\b(?:else|elif)\b")
_DO, _DONE = regex(r"[;\n]\s*do\s"), regex(r"[;\n]\s*done\b")


class MpiPrograms:
    """Reads the programs that commands name, each once, to see whether they use MPI.

    One that is not on this host, as behind a `module load`, is judged by a name such as `gmx_mpi`.
    """

    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._uses_mpi = cache(self._read)
        self._last: tuple[str, str | None] = "", None

    def second_start(self, task: TaskSpec) -> str | None:
        """Returns the call with which a rank of the task would start MPI for the second time."""
        if not task.shape.launched:
            return None
        for text in filter(_HAS_SEVERAL.search, _texts_of_ranks(task.recipe)):
            if text != self._last[0]:
                self._last = text, self._second_in(text)
            if self._last[1]:
                return self._last[1]
        return None

    def _second_in(self, text: str) -> str | None:
        previous = None
        for start, call, _ in outline(text).commands:
            if not ((program := _program(call)) and self._uses_mpi(program)):
                continue
            is_in_a_loop = len(_DO.findall(text, 0, start)) > len(_DONE.findall(text, 0, start))
            if is_in_a_loop or (previous is not None and not _ALTERNATIVE.search(text, previous, start)):
                return text[call[0].start : call[-1].end]
            previous = call[-1].end
        return None

    def _read(self, name: str) -> bool:
        name = os.path.expandvars(os.path.expanduser(name))
        on_path = None if "/" in name else shutil.which(name)
        if not os.path.isfile(file := on_path or os.path.join(self._origin, name)):
            return _NAMED_FOR_MPI.search(name) is not None
        try:
            with open(file, "rb") as stream:
                head = stream.read(_HEAD_BYTES)
        except OSError:
            return False
        return (_LINKS_MPI if head.startswith(b"\x7fELF") else _IMPORTS_MPI).search(head) is not None


def has_swept_program(model: TaskSpec) -> bool:
    """Returns whether `second_start` may read a different program for each copy of a sweep."""
    stand_in = word_mark(0)
    texts = _texts_of_ranks(with_marks(model.recipe, lambda found: stand_in))
    calls = (call for text in filter(_HAS_SEVERAL.search, texts) for _, call, _ in outline(text).commands)
    return any(stand_in in _program(call) for call in calls)


def _program(call: Sequence[Word]) -> str:
    """Returns the program or the Python script that a simple command runs, if any."""
    words = [word.text for word in call if not _BEFORE_A_PROGRAM.fullmatch(word.text)]
    is_script = len(words) > 1 and _PYTHON.fullmatch(os.path.basename(words[0]))
    return words[1] if is_script else "".join(words[:1])


def _texts_of_ranks(recipe: Recipe) -> list[str]:
    """Returns, for each group of ranks, all the shell text that they run."""
    in_ranks = recipe.exec_scope == "rank"
    before, after = (texts_of(steps) if in_ranks else [] for steps in (recipe.pre_exec, recipe.post_exec))
    return [
        "\n".join(
            [*before, " ".join([program.executable.strip(), *map(argument, program.arguments)]), *after]
        )
        for program in recipe.programs
    ]
