"""Defines `ensemble schema`, which describes the YAML format to editors."""

import click

from ensemble.cli.examples import examples
from ensemble.cli.sessions import print_json


@click.command(epilog=examples("ensemble schema > ensemble.schema.json"))
def schema() -> None:
    """Print a JSON Schema of the YAML format.

    An editor then completes keys and marks mistakes. With the YAML language server, start the file with
    `# yaml-language-server: $schema=ensemble.schema.json`.
    """
    from ensemble.workflow.yaml.schema import json_schema

    print_json(json_schema())
