"""Defines `ensemble join`, which gives a session the nodes of a batch job of the user's own."""

import click

from ensemble.cli.examples import examples
from ensemble.exceptions import EXIT_INCOMPLETE, EXIT_INTERRUPTED
from ensemble.text import count, printable


@click.command(epilog=examples("ensemble join fluid", "ensemble join fluid --pool gpu"))
@click.argument("session")
@click.option("--pool", metavar="NAME", default="", help="Take only what a job of this pool may run.")
def join(session: str, pool: str) -> int:
    """Add the nodes of your own batch job to a session.

    Run this inside that job. It takes any task that fits the job's nodes, and returns when no work is left for them.
    SESSION is a path, a name or `last`.
    """
    from ensemble.client.follow import Signals
    from ensemble.client.joining import Joining
    from ensemble.client.session_client import SessionClient
    from ensemble.model.states import DONE
    from ensemble.session import store
    from ensemble.views import phrases

    client, signals = SessionClient.open(store.find_own(session)), Signals()
    joining, name = Joining(client, pool), client.session.name
    for warning in joining.warnings:
        click.echo(f"warning: {printable(warning)}", err=True)
    with signals.caught(term=True):
        if (job := joining.start(signals.stop)) is None:
            click.echo(f"{name} is {client.state.state}, and has no work for this job.", err=True)
            return 0
        click.echo(f"This job has joined {name}, with {count(joining.nodes, 'node')}.", err=True)
        cause = joining.await_the_end(job, signals)
    done = sum(task.job == job.number and task.state == DONE for task in client.state.tasks.values())
    why = f": {printable(cause.full_message)}" if cause else ""
    click.echo(f"This job has done {count(done, 'task')}, and has left the session{why}")
    click.echo(f"Next: ensemble status {phrases.handle(client.session)}")
    return EXIT_INTERRUPTED if signals.interrupts else EXIT_INCOMPLETE if cause else 0
