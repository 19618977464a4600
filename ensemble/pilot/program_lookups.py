"""Records which files the tasks' programs are, for provenance. A thread does that, so no task waits for it."""

import contextlib
import os
import queue
import shutil
import threading
from collections.abc import Iterable
from pathlib import Path
from string import Template

import msgspec

from ensemble.model.task import TaskSpec
from ensemble.session.host import Host
from ensemble.session.programs import FoundProgram, Wanted, wanted_by
from ensemble.worker import digests
from launch_methods.recipe import Part, Program, Recipe

_AGAIN_SECONDS = 60
"""A program may be built anew during a long job."""
_MOST_PROGRAMS = 1000
_LAST_SECONDS = 1


class ProgramLookups:
    """Looks up each program as a task with it starts, and appends to `file` what is new."""

    def __init__(self, file: Path, host: Host) -> None:
        self._file, self._host = file, host
        self._due: dict[tuple[str, object], float] = {}
        self._queue: queue.SimpleQueue[tuple[Wanted, float] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._recorded: dict[Wanted, tuple[object, ...]] = {}

    def note(self, tasks: Iterable[TaskSpec]) -> None:
        now, due = self._host.time(), self._due
        for task in tasks:
            recipe = task.recipe
            for program in () if task.call else recipe.programs:
                # The same as the test in `_note` for most tasks, and quicker.
                is_plain = not (recipe.environment or program.environment)
                if not (is_plain and now < due.get((program.executable.partition(" ")[0], ()), 0)):
                    self._note(recipe, program, now)

    def close(self) -> None:
        """Gives the last lookups a moment. One on a dead file system never returns."""
        if self._thread:
            self._queue.put(None)
            self._thread.join(_LAST_SECONDS)

    def _note(self, recipe: Recipe, program: Program, now: float) -> None:
        if (wanted := wanted_by(recipe, program)) is None or now < self._due.get(wanted, 0):
            return
        if wanted in self._due or len(self._due) < _MOST_PROGRAMS:
            self._due[wanted] = now + _AGAIN_SECONDS
            self._queue.put((wanted, now))
            self._start_thread()

    def _start_thread(self) -> None:
        if self._thread is None:
            with contextlib.suppress(RuntimeError):  # The limit on processes.
                (thread := threading.Thread(target=self._work, daemon=True)).start()
                self._thread = thread

    def _work(self) -> None:
        while asked := self._queue.get():
            # The program is then unknown, which harms no task.
            with contextlib.suppress(OSError, ValueError):
                self._look_up(*asked)

    def _look_up(self, wanted: Wanted, now: float) -> None:
        if (path := shutil.which(wanted.name, path=_search_path(wanted))) is None:
            return
        status = os.stat(path)
        version = path, status.st_ino, status.st_size, status.st_mtime_ns
        if self._recorded.get(wanted) != version:
            self._recorded[wanted] = version
            found = FoundProgram(wanted, path, digests.of_file(path, status), now, self._host.name())
            with self._file.open("ab") as stream:
                stream.write(msgspec.json.encode(found) + b"\n")


def _search_path(wanted: Wanted) -> str:
    """Returns the task's `PATH`, without the directories that depend on where it runs."""
    text = os.environ.get("PATH", os.defpath)
    for word in wanted.search_paths:
        variables = os.environ | {"PATH": text}
        parts = (Part(word, literal=False),) if isinstance(word, str) else word
        text = "".join(
            part.text if part.literal else Template(part.text).safe_substitute(variables) for part in parts
        )
    return ":".join(filter(os.path.isabs, text.split(":")))
