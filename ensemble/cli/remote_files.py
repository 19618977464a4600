"""Finds the laptop's files among the values of a command for `--on`, and has them sent."""

import os
import stat
import sys
from pathlib import Path
from shlex import quote
from typing import Any

from ensemble import terminal
from ensemble.cli.run_options import overrides_among
from ensemble.client.plan.script import is_script
from ensemble.client.remote import messages, trees
from ensemble.client.remote.laptop import sending
from ensemble.client.remote.laptop.connection import Connection
from ensemble.client.remote.laptop.sources import Sources
from ensemble.exceptions import Refused
from ensemble.workflow.overrides import NO_OVERRIDES
from resource_configs import textfile
from resource_configs.catalog import is_machine_file
from resource_configs.errors import ConfigError


class CommandFiles:
    """Holds the files of one command. It changes the `given` values to those by which the host finds them."""

    def __init__(self, connection: Connection, command: str, given: dict[str, Any]) -> None:
        self._connection, self._command, self._given = connection, command, given
        self._sources = Sources(connection)
        self._is_incremental = any(map(given.get, ("incremental", "rerun", "keep", "only")))
        self.title = ""
        """The name that the run's session gets, if that is known here."""
        self.input: bytes | None = None
        """What the command is to read from stdin."""

    def close(self) -> None:
        self._sources.close()

    def send(self) -> None:
        command, given = self._command, self._given
        self._add_machine("name" if command in ("doctor", "resources") else "given_resource")
        if given.get("each_line"):
            self._add_list(given["each_line"])
        if given.get("file"):
            self._add_workflow(given["file"])
        elif command == "resume":
            self._add_workflow_of(given["name"])
        self._sources.add_words(given.get("words", ()))
        session = given["session"] if command in ("run", "plan") else None
        purpose = messages.Purpose(
            origin=self._sources.origin,
            title=self.title,
            incremental=command in ("run", "plan") and (self._is_incremental or session is not None),
            session=session,
            rehearsal=given.get("rehearsal", False),
            only_plans=command == "plan",
        )
        if session := sending.send(self._connection, self._sources, purpose):
            given["session"] = session

    def _own(self, path: str | Path) -> str | None:
        """Returns a path from the current directory and through no link, or None if it is one of the host's."""
        if str(path).startswith("~") or (os.path.isabs(path) and not os.path.exists(path)):
            return None
        directory, name = os.path.split(path)
        return os.path.relpath(os.path.join(os.path.realpath(directory), name), self._connection.directory)

    def _add_machine(self, key: str) -> None:
        if is_machine_file(name := self._given.get(key) or "") and (own := self._own(name)):
            self._given[key] = own = own if is_machine_file(own) else f"./{own}"
            self._sources.add_machine(own)

    def _add_workflow(self, file: Path) -> None:
        if is_script(file):
            host = quote(self._connection.host)
            raise Refused(
                f"{file} is a Python script, and --on is for YAML files and lists of commands. A script has to stay "
                f"alive beside its run, so copy its folder (`scp -r . {host}:FOLDER`), log in with `ssh {host}`, and "
                f"start `python {quote(file.name)}` there, in tmux or under nohup. `{self._connection.program} "
                "status PATH` and `fetch PATH` then work with the path of its session."
            )
        if _is_a_stream(file):
            raise Refused(f"{file}: only a plain file can be sent. Save the workflow as one.")
        if own := self._own(file):
            self._given["file"] = own
            read = self._sources.add_workflow(own, overrides_among(self._given))
            self.title = read.name
            self._is_incremental |= read.incremental

    def _add_workflow_of(self, session: str) -> None:
        """Adds the files of an ended session's workflow, since the user may have mended one for this resume."""
        for path in self._connection.channel.ask(messages.Locate(session), messages.Paths).paths:
            if trees.is_within(os.path.normpath(path), self._connection.directory) and os.path.isfile(path):
                try:
                    self._sources.add_workflow(os.path.relpath(path), NO_OVERRIDES)
                except Refused as error:
                    terminal.say(
                        f"warning: no input file is sent, since the workflow cannot be read: {error}"
                    )

    def _add_list(self, file: Path) -> None:
        is_stdin, own = str(file) == "-", None
        if not (is_stdin or _is_a_stream(file) or (own := self._own(file))):
            return
        try:
            text = textfile.read_stream(sys.stdin.buffer, "stdin") if is_stdin else textfile.read_text(file)
        except ConfigError as error:
            raise Refused(str(error)) from None
        self._given["each_line"], self.input = (own, None) if own else ("-", text.encode())
        self._sources.add_list(own, text)
        if self._command != "submit":
            self.title = self._given["given_name"] or (file.stem if own else "commands")


def _is_a_stream(file: Path) -> bool:
    """Returns whether a file can be read only once, as that of `<(...)` can."""
    return os.path.exists(file) and not stat.S_ISREG(mode := os.stat(file).st_mode) and not stat.S_ISDIR(mode)
