"""Defines the `ensemble` command. Each subcommand imports what it needs, so that all of them start quickly."""

import gc
import io
import os
import pkgutil
import sys
from importlib import import_module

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
Example: ensemble run melt.yaml
Each command has its own --help. For completion in bash (or zsh, with zsh_source):
  eval "$(_ENSEMBLE_COMPLETE=bash_source ensemble)"
"""


@click.group(
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}, epilog=_EPILOG
)
@click.version_option(__version__, prog_name="ensemble")
def ensemble() -> None:
    """Run pipelines of simulations in one batch job, with every rank in its place."""


# Every click command that a module of this package defines is a command.
for _module in pkgutil.iter_modules(__path__):
    for _value in vars(import_module(f"{__name__}.{_module.name}")).values():
        if isinstance(_value, click.Command):
            completion.attach(_value)
            ensemble.add_command(_value)


def main() -> None:
    """Runs the command line, and turns errors into a message and an exit status."""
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
    gc.freeze()  # Or Python's collections at exit would walk all of them.
    sys.exit(status or 0)
