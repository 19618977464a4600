"""Works out how a task of one rank is started: its variables, its program if it needs no shell, and its script."""

import os
import re
import shlex
import time
from collections.abc import Mapping
from functools import lru_cache

from ensemble.worker import process_tags
from ensemble.worker.protocol import MEMORY_FILES, PlaceMessage, RunCommand, Setup

_REMEMBERED_SECONDS = 5
_CHANGE_BASH = frozenset({"BASH_ENV", "BASHOPTS", "CDPATH", "POSIX_PEDANTIC", "POSIXLY_CORRECT", "SHELLOPTS"})
_OF_THE_TASK = ("path", "attempt", "uid", "name", "sandbox")
"""The facts about a rank that its order gives, under the same keys."""

quote = lru_cache(maxsize=64)(shlex.quote)
"""Most words of a script are those of the one before."""


class LacksGpu(ValueError):
    """Says why a task cannot get a GPU of its place."""


class Direct:
    """Does for a task of one rank what the wrapper does for a launched one."""

    def __init__(self, setup: Setup, environment: Mapping[str, str]) -> None:
        self._origin, self.shared, self._given = setup["origin"], setup["shared"], environment
        self.node = setup["node"]
        scratch = re.sub(r"\$\{?(\w+)\}?", lambda name: environment.get(name[1], ""), setup["local_scratch"])
        if not (os.path.isdir(scratch) and os.access(scratch, os.W_OK)):
            scratch = environment.get("TMPDIR") or "/tmp"
        names = setup["names"]
        self._common = setup["variables"] | dict.fromkeys(names["scratch"], scratch)
        self._of_the_task = [(name, fact) for fact in _OF_THE_TASK for name in names[fact]]
        self._environment = {**environment, **self._common}
        self._exports = _exports(self._common)
        self._reset = setup["reset"]
        self._may_be_undone = not _CHANGE_BASH.isdisjoint(environment)
        """Whether bash may start with other options, variables or a directory than it was given."""
        self._programs: dict[str, tuple[str | None, float]] = {}

    def variables(self, order: RunCommand, place: PlaceMessage, pinned: bool) -> dict[str, str]:
        """Returns the variables that differ from task to task."""
        facts: Mapping[str, object] = order
        own = {name: str(facts[fact]) for name, fact in self._of_the_task}
        own["PWD"] = order["workdir"] or order["sandbox"]
        own.update(place["variables"])
        if (variable := place["listed"]) and own[variable]:
            given = self._given.get(variable, "").split(",")
            positions = own[variable].split(",")
            if given != [""] and _lacks(given, positions):
                raise LacksGpu(f"the launcher's list of its GPUs is '{','.join(given)}'")
            own[variable] = ",".join(_entry(given, each, each) for each in positions)
        if pinned and "script" not in order:  # A script sets those that `pre_exec` has not.
            own.update(place["if_pinned"])
        own.update(order["environment"])
        return own

    def environment(self, place: PlaceMessage, own: Mapping[str, str]) -> dict[str, str]:
        whole = self._environment.copy()
        for name in place["unset"]:
            whole.pop(name, None)
        whole.update(own)
        return whole

    def locate(self, order: RunCommand) -> tuple[str | None, list[str]]:
        """Returns the program, and its arguments. None leaves it to bash, which also knows what to say.

        If the whole text is the name of a file, its `>` is no redirection, and is taken out of the order.
        """
        argv = order["argv"]
        if (text := order["text"]) and (file := self._file(text)):
            order.pop("redirection", None)
            return file, [file, *argv[len(text.partition(">")[0].split()) :]]
        name = argv[0]
        if name.startswith("/"):
            return name, argv
        if f"BASH_FUNC_{name}%%" in self._given:
            return None, argv
        if "/" not in name and (program := self._on_path(name)):
            return program, argv
        file = self._file(name)
        return file, [file or name, *argv[1:]]

    def script(
        self, order: RunCommand, place: PlaceMessage, own: Mapping[str, str], argv: list[str], pinned: bool
    ) -> str:
        """Returns the task's script, which also starts it again if the user runs it. See `launch_methods.lone_rank`."""
        title = order["path"]
        if not title.isprintable():
            title = "".join(c if c.isprintable() else " " for c in title)
        unset = f"unset {' '.join(place['unset'])}\n" if place["unset"] else ""
        directory = quote(order["workdir"] or order["sandbox"])
        enter = (
            f"{unset}[[ $PWD == {directory} ]] || cd -- {directory} || exit\n{self._exports}{_exports(own)}"
        )
        pin = f"taskset -cp {place['mask']} $$ >/dev/null\n" if pinned else ""
        if "script" not in order:
            return (
                f"#!/bin/bash\n# {title} needs no shell, and was started just as by this. "
                f"Run it to start the task again.\n{enter}{pin}{' '.join(map(quote, argv))}{redirection_text(order)}\n"
            )
        frame, steps, command = order["script"]
        tag, devices = order["id"], quote(own.get(place["gpu_variable"], ""))
        # Bash passes over a here-document much faster than over commands.
        always, again = (self._reset + enter, "") if self._may_be_undone else ("", self._reset + enter)
        return (
            f"#!/bin/bash\n# {title} runs this. Run it to start the task again.\n{always}"
            f"[[ ${{{process_tags.VARIABLE}-}} == {tag} ]] || . /dev/stdin <<'DONE_BY_THE_WORKER_{tag}'\n"
            f"{again}{pin}exec {MEMORY_FILES[1]}>/dev/null\nDONE_BY_THE_WORKER_{tag}\n\n"
            f"_ens_node={quote(self.node)} _ens_devices={devices} _ens_mask={place['mask'] if pinned else ''}\n"
            f"{frame}{steps}{place['shell']}{command}"
        )

    def _file(self, name: str) -> str | None:
        if os.path.isfile(name):
            return name if name.startswith(("/", "./")) else f"./{name}"
        beside = f"{self._origin}/{name}"
        return beside if os.path.isfile(beside) else None

    def _on_path(self, name: str) -> str | None:
        # A search is a round trip to the file server for each directory.
        program, since = self._programs.get(name, (None, 0))
        if program is None or time.monotonic() > since + _REMEMBERED_SECONDS:
            paths = (f"{directory or '.'}/{name}" for directory in self._given.get("PATH", "").split(":"))
            program = next(
                (path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None
            )
            if program and program.startswith("/"):
                self._programs[name] = program, time.monotonic()
        return program


def redirection_text(order: RunCommand) -> str:
    """Returns the order's redirection as the end of a shell command."""
    operator, file, with_stderr = order.get("redirection") or ("", "", False)
    return operator and f" {operator}{quote(file)}{' 2>&1' * with_stderr}"


def _lacks(entries: list[str], positions: list[str]) -> bool:
    """Returns whether a list of GPUs has none at one of these positions."""
    return any(_entry(entries, each, "-1") in ("-1", "NoDevFiles") for each in positions)


def _entry(entries: list[str], position: str, otherwise: str) -> str:
    rest = entries[int(position) :]
    return rest[0] if rest and rest[0] else otherwise


def _exports(variables: Mapping[str, str]) -> str:
    return "".join([f"export {name}={quote(value)}\n" for name, value in variables.items()])
