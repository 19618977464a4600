"""Defines `ensemble mirror` and `ensemble export`, which hand a session to other tools."""

import time
from pathlib import Path

import click

from ensemble.cli.examples import examples
from ensemble.exceptions import EXIT_INCOMPLETE, Refused


@click.command(
    epilog=examples("ENSEMBLE_MONGODB_URL=mongodb://db.example.org/lab ensemble mirror last --follow")
)
@click.argument("name", metavar="SESSION")
@click.option("--follow", is_flag=True, help="Keep sending until the session ends.")
@click.option(
    "--from-start", is_flag=True, help="Send everything again, as for a new queue or an emptied database."
)
def mirror(name: str, follow: bool, from_start: bool) -> int:
    """Bring a session's mirrors in RabbitMQ and MongoDB up to date.

    ENSEMBLE_RABBITMQ_URL and ENSEMBLE_MONGODB_URL name the servers. SESSION is a path, a name or `last`.
    """
    from ensemble.mirrors.address import KINDS
    from ensemble.mirrors.feeds import Mirrors
    from ensemble.mirrors.watch import SessionWatch
    from ensemble.session import store
    from ensemble.text import printable

    session, mirrors = store.find_own(name), Mirrors()
    if not mirrors.addresses:
        choices = " or ".join(f"{kind.variable} ({kind.example})" for kind in KINDS.values())
        raise Refused(f"no mirror is switched on. Set {choices}.")
    watch = SessionWatch(session)
    is_over = watch.is_over()
    try:
        mirrors.start(session, from_start=from_start)
        while follow and not is_over and any(feed.is_busy for feed in mirrors.feeds):
            time.sleep(0.25)
            is_over = watch.is_over()
        mirrors.finish(patient=True)
    finally:
        mirrors.stop()
    for feed in mirrors.feeds:
        if feed.report.complete:
            click.echo(f"{feed.address.label} is up to date.")
        else:
            advice = f"Check the server and {feed.address.kind.variable}, then run this again."
            click.echo(
                printable(f"error: {feed.address.label} is behind: {feed.problem}. {advice}"), err=True
            )
    return 0 if all(feed.report.complete for feed in mirrors.feeds) else EXIT_INCOMPLETE


@click.command(epilog=examples("ensemble export last --radical profiles/"))
@click.argument("name", metavar="SESSION")
@click.option(
    "--radical",
    "directory",
    metavar="DIR",
    required=True,
    type=click.Path(path_type=Path),
    help="Write RADICAL profiles into this directory.",
)
def export(name: str, directory: Path) -> None:
    """Write a session as profiles for radical.analytics.

    SESSION is a path, a name or `last`.
    """
    from ensemble.mirrors import profiles
    from ensemble.session import store

    for file in profiles.export(store.find(name), directory):
        click.echo(file)
