"""Starts the first process of a task, with its files, its directory and its variables. This runs in a helper.

The helper makes all of that its own, for the program to inherit. Then it turns into the program; or, where
tasks are so short that a new helper for each would cost too much, it stays as the program's parent.
"""

import contextlib
import os
import subprocess
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ensemble.worker import files, process_tags
from ensemble.worker.direct import Direct, redirection_text
from ensemble.worker.protocol import MEMORY_FILES, PlaceMessage, RunCommand, Start

_BASH = "/bin/bash"


class Refusal(NamedTuple):
    """Says why nothing was started. The start can be tried again."""

    error: OSError | ValueError
    prepared: bool


class Spawner:
    """Starts tasks. The worker fills it in before the first one, and each helper inherits a copy."""

    def __init__(self, job_tag: int) -> None:
        self.environment = dict(os.environ)
        self.direct: Direct | None = None
        self._job_tag = job_tag
        self._exported = dict(os.environ)
        self._names: tuple[Sequence[str], list[str]] | None = None
        """Those that the last task's place has unset, and those of that task's own variables."""
        self._directory = ""
        self.place: PlaceMessage | None = None
        """Where a helper puts its tasks of one rank."""

    def spawn(
        self,
        order: Start | RunCommand,
        pinned: bool,
        prepared: bool,
        stays: bool,
        numbers: Sequence[int],
        *descriptors: int,
    ) -> "subprocess.Popen[bytes] | Refusal":
        """Returns the task's first process if the helper `stays`. Otherwise it returns only if the task cannot start.

        The task is `prepared` if an earlier try has made its files. It gets the `descriptors` under these `numbers`.
        """
        process_tags.tag_self(order["id"])
        try:
            for descriptor, number in zip(descriptors, numbers, strict=True):
                _move(descriptor, number)
            if not prepared:
                files.prepare(order)
                prepared = True
            for number, path in ((1, order["stdout"]), (2, order["stderr"])):
                if path:
                    _move(files.open_output(path), number)
            return self._run(order, pinned, stays) if order["op"] == "run" else self._start(order, stays)
        except (OSError, ValueError) as error:
            return Refusal(error, prepared)
        finally:
            self._release(numbers)

    def _start(self, order: Start, stays: bool) -> "subprocess.Popen[bytes]":
        self._export(self.environment | {process_tags.VARIABLE: str(order["id"])})
        return _execute(order["argv"][0], order["argv"], stays)

    def _run(self, order: RunCommand, pinned: bool, stays: bool) -> "subprocess.Popen[bytes]":
        direct, place = self.direct, self.place
        assert direct is not None and place is not None, (
            "the pilot sends its setup first, and a place or a successor"
        )
        self._enter(order["workdir"] or order["sandbox"])
        own = direct.variables(order, place, pinned)
        program: str | None
        if "script" in order:
            program, argv = _BASH, [_BASH, _save_script(order, direct.script(order, place, own, [], pinned))]
            # Bash checks these with a call for each part of the path. Without PWD, it asks the kernel once.
            own.update(OLDPWD="", PWD="" if os.getcwd() == own["PWD"] else own["PWD"])
        else:
            program, argv = direct.locate(order)
            if order["record"]:
                files.write(files.script_of(order), direct.script(order, place, own, argv, pinned))
        own[process_tags.VARIABLE] = str(order["id"])
        if (names := (place["unset"], list(own))) == self._names:
            self._update(own)
        else:
            self._export(direct.environment(place, own))
            self._names = names
        if "script" in order:
            return _execute(_BASH, argv, stays)
        if program:
            # A script without `#!` is bash's to run, and a program or a file that fails is bash's to explain.
            with contextlib.suppress(OSError):
                if "redirection" in order:
                    _redirect(*order["redirection"])
                return _execute(program, argv, stays)
        return _execute(_BASH, [_BASH, "-c", f'"$@"{redirection_text(order)}', "rank.sh", *argv], stays)

    def _enter(self, directory: str) -> None:
        if directory != self._directory:
            os.chdir(directory)
            self._directory = directory

    def _export(self, environment: dict[str, str]) -> None:
        """Makes this the helper's whole environment, which is quicker than passing it to each program."""
        self._names = None
        for name in self._exported.keys() - environment.keys():
            os.unsetenv(name)
            del self._exported[name]
        self._update(environment)

    def _update(self, variables: Mapping[str, str]) -> None:
        """Sets those of the variables that differ from the last task's."""
        exported = self._exported
        for name, value in variables.items():
            if exported.get(name) != value:
                os.putenv(name, value)
                exported[name] = value

    def _release(self, numbers: Collection[int]) -> None:
        """Gives up the task's tag, files and directory. The next task must not wait for their file system."""
        process_tags.tag_self(self._job_tag)
        for number in (1, 2):
            os.dup2(0, number)  # Which is /dev/null. A closed one would be given to the next file.
        if MEMORY_FILES[1] in numbers:
            numbers = {*numbers, MEMORY_FILES[0]}
        for number in numbers:
            if number > 2:
                with contextlib.suppress(OSError):
                    os.close(number)
        if self.direct and self._directory not in ("", self.direct.shared):
            with contextlib.suppress(OSError):
                self._enter("/")


def _save_script(order: RunCommand, text: str) -> str:
    """Puts the script where bash can read it, and returns that path. An argument would show it to other users."""
    if not order["record"]:
        _move(files.nameless(text), MEMORY_FILES[0])
        return f"/proc/self/fd/{MEMORY_FILES[0]}"
    path = files.script_of(order)
    files.write(path, text)
    if order["private"]:
        files.publish(path)
    return path


def _move(descriptor: int, number: int) -> None:
    try:
        os.dup2(descriptor, number)
    finally:
        os.close(descriptor)


def _redirect(operator: str, file: str, with_stderr: bool) -> None:
    _move(
        os.open(file, os.O_WRONLY | os.O_CREAT | (os.O_TRUNC if operator == ">" else os.O_APPEND), 0o666), 1
    )
    if with_stderr:
        os.dup2(1, 2)


def _execute(program: str, argv: list[str], stays: bool) -> "subprocess.Popen[bytes]":
    if not stays:
        os.execv(program, argv)
    # Not `os.posix_spawn`. With an old C library it has no `setsid`, and does not say that `exec` has failed.
    return subprocess.Popen(
        argv, executable=program, start_new_session=True, close_fds=False, restore_signals=False
    )
