"""Defines the `ensemble` command. Each subcommand imports what it needs, so that all of them start quickly."""

import gc
import io
import os
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import import_module
from typing import NoReturn

import click

from ensemble import __version__
from ensemble.cli import completion
from ensemble.exceptions import (
    EXIT_BAD_INPUT,
    EXIT_INCOMPLETE,
    EXIT_INTERRUPTED,
    EnTKError,
    InputError,
    exit_status,
)
from ensemble.text import printable

_EPILOG = """\b
Examples:
  ensemble plan fluid.yaml        # show what would run, and where
  ensemble run fluid.yaml         # submit the job, and follow it
  ensemble inspect last           # see what happened, and why
  ensemble results last           # print the table of results
  ensemble --on frontier status   # run a command on an SSH host

\b
Each command has its own --help, with examples. For completion in bash (in zsh, write zsh_source):
  eval "$(_ENSEMBLE_COMPLETE=bash_source ensemble)"
"""
_MODULES = {
    "cancel": "sessions", "clean": "clean", "doctor": "doctor", "export": "mirrors", "fetch": "remote",
    "inspect": "sessions", "join": "join", "list": "sessions", "mirror": "mirrors", "plan": "plan",
    "report": "sessions", "resources": "resources", "results": "results", "resume": "running", "run": "running",
    "schema": "schema", "share": "share", "status": "sessions", "submit": "submit",
}  # fmt: skip
"""The module of this package that defines each command."""


@cache
def _load(name: str) -> click.Command:
    values = vars(import_module(f"{__name__}.{_MODULES[name]}")).values()
    command = next(each for each in values if isinstance(each, click.Command) and each.name == name)
    completion.attach(command)
    return command


class _Commands(Mapping[str, click.Command]):
    """Imports a command when it is first asked for."""

    def __getitem__(self, name: str) -> click.Command:
        return _load(name)

    def __iter__(self) -> Iterator[str]:
        return iter(_MODULES)

    def __len__(self) -> int:
        return len(_MODULES)


class _Group(click.Group):
    """Has a command run on the host, if `--on` names one."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if (host := ctx.params.get("host")) in _MODULES and args[0] not in _MODULES:
            ctx.fail(f"--on needs a host before the command: ensemble --on HOST {host} ...")
        name, command, rest = super().resolve_command(ctx, args)
        if command and name != "fetch" and ctx.params.get("host") is not None:
            from copy import copy

            from ensemble.cli.remote import on_host

            command = copy(command)
            command.callback = on_host
        return name, command, rest

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except click.NoSuchOption as error:
            if error.option_name != "--on":
                raise
            example = f"ensemble --on HOST {ctx.invoked_subcommand} ..."
            raise click.UsageError(f"--on goes before the command: {example}", error.ctx) from None


@click.group(
    cls=_Group,
    commands=_Commands(),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=_EPILOG,
)
@click.version_option(__version__, prog_name="ensemble")
@click.option("--on", "host", metavar="HOST", help="Run the command on this SSH host, through your own ssh.")
def ensemble(host: str | None) -> None:
    """Run many simulations in one batch job, with every rank on its own cores and GPUs.

    A workflow lists tasks. Each run of it leaves a session: a directory with the tasks' sandboxes, and a journal
    of what has happened.
    """


def main() -> NoReturn:
    status = run_command_line()
    gc.freeze()  # Or Python's collections at exit would walk all modules and workflows.
    sys.exit(status)


def run_command_line() -> int:
    """Runs the command, turns an error into a message, and returns the exit status."""
    # Modules and workflows live to the end, and each collection would walk them again.
    gc.set_threshold(100_000, 50, 1000)
    gc.enable()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may be outside the locale's alphabet.
    try:
        status = ensemble.main(prog_name="ensemble", standalone_mode=False)
        sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        status = EXIT_BAD_INPUT
    except (click.Abort, KeyboardInterrupt):
        status = EXIT_INTERRUPTED
    except (InputError, EnTKError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        status = exit_status(error)
    except MemoryError as error:
        error.__traceback__ = None  # Its frames hold what has filled the memory.
        print("error: there is too little memory here. Raise `ulimit -v`, or split the run.", file=sys.stderr)
        status = EXIT_INCOMPLETE
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python reports it again at exit.
        status = EXIT_INCOMPLETE
    return status or 0
