"""The `ensemble` command. Each command imports what it needs, so that all of them start quickly."""

import os
import sys

import click

from ensemble import __version__
from ensemble.cli import running, sessions
from ensemble.exceptions import EXIT_BAD_INPUT, EXIT_INCOMPLETE, EXIT_INTERRUPTED, EnTKError, InputError
from ensemble.text import printable


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="ensemble")
def ensemble() -> None:
    """Run pipelines of simulations in one batch job, with every rank in its place."""


for _command in (running.run, sessions.inspect, sessions.list_sessions, sessions.cancel):
    ensemble.add_command(_command)


def main() -> None:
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
        status = EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_INCOMPLETE
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python reports it again at exit.
        status = EXIT_INCOMPLETE
    sys.exit(status or 0)
