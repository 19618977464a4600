"""The commands that take an ensemble's file."""

from pathlib import Path

import click

from ensemble.exceptions import EXIT_INCOMPLETE, EXIT_INTERRUPTED, Refused
from ensemble.states import DONE


@click.command(epilog="Example: ensemble run melt.yaml")
@click.argument("file", type=click.Path(path_type=Path))
def run(file: Path) -> int:
    """Run the ensemble in a YAML file, and follow it to its end."""
    from ensemble.client import target
    from ensemble.client.follow import Follower, Signals
    from ensemble.client.submit import submit
    from ensemble.views import summary
    from ensemble.workflow import yamlfile

    if file.suffix == ".py":
        raise Refused(f"{file}: `ensemble run` takes YAML. Start a script with `python {file}`.")
    ensemble = yamlfile.read(file)
    place = f"{ensemble.file.place(('resource',))}: "
    origin = file.absolute().parent
    where = target.resolve(
        target.Order(ensemble.name, ensemble.workflow, ensemble.resource, origin, ensemble.on_failure, place)
    )
    signals = Signals()
    with signals.caught(term=where.setting != "submitted"):
        follower = Follower(submit(ensemble.workflow, where), signals)
        follower.follow()
    click.echo(summary.render(follower.session, follower.state))
    if signals.interrupts:
        return EXIT_INTERRUPTED
    return 0 if follower.state.state == DONE else EXIT_INCOMPLETE
