"""Defines the options that say what is to run and where, which `run`, `plan`, `resume` and `submit` share."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import click

if TYPE_CHECKING:
    from ensemble.client.incremental.written import WrittenWorkflow
    from ensemble.workflow.overrides import Overrides

_Result = TypeVar("_Result")
_Options = Mapping[str, tuple[str, str]]
"""The placeholder and the help of options that take text, by the names of their keys in YAML."""

_RESOURCE: _Options = {
    "resource": ("NAME", "The machine, such as generic.slurm, in place of the file's."),
    "nodes": ("N", "The job's number of nodes."),
    "walltime": ("TIME", "The job's time limit: minutes, 01:30:00 or 1h30m."),
    "project": ("PROJECT", "The project or account to charge."),
    "queue": ("QUEUE", "The queue or partition."),
}
_TASK: _Options = {
    "name": ("TEXT", "The task's name. With --each-line, the line's number is added."),
    "ranks": ("N", "Ranks per command."),
    "cores_per_rank": ("N", "Cores per rank."),
    "gpus_per_rank": ("N", "GPUs per rank, or a share such as 0.25."),
    "pool": ("NAME", "The pool to run in, if the session has pools."),
}


class CommandOptions(NamedTuple):
    """Holds the options for tasks that are in no YAML file."""

    each_line: Path | None
    fields: Mapping[str, str]


def incremental_options(command: Callable[..., _Result]) -> Callable[..., _Result]:
    """Adds the options of an incremental run to a command, which gets them as `choices`."""

    @functools.wraps(command)
    def with_choices(**others: Any) -> _Result:
        from ensemble.client.incremental.choices import Choices

        return command(choices=Choices(*map(others.pop, Choices._fields)), **others)

    options = (
        click.option(
            "--incremental",
            is_flag=True,
            help="Continue the latest session, and run only what is new, changed or failed.",
        ),
        click.option("--session", metavar="SESSION", help="Continue this session in place of the latest."),
        click.option(
            "--rerun", metavar="TASK", multiple=True, help="Run these tasks again, and what comes after them."
        ),
        click.option(
            "--keep",
            metavar="TASK",
            multiple=True,
            help="Accept a change to these tasks without running them.",
        ),
        click.option(
            "--only", metavar="TASK", multiple=True, help="Run only these tasks, and what they need."
        ),
    )
    for option in reversed(options):
        option(with_choices)
    return with_choices


def override_options(command: Callable[..., _Result]) -> Callable[..., _Result]:
    """Adds the resource's options and `--set` to a command, which gets them as `overrides`."""

    @functools.wraps(command)
    def with_overrides(assignments: tuple[str, ...], **others: Any) -> _Result:
        from ensemble.workflow.overrides import Overrides

        overrides = Overrides.parse(_take(_RESOURCE, others), assignments)
        return command(overrides=overrides, **others)

    click.option(
        "--set",
        "assignments",
        metavar="NAME=VALUE",
        multiple=True,
        help="Override one of the file's `variables`.",
    )(with_overrides)
    _add(_RESOURCE, with_overrides)
    return with_overrides


def overrides_among(parameters: Mapping[str, Any]) -> "Overrides":
    """Returns the `overrides` that a command will make of these parameters."""
    from ensemble.workflow.overrides import Overrides

    return Overrides.parse(_take(_RESOURCE, dict(parameters)), parameters["assignments"])


def command_options(command: Callable[..., _Result]) -> Callable[..., _Result]:
    """Adds `--each-line` and the options of its tasks to a command, which gets them as `commands`."""

    @functools.wraps(command)
    def with_commands(each_line: Path | None, **others: Any) -> _Result:
        commands = CommandOptions(each_line, _take(_TASK, others))
        return command(commands=commands, **others)

    _add(_TASK, with_commands)
    click.option(
        "--each-line",
        type=click.Path(path_type=Path, allow_dash=True, readable=False),
        metavar="FILE",
        help="Run each line of FILE as a task, in this directory; - is stdin.",
    )(with_commands)
    return with_commands


def requested(
    file: Path | None, commands: CommandOptions, overrides: "Overrides", may_be_empty: bool = False
) -> "WrittenWorkflow":
    """Returns the run that the command line asks for: of a YAML file, of a list of commands, or of nothing yet."""
    from ensemble.client.incremental.written import WrittenWorkflow
    from ensemble.client.yaml_request import request_from_yaml

    check_one_source(file, commands)
    if file:
        return WrittenWorkflow.read_by(lambda uids: request_from_yaml(file, overrides, uids))
    from ensemble.client import command_request

    if commands.each_line:
        request = command_request.request_from_lines(commands.each_line, commands.fields, overrides)
    elif may_be_empty:
        request = command_request.request_without_tasks(overrides)
    else:
        raise click.UsageError("Give a FILE, or a list of commands with --each-line.")
    return WrittenWorkflow.read_by(lambda uids: request)  # No line can name another's sandbox.


def check_one_source(file: Path | None, commands: CommandOptions) -> None:
    if file and commands.each_line:
        raise click.UsageError(f"Give either {file} or --each-line, not both.")
    if commands.fields and not commands.each_line:
        raise click.UsageError(f"{_flag(next(iter(commands.fields)))} is only for the tasks of --each-line.")


def options_with_a_value(command: click.Command) -> set[str]:
    options = (each for each in command.params if isinstance(each, click.Option) and not each.is_flag)
    return {name for option in options for name in option.opts}


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _add(options: _Options, command: Callable[..., object]) -> None:
    for key, (metavar, text) in reversed(list(options.items())):
        click.option(_flag(key), f"given_{key}", metavar=metavar, help=text)(command)


def _take(options: _Options, parameters: dict[str, Any]) -> dict[str, str]:
    """Removes these options from a command's parameters, and returns those that were given."""
    return {key: value for key in options if (value := parameters.pop(f"given_{key}")) is not None}
