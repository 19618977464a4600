"""Finds the texts of a sweep's model whose values can decide which input files a copy has.

A path that no copy finds, by one listing of its directory, is the same missing file in all of them.
"""

import re
from collections.abc import Callable, Iterator
from posixpath import join, normpath

from ensemble.client.inputs.deliveries import Deliveries, final_target
from ensemble.model.task import Sweep
from ensemble.workflow.sweeps import walks
from ensemble.workflow.sweeps.marks import MARK, head, word_mark
from launch_methods import command

_PLAIN = re.compile(r"[\w./+-]*").fullmatch


class SweptPaths:
    """Yields those texts for each of the ways in which `Recorder` comes by a file."""

    def __init__(self, sweep: Sweep, origin: str, names_in: Callable[[str], frozenset[str]]) -> None:
        self._task = task = sweep.model
        self._marks, self._origin, self._names_in = walks.marks_of(sweep), origin, names_in
        uploads = (each.source for each in task.inputs if each.source.base == "origin")
        self._read = [join(origin, each.path) for each in task.files] + [
            join(origin, each.path) for each in uploads
        ]
        self._created = [join(task.workdir, name) for name in task.creates]

    def of_inputs(self, delivered: Deliveries, has_shared_data: bool) -> Iterator[object]:
        for each in self._task.inputs:
            if each.filling:
                yield each.source, each.filling.path
            elif each.source.base == "origin" or (each.source.base == "shared" and has_shared_data):
                yield each.source
        yield from (path for path in self._read if self._may_exist(path) or delivered.may_cover(path))

    def of_created(self) -> Iterator[object]:
        return filter(self._may_exist, self._created)

    def that_may_coincide(self) -> Iterator[object]:
        paths = {normpath(path) for path in (*self._read, *self._created) if path.startswith("/")}
        for path in filter(MARK.search, paths):
            yield from ((path, other) for other in paths if self._marks.may_become_equal(path, other))

    def of_commands(self, is_on_path: Callable[[str], bool]) -> Iterator[object]:
        for text in (program.executable.strip() for program in self._task.recipe.programs):
            if text.startswith("/"):
                continue
            *_, word = command.file_names(MARK.sub(word_mark(0), text))
            if self._values_decide_the_word(text, word):
                yield text
            elif "/" not in word and _PLAIN(word) and is_on_path(word):
                continue
            yield from self._of_lookup(text, word)

    def _values_decide_the_word(self, text: str, word: str) -> bool:
        """Returns whether the name of a command's program may differ between the copies."""
        if not MARK.search(text):
            return False
        if "=" in text.split()[0] and (
            (MARK.search(word) and _PLAIN(word)) or not self._marks.are_words(text)
        ):
            return True
        return bool(_PLAIN(head(text)))

    def _of_lookup(self, text: str, word: str) -> Iterator[object]:
        """Yields what decides whether there is a file for a command's first word, or for all of its text."""
        task, marks = self._task, self._marks
        directory = task.workdir or task.sandbox
        if self._may_exist(directory):
            yield directory, text
        places = [
            self._origin,
            *([directory] if directory.startswith("/") and not MARK.search(directory) else []),
        ]
        if MARK.search(text) and any(marks.may_exist(f"{place}/{text}", self._names_in) for place in places):
            yield text
        names = [normpath(text), *([] if MARK.search(word) else [normpath(word)])]
        for each in task.inputs:
            target = normpath(final_target(each, each.target.path))
            if not marks.has_file_names(each) or any(marks.may_become_equal(target, name) for name in names):
                yield each.source, each.target, text

    def _may_exist(self, path: str) -> bool:
        """Returns whether a path has marks, and may be absolute and be there in some copy."""
        if not self._marks.has_file_names(path):
            return True
        return (
            path.startswith("/") and bool(MARK.search(path)) and self._marks.may_exist(path, self._names_in)
        )
