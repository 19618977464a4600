"""Carries out `ensemble --on HOST COMMAND`, and defines `ensemble fetch`.

The command line is parsed here as always, which shows the files that it names, and is then written anew for the host.
"""

import contextlib
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, Any

import click

from ensemble import terminal
from ensemble.cli.examples import examples
from ensemble.exceptions import EXIT_CONNECTION_LOST, EXIT_INCOMPLETE, Refused
from ensemble.text import count, printable, size

if TYPE_CHECKING:
    from ensemble.client.remote.laptop.connection import Connection
    from ensemble.client.remote.laptop.written import Destination

_CHANGE_THINGS = ("run", "resume", "submit", "cancel", "clean", "share", "doctor", "mirror")
"""The commands that go on without the laptop. The others only show something."""
_NAME_FILES = ("run", "plan", "resume", "submit", "doctor", "resources")
_MOST_WARNINGS = 20


def on_host(**given: Any) -> int:
    """Takes the place of a command's own function."""
    from ensemble.client.remote.laptop import relay

    context = click.get_current_context()
    name = str(context.command.name)
    if name == "join":
        raise click.UsageError("join belongs inside a batch job of your own, so it does not work with --on.")
    destination = _destination(name, given)
    advice = "Nothing has been started. Give the command again; files that have arrived are not sent twice."
    with _connected(context, lambda: advice) as connection:
        text, session = None, given.get("name" if name == "resume" else "session") or "last"
        if name in _NAME_FILES:
            from ensemble.cli.remote_files import CommandFiles

            with contextlib.closing(CommandFiles(connection, name, given)) as files:
                files.send()
            text = files.input
            if (
                name == "run"
                and not given["session"]
                and re.fullmatch(r"[A-Za-z0-9][\w.-]{,59}", files.title, re.A)
            ):
                session = files.title  # Unlike `last`, it stays right when other runs have been started.
        command = relay.Command(
            _arguments(context, given),
            outlives=name in _CHANGE_THINGS,
            input=text,
            asks=name == "clean" and not (given["yes"] or given["dry_run"]),
            written=destination and destination.for_the_host(),
        )
        advice = "Give the command again."
        if name in ("run", "resume", "submit", "cancel", "status", "inspect"):
            status = f"{connection.program} status {quote(session)} --watch"
            advice = f"What has been started there goes on. To watch it: {status}"
        exit_status, written = relay.run(connection, command)
    if destination:
        destination.write(written)
    return exit_status


@click.command(
    epilog=examples("ensemble --on frontier fetch last", "ensemble --on frontier fetch fluid --to results")
)
@click.argument("session")
@click.option(
    "--to",
    "directory",
    metavar="DIR",
    default=".",
    type=click.Path(file_okay=False),
    help="The directory to copy them to.  [default: the current directory]",
)
def fetch(session: str, directory: str) -> int:
    """Copy a session's outputs from an SSH host.

    It needs --on. It copies the outputs and downloads that are new, and prints their names. A file that you have
    changed here is never overwritten. SESSION is a path on the host, a name or `last`.
    """
    from ensemble.client.remote import messages
    from ensemble.client.remote.laptop.fetching import Fetch
    from ensemble.client.remote.laptop.target import Target

    context = click.get_current_context()
    if context.find_root().params.get("host") is None:
        raise click.UsageError(
            f"fetch brings files from another computer: ensemble --on HOST fetch {session}"
        )
    with _connected(context, lambda: "What has arrived is whole. Fetch again for the rest.") as connection:
        outputs = connection.channel.ask(messages.ListOutputs(session), messages.Outputs)
        with Target(directory) as target:
            fetching, brought = Fetch(connection.channel, outputs, target), 0
            for name in fetching.run():
                click.echo(printable(str(Path(directory, name))))
                brought += 1
    warnings = [*outputs.warnings, *(f"{name} is not fetched: {why}." for name, why in fetching.left.items())]
    for warning in warnings[:_MOST_WARNINGS]:
        terminal.say(f"warning: {warning}")
    if len(warnings) > _MOST_WARNINGS:
        terminal.say(f"warning: ... and {len(warnings) - _MOST_WARNINGS:,} more.")
    if outputs.stamps:
        current = f"; {fetching.current:,} had nothing new" if fetching.current else ""
        total = f"{count(brought, 'file')} ({size(fetching.bytes_brought)})"
        terminal.say(f"Fetched {total} of {outputs.session}{current}.")
    else:
        terminal.say(f"{outputs.session} has no file to fetch. See `outputs` and `download_output_data`.")
    for note in outputs.notes:
        terminal.say(note)
    return EXIT_INCOMPLETE if warnings else 0


@contextlib.contextmanager
def _connected(context: click.Context, advice: Callable[[], str]) -> Iterator["Connection"]:
    """Gives the connection. If that is lost, it ends the command with what `advice` then says."""
    from ensemble.client.remote.channel import ConnectionLost
    from ensemble.client.remote.laptop.connection import Connection

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:  # Or ssh and half a file would stay behind.
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
    host = context.find_root().params["host"]
    try:
        with Connection(host) as connection:
            yield connection
    except ConnectionLost as error:
        terminal.say(f"error: the connection to {host} is lost: {error}. {advice()}")
        context.exit(EXIT_CONNECTION_LOST)


def _destination(name: str, given: dict[str, Any]) -> "Destination | None":
    """Takes the option by which a command writes files out of `given`, and returns where those go here."""
    from ensemble.client.remote.laptop.written import Destination

    if name == "export":
        return Destination("--radical", given.pop("directory"), suffix=".prof")
    if name == "report" and str(given["file"]) != "-":
        file = given.pop("file") or Path()
        return Destination("-o", file, suffix=".html") if file.is_dir() else Destination.of_file("-o", file)
    if name == "doctor" and (file := given.pop("file")):
        if os.path.lexists(file):
            raise Refused(f"{file} exists, and is never overwritten. Give another name, or remove it.")
        return Destination.of_file("--write", file)
    return None


def _arguments(context: click.Context, given: dict[str, Any]) -> list[str]:
    """Returns a command line that gives the host these values."""
    options: list[str] = []
    positional: list[str] = []
    for parameter in context.command.params:
        value = given.get(str(parameter.name))
        if value is None or value is False:
            continue
        for each in value if isinstance(value, tuple) else (value,):
            if isinstance(parameter, click.Argument):
                positional.append(str(each))
            else:
                options += [parameter.opts[-1]] if each is True else [parameter.opts[-1], str(each)]
    dashes = ["--"] if any(word.startswith("-") for word in positional) else []
    return [str(context.command.name), *options, *dashes, *positional]
