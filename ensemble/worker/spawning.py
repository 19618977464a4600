"""Starts the first process of a task, with its files, its directory and its variables. This runs in a helper.

The helper makes all of that its own, for the program to inherit. Then it turns into the program; or, where
tasks are so short that a new helper for each would cost too much, it stays as the program's parent.
"""

import contextlib
import os
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from ensemble.worker import files, process_tags, process_tree
from ensemble.worker.direct import Direct
from ensemble.worker.protocol import PlaceMessage, RunCommand, Start

_BASH = "/bin/bash"


class SpawnRequest(NamedTuple):
    """Holds what a helper is told in order to start a task."""

    order: Start | RunCommand
    place: PlaceMessage | None
    pinned: bool
    prepared: bool
    """Whether an earlier try has made the task's files."""
    stays: bool
    numbers: Sequence[int]
    """Under which the task gets the descriptors that come with the request."""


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
        self._directory = ""

    def spawn(self, request: SpawnRequest, *descriptors: int) -> process_tree.Exit | Refusal:
        """Runs a task to its end if the helper stays. Otherwise it returns only if the task cannot start."""
        order, prepared = request.order, request.prepared
        process_tags.tag_self(order["id"])
        try:
            for descriptor, number in zip(descriptors, request.numbers, strict=True):
                _move(descriptor, number)
            if not prepared:
                files.prepare(order)
                prepared = True
            for number, path in ((1, order["stdout"]), (2, order["stderr"])):
                if path:
                    _move(files.open_output(path), number)
            process = self._run(order, request) if order["op"] == "run" else self._start(order, request)
        except (OSError, ValueError) as error:
            return Refusal(error, prepared)
        finally:
            self._release(request.numbers)
        end = process_tree.reap(process.pid)
        process.returncode = end.status
        return end

    def _start(self, order: Start, request: SpawnRequest) -> "subprocess.Popen[bytes]":
        self._export(self.environment | {process_tags.VARIABLE: str(order["id"])})
        return _execute(order["argv"][0], order["argv"], request.stays)

    def _run(self, order: RunCommand, request: SpawnRequest) -> "subprocess.Popen[bytes]":
        direct, place = self.direct, request.place
        assert direct is not None and place is not None, (
            "the pilot sends its setup first, and a place or a successor"
        )
        self._enter(order["sandbox"])
        own = direct.variables(order, place, request.pinned)
        program, argv = direct.locate(order)
        if order["record"]:
            files.write(f"{order['uid']}.rank.sh", direct.script(order, place, own, argv, request.pinned))
        own[process_tags.VARIABLE] = str(order["id"])
        self._export(direct.environment(place, own))
        if program:
            # A script without `#!` is bash's to run, and a program that cannot start bash's to explain.
            with contextlib.suppress(OSError):
                return _execute(program, argv, request.stays)
        return _execute(_BASH, [_BASH, "-c", '"$@"', "rank.sh", *argv], request.stays)

    def _enter(self, directory: str) -> None:
        if directory != self._directory:
            os.chdir(directory)
            self._directory = directory

    def _export(self, environment: dict[str, str]) -> None:
        """Sets only the variables that differ from the last task's, which is quicker than passing them all."""
        exported = self._exported
        for name in exported.keys() - environment.keys():
            os.unsetenv(name)
            del exported[name]
        for name, value in environment.items():
            if exported.get(name) != value:
                os.putenv(name, value)
                exported[name] = value

    def _release(self, numbers: Sequence[int]) -> None:
        """Gives up the task's tag, files and directory. The next task must not wait for their file system."""
        process_tags.tag_self(self._job_tag)
        for number in {1, 2, *numbers}:
            with contextlib.suppress(OSError):
                if number > 2:
                    os.close(number)
                else:
                    os.dup2(0, number)  # Which is /dev/null. A closed one would be given to the next file.
        if self.direct and self._directory:
            with contextlib.suppress(OSError):
                self._enter(self.direct.shared)


def _move(descriptor: int, number: int) -> None:
    try:
        os.dup2(descriptor, number)
    finally:
        os.close(descriptor)


def _execute(program: str, argv: list[str], stays: bool) -> "subprocess.Popen[bytes]":
    if not stays:
        os.execv(program, argv)
    # Not `os.posix_spawn`. With an old C library it has no `setsid`, and does not say that `exec` has failed.
    return subprocess.Popen(
        argv, executable=program, start_new_session=True, close_fds=False, restore_signals=False
    )
