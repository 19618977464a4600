"""The commands that take an ensemble's file."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from ensemble.exceptions import EXIT_INCOMPLETE, EXIT_INTERRUPTED, Refused
from ensemble.states import DONE

if TYPE_CHECKING:
    from ensemble.client.target import Order


def order_from_yaml(file: Path) -> "Order":
    from ensemble.client.target import Order
    from ensemble.workflow import yamlfile

    read = yamlfile.read(file)
    place = f"{read.file.place(('resource',))}: "
    return Order(read.name, read.workflow, read.resource, file.absolute().parent, read.on_failure, place)


@click.command(epilog="Example: ensemble run melt.yaml")
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--rehearse", "rehearsal", is_flag=True, help="Run here, with the target machine's layouts and wrappers."
)
def run(file: Path, rehearsal: bool) -> int:
    """Run the ensemble in a YAML file, and follow it to its end."""
    from ensemble.client import rehearse, target
    from ensemble.client.follow import Follower, Signals
    from ensemble.client.submit import submit
    from ensemble.views import summary

    if file.suffix == ".py":
        raise Refused(f"{file}: `ensemble run` takes YAML. Start a script with `python {file}`.")
    order = order_from_yaml(file)
    where = rehearse.resolve_here(order) if rehearsal or rehearse.is_requested() else target.resolve(order)
    signals = Signals()
    with signals.caught(term=where.setting != "submitted"):
        follower = Follower(submit(order.workflow, where), signals)
        follower.follow()
    click.echo(summary.render(follower.session, follower.state))
    if signals.interrupts:
        return EXIT_INTERRUPTED
    return 0 if follower.state.state == DONE else EXIT_INCOMPLETE
