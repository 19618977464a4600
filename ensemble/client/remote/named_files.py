"""Finds the files that tasks name, in a tree that stands for the laptop's.

The laptop sends these. The host asks the same of a live session's tasks, before it replaces a file.
It errs on the side of too many: any word of a command that is the name of a file counts.
"""

import glob
import os
import re
import stat
from collections.abc import Iterable, Iterator
from functools import cache
from posixpath import dirname, join, normpath
from typing import Literal

from ensemble.client.remote import trees
from ensemble.model.task import StageSpec, Sweep, TaskSpec, Transfer
from ensemble.workflow.sweeps import walks
from ensemble.workflow.sweeps.marks import MARK, marks_in, names_in
from launch_methods import command
from launch_methods.recipe import Word, texts_of

Use = Literal["input", "mention", "file", "target", "created"]
"""An `input` is needed whole. So is a `mention`, unless it is a directory that holds the whole study; it may have
wildcards. A `file` is needed unless it is a directory. A `target` or a `created` file needs only its directory."""
Named = tuple[str, Use]

_QUOTED = r"""'([^']*)'|"((?:\\.|[^"\\])*)"|\\(.)"""
_TOKEN = re.compile(rf"""(?P<comment>\#.*)|>+\|?|(?:{_QUOTED}|[^\s;&|<>()`'"\\])+""")
_QUOTES = re.compile(_QUOTED)
_END_OF_A_PATH = re.compile(r"""[\s:,;'"()]""")
_VARIABLE = re.compile(r"\$(\w+|\{[^}]*\})")
_WILDCARD = re.compile(r"[*?[$]")
_NO_FILE = re.compile(r"[->$].*|[\d.+*?/]*", re.DOTALL)
"""Options, numbers, and what is more often arithmetic than a wish for all files."""


