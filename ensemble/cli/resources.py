"""Defines `ensemble resources`, which describes machines."""

import click

from ensemble.cli.examples import examples
from ensemble.cli.sessions import json_option, print_json
from ensemble.exceptions import Refused


@click.command(epilog=examples("ensemble resources", "ensemble resources ornl.frontier"))
@click.argument("name", required=False)
@json_option
def resources(name: str | None, as_json: bool) -> None:
    """List the known machines, or show one in full.

    NAME is a machine's name, or the path of a machine file.
    """
    from ensemble.client.job import localhost
    from ensemble.views import resources as view
    from ensemble.worker.probe import probe
    from ensemble.workflow.resource import ResourceDescription
    from resource_configs.catalog import load_machine, machine_names
    from resource_configs.errors import ConfigError

    try:
        machines = [load_machine(each) for each in (machine_names() if name is None else [name])]
    except ConfigError as error:
        raise Refused(str(error)) from None
    machine = machines[0]
    if as_json:
        print_json([view.as_json(each) for each in machines] if name is None else view.as_json(machine))
    elif name is None:
        click.echo(view.listing(machines))
    elif machine.node is None and machine.batch.system == "local":
        here = localhost.describe(ResourceDescription(resource=machine.name), probe())
        click.echo(view.details(machine, here.topology))
    else:
        click.echo(view.details(machine, machine.node.topology() if machine.node else None))
