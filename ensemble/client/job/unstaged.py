"""Finds a file of the workflow directory that a command names as if it ran there, and not in its sandbox."""

import os
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from itertools import pairwise
from posixpath import join, normpath

from ensemble.client.job.commands import text_of
from ensemble.model.task import TaskSpec
from ensemble.workflow.yaml.shellscan import outline
from launch_methods.recipe import texts_of
from resource_configs.regexes import regex

_FIRST_PART = regex(r"""(?<=[\s<='"])(?:\./)?([\w.+-]+)""")
_RELATIVE = regex(r"[\w.][\w./+ -]*")
_REDIRECTED = regex(r"(?<!<)< *([\w./+-]+)(?![^\s;&|)>])")
_NAMES_AN_OUTPUT = regex(r"-+(?:o|out\S*|log\S*)|of")
_BRINGS_FILES = regex(r"(?<![\w.-])(?:cd|pushd|cp|ln|mv|rsync|tar|unzip|git|source)\s")
_MANY_FILES = regex(r"[*?[]|/\.?$|^\.?$")
_READ_NO_FILE = frozenset({"echo", "printf", "touch", "mkdir", "rm", "tee"})


class UnstagedFiles:
    """Looks beside the workflow. It keeps quiet wherever the file could get into the sandbox in some way."""

    def __init__(self, origin: str, is_file: Callable[[str], bool] = os.path.isfile) -> None:
        self._origin, self._is_file = origin, cache(is_file)
        try:
            self._entries = {name.partition(" ")[0] for name in os.listdir(origin)}
        except OSError:
            self._entries = set()

    @staticmethod
    def applies(task: TaskSpec) -> bool:
        """Returns whether a task starts in an empty directory of its own."""
        return not (task.workdir or task.sandbox)

    def first(self, task: TaskSpec) -> str | None:
        """Returns the first such file, as the command names it."""
        if not self.applies(task):
            return None
        for text in map(text_of, task.recipe.programs):
            if self._entries.isdisjoint(_FIRST_PART.findall(text)):  # This spares most tasks the parsing.
                continue
            for name in _relative_inputs(text):
                if self._is_file(normpath(join(self._origin, name))) and not _may_arrive(task, text, name):
                    return name
        return None


@lru_cache(maxsize=256)
def _relative_inputs(text: str) -> tuple[str, ...]:
    """Returns the words that could be the relative paths of files to read. A program is found without help."""
    commands = outline(text).commands
    written = {word.text.strip("'\"") for command in commands for word in command.outputs}
    names = [] if "<<" in text else _REDIRECTED.findall(text)
    for command in commands:
        words = [word.text.strip("'\"") for word in command.call]
        if words and words[0] not in _READ_NO_FILE:
            for before, word in pairwise(words):
                option, _, name = word.rpartition("=")
                if _NAMES_AN_OUTPUT.fullmatch(option or before):
                    written.add(name)
                names.append(name)
    return tuple(name for name in names if _RELATIVE.fullmatch(name) and name not in written)


def _may_arrive(task: TaskSpec, text: str, name: str) -> bool:
    """Returns whether the task stages or makes a file of this name, or has steps that could."""
    recipe = task.recipe
    steps = "\n".join([recipe.prefix, *texts_of(recipe.pre_launch + recipe.pre_exec)])
    if _BRINGS_FILES.search(f"{steps}\n{text}") or any(
        _MANY_FILES.search(e.source.path) for e in task.inputs
    ):
        return True
    top = normpath(name).partition("/")[0]
    # A sandbox lies in $SHARED, so a path through `..` may lead to something of the session's.
    return top == ".." or top in steps or any(top in path.split("/") for path in _own_paths(task))


def _own_paths(task: TaskSpec) -> Iterator[str]:
    for transfer in task.inputs + task.outputs:
        yield from (transfer.source.path, transfer.target.path)
    yield from (*task.creates, task.stdout, task.stderr)
