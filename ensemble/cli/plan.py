"""Defines `ensemble plan`, which shows a run before it is submitted."""

import contextlib
import sys
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ensemble.cli.examples import examples
from ensemble.cli.run_options import (
    CommandOptions,
    check_one_source,
    command_options,
    incremental_options,
    options_with_a_value,
    override_options,
    requested,
)
from ensemble.cli.sessions import json_option

if TYPE_CHECKING:
    from ensemble.client.incremental.choices import Choices
    from ensemble.client.job.request import RunRequest
    from ensemble.views.planned import Plan
    from ensemble.workflow.overrides import Overrides

_AFTER_A_SCRIPT = ("--json", "--all", "--task", "--help", "-h")
"""All other options that follow a script are its own, since it may well have a `--nodes` too."""


class _Plan(click.Command):
    """Tells the options of `plan` from those of the script that it runs."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        from ensemble.client.plan.script import is_script

        with_value = options_with_a_value(self)
        own: list[str] = []
        scripts: list[str] = []
        words = iter(args)
        for word in words:
            if word == "--":
                scripts += words
            elif scripts and word.partition("=")[0] not in _AFTER_A_SCRIPT:
                scripts.append(word)
            elif word.startswith("-"):
                own += [word, *islice(words, word in with_value)]
            elif is_script(Path(word)):
                scripts.append(word)
            else:
                return super().parse_args(ctx, args)
        return super().parse_args(ctx, [*own, "--", *scripts] if scripts else args)


@click.command(
    cls=_Plan,
    epilog=examples(
        "ensemble plan fluid.yaml",
        "ensemble plan fluid.yaml --nodes 4 --task md-1.0-1",
        "ensemble plan campaign.py -- --events 40",
    ),
)
@click.argument("file", type=click.Path(path_type=Path), required=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@command_options
@incremental_options
@override_options
@json_option
@click.option("--task", metavar="TASK", help="Show this task's ranks and launch files in full.")
@click.option("--all", "everything", is_flag=True, help="Show every kind of task and every different node.")
def plan(
    file: Path | None,
    commands: CommandOptions,
    arguments: tuple[str, ...],
    choices: "Choices",
    overrides: "Overrides",
    as_json: bool,
    task: str | None,
    everything: bool,
) -> None:
    """Show what a run would do, without submitting anything.

    It prints the batch script, and the cores and GPUs of every rank. For an incremental run, it also says which tasks
    would run, and why.

    FILE is a YAML workflow or a Python script. A script runs with its ARGUMENTS up to its first AppManager.run(), and
    what it prints goes to stderr. Put the options for the resource and for an incremental run before the script's name.
    TASK is a task's name, uid or path.
    """
    from ensemble.client.incremental import planning
    from ensemble.client.plan import script
    from ensemble.client.plan.planner import make
    from ensemble.client.plan_hook import Compared
    from ensemble.views import picture
    from ensemble.views import plan as view

    def of_script(run: "RunRequest | Compared") -> "Plan":
        if isinstance(run, Compared):
            edit = replace(run.edit, request=run.edit.request.overridden(overrides))
            return planning.of_edit(run.session, run.state, edit, everything)
        if choices.is_incremental:
            raise click.UsageError(f"{file} uses an Executor, whose calls cannot be run incrementally.")
        return make(run.overridden(overrides))

    check_one_source(file, commands)
    is_script = file is not None and script.is_script(file)
    if is_script and overrides.variables:
        raise click.UsageError(f"--set is for the variables of a YAML file, and {file} is a script.")
    if arguments and not is_script:
        raise click.UsageError(
            f"{file} is not a Python script, so it takes no arguments. Remove {arguments[0]!r}."
        )
    with script.take_stdout() if is_script else contextlib.nullcontext(sys.stdout) as out:
        if file and is_script:
            made = script.at_first_run(file, arguments, choices, of_script)
        else:
            written = requested(file, commands, overrides)
            if choices.is_incremental or written.request.incremental:
                made = planning.make(written, choices, everything)
            else:
                made = make(written.request)
        colour = picture.wants_colour(out)
        if as_json:
            out.buffer.writelines(view.as_json(made, view.select(made, task)))
        elif task is not None:
            print(view.details(made, view.select(made, task), everything, colour), file=out)
        else:
            print(view.overview(made, everything, colour), file=out)
