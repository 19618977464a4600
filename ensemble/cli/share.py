"""Defines `ensemble share`, which lets colleagues read a session."""

import click

from ensemble.cli.examples import examples
from ensemble.text import printable


@click.command(epilog=examples("ensemble share last abc123"))
@click.argument("session")
@click.argument("group")
def share(session: str, group: str) -> None:
    """Let a Unix group read a session, but not change it.

    That includes all that the session writes later, and the tasks' commands and variables.
    SESSION is a path, a name or `last`.
    """
    from shlex import quote

    from ensemble.session import sharing, store

    found = store.find_own(session)
    for warning in sharing.share(found, group):
        click.echo(f"warning: {printable(warning)}", err=True)
    path = quote(str(found.directory))
    click.echo(printable(f"{group} can read it: ensemble inspect {path}\nTo stop that: chmod 700 {path}"))