class NamedFiles:
    """Collects paths, which all begin with `top`. `origin` is the user's side, and begins with it too."""

    def __init__(self, top: str, origin: str) -> None:
        self._top, self._origin = top, origin
        self._named: dict[Named, None] = {}
        self._names_in = cache(names_in)
        self.outside: set[str] = set()
        """The paths that do not begin with `top`. They are the host's own."""
        self.globs: set[tuple[str, str]] = set()
        """The directories and patterns of the words that have wildcards."""

    def add(self, path: str, use: Use = "input") -> None:
        """Adds a path, which may be relative to the user's side."""
        path = path if path.startswith("~/") else normpath(join(self._origin, path))
        if trees.is_within(path, self._top):
            self._named[path, use] = None
        elif use in ("input", "mention"):
            self.outside.add(path)

    def add_all(self, named: Iterable[Named]) -> None:
        for path, use in named:
            self.add(path, use)

    def add_stage(self, stage: StageSpec) -> None:
        for task in walks.differing(stage, self._decisive):
            self.add_all(self.of_task(task))

    def of_task(self, task: TaskSpec) -> Iterator[Named]:
        """Yields what a task needs while it waits or runs. Templates and `shared_data` are copied before that."""
        place = task.workdir or task.sandbox
        directory = place if trees.is_within(place, self._top) else ""
        if directory:
            yield directory, "mention" if task.workdir else "target"
            yield from ((join(directory, name), "created") for name in task.creates)
        else:
            yield from ((name, "created") for name in task.creates if name.startswith("/"))
        yield from self.of_transfers(task.inputs + task.outputs)
        for file in task.files:
            if file.role not in ("template", "shared_data", "upload"):
                yield join(self._origin, file.path), "input" if file.role == "depends_on_files" else "mention"
        recipe = task.recipe
        words = [value for _, value in recipe.environment]
        for program in recipe.programs:
            yield from ((join(self._origin, name), "file") for name in command.file_names(program.executable))
            words += (*program.arguments, *(value for _, value in program.environment))
        steps = texts_of(recipe.pre_launch + recipe.pre_exec + recipe.post_exec + recipe.post_launch)
        for text in (*recipe.commands, *steps):
            yield from self.of_shell_text(text, directory)
        yield from self.of_words(map(_text_of, words), directory)

    def of_transfers(self, transfers: Iterable[Transfer]) -> Iterator[Named]:
        for each in transfers:
            if each.source.base == "origin" or each.source.path.startswith("/"):
                yield join(self._origin, each.source.path), "input"
            if each.target.base == "origin" or each.target.path.startswith("/"):
                yield join(self._origin, each.target.path), "target"

    def of_shell_text(self, text: str, directory: str) -> Iterator[Named]:
        """Yields the paths in text that runs in `directory`. That is empty for a sandbox in the session."""
        if directory or self._top in text:
            tokens = (found[0] for found in _TOKEN.finditer(text) if not found["comment"])
            yield from self.of_words((_QUOTES.sub(_unquoted, token) for token in tokens), directory)

    def of_words(self, words: Iterable[str], directory: str) -> Iterator[Named]:
        before = ""
        for word in words:
            for path, use in self._paths_in(word, directory):
                yield path, "target" if before.lstrip("12").startswith(">") else use
            before = word

    def resolve(self) -> tuple[dict[str, os.stat_result], set[str]]:
        """Returns the files and directories that are there, and the paths that are needed whole, there or not."""
        created = {path for path, use in self._named if use == "created"}
        found: dict[str, os.stat_result] = {}
        whole: set[str] = set()
        for named, use in self._named:
            for path in self._expanded(named) if use == "mention" else (named,):
                holds_the_study = trees.is_within(self._origin, path)
                if use == "input" or (use == "mention" and not holds_the_study and path not in created):
                    whole.add(path)
                elif use == "file":
                    if not (path in created or os.path.isdir(path)):
                        whole.add(path)
                else:
                    for directory in (dirname(path), path) if use == "target" else (dirname(path),):
                        if directory not in found and os.path.isdir(directory):
                            found[directory] = os.stat(directory)
        for path in whole:
            found.update(trees.walk(path, lambda below: below not in created))
        return found, whole

    def files(self) -> set[str]:
        return {path for path, status in self.resolve()[0].items() if stat.S_ISREG(status.st_mode)}

    def _paths_in(self, word: str, directory: str) -> Iterator[Named]:
        if self._top in word:
            # It may follow an option, or stand in a list or in a program's text.
            for path in (self._top + rest for rest in word.split(self._top)[1:]):
                end = _END_OF_A_PATH.search(path, len(self._origin) if path.startswith(self._origin) else 0)
                yield path, "mention"
                if end:
                    yield path[: end.start()], "mention"
        elif directory:
            # A word with blanks may be the text for a second shell, or only a message.
            uses: dict[str, Use] = dict.fromkeys(word.split(), "file")
            uses[word] = uses[word.partition("=")[2]] = "mention"
            for name, use in uses.items():
                if not _NO_FILE.fullmatch(name):
                    yield name if name.startswith("~/") else join(directory, name), use

    def _expanded(self, path: str) -> list[str]:
        """Returns the matches of a path that has wildcards or variables, as far as they can be told before the run."""
        directory = os.path.commonpath([path, self._origin])
        pattern = path[len(directory) + 1 :]
        if not _WILDCARD.search(pattern) or os.path.lexists(path):
            return [path]
        if _VARIABLE.fullmatch(pattern.partition("/")[0]):
            return []  # It could be anything.
        self.globs.add((directory, pattern := _VARIABLE.sub("*", pattern)))
        return [join(directory, name) for name in glob.glob(pattern, root_dir=directory)]

    def _decisive(self, sweep: Sweep) -> object:
        """Returns the texts of a sweep's model whose values can decide which files a copy names."""
        marks, task = walks.marks_of(sweep), sweep.model
        is_plain = cache(lambda part: marks.has_file_names(part) and marks.are_words(part))

        def may_be_there(path: str, use: Use) -> bool:
            has_wildcards = use == "mention" and bool(_WILDCARD.search(path.removeprefix(self._origin)))
            return has_wildcards or not is_plain(path) or marks.may_exist(path, self._names_in)

        texts = task.recipe, task.inputs, task.outputs, task.workdir, task.sandbox, task.creates
        return [
            *(each for each in set(marks_in(texts)) if not is_plain(each)),
            *(path for path, use in self.of_task(task) if MARK.search(path) and may_be_there(path, use)),
        ]


def _text_of(word: Word) -> str:
    return word if isinstance(word, str) else "".join(part.text for part in word)


def _unquoted(found: re.Match[str]) -> str:
    return found[1] or found[3] or re.sub(r'\\([$`"\\])', r"\1", found[2] or "")
