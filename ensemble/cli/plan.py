"""Defines `ensemble plan`, which shows a run before it is submitted."""

import contextlib
import sys
from pathlib import Path

import click

from ensemble.cli.sessions import json_option


@click.command(
    context_settings={"ignore_unknown_options": True},
    epilog="Example: ensemble plan campaign.py --task event-1/forward/solver -- --events 40",
)
@click.argument("file", type=click.Path(path_type=Path))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@json_option
@click.option("--task", metavar="TASK", help="Show this task's ranks and launch files in full.")
@click.option("--all", "everything", is_flag=True, help="Show every kind of task and every different node.")
def plan(file: Path, arguments: tuple[str, ...], as_json: bool, task: str | None, everything: bool) -> None:
    """Show the batch script and every rank's place, and submit nothing.

    FILE is a YAML ensemble or a Python script. A script runs, with its ARGUMENTS, as far as its first
    AppManager.run(); what it prints goes to stderr. TASK is a uid, a path, or a part of one.
    """
    from ensemble.client.plan import script
    from ensemble.client.plan.planner import make
    from ensemble.client.yaml_request import request_from_yaml
    from ensemble.views import picture
    from ensemble.views import plan as view

    is_script = script.is_script(file)
    own_words = [str(file)] if is_script else [str(file), *arguments]
    for word in own_words:
        if word.startswith("-"):
            raise click.NoSuchOption(word, possibilities=["--all", "--json", "--task"])
    if arguments and not is_script:
        raise click.UsageError(
            f"{file} is not a Python script, so it takes no arguments. Remove {arguments[0]!r}."
        )
    with script.take_stdout() if is_script else contextlib.nullcontext(sys.stdout) as out:
        made = script.at_first_run(file, arguments, make) if is_script else make(request_from_yaml(file))
        colour = picture.wants_colour(out)
        if as_json:
            out.buffer.writelines(view.as_json(made, view.select(made, task)))
        elif task is not None:
            print(view.details(made, view.select(made, task), everything, colour), file=out)
        else:
            print(view.overview(made, everything, colour), file=out)
