"""Defines the options that say what is to run and where, which `run` and `plan` share."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import click

_Result = TypeVar("_Result")
_RESOURCE = {
    "resource": ("NAME", "The machine, in place of the file's."),
    "nodes": ("N", "The job's size."),
    "walltime": ("TIME", "Minutes, 01:30:00 or 1h30m."),
    "project": ("PROJECT", "The project or account to charge."),
    "queue": ("QUEUE", "The queue or partition."),
}


def override_options(command: Callable[..., _Result]) -> Callable[..., _Result]:
    """Adds the resource's options and `--set` to a command, which gets them as `overrides`."""

    @functools.wraps(command)
    def with_overrides(assignments: tuple[str, ...], **others: Any) -> _Result:
        from ensemble.workflow.overrides import Overrides

        resource = {key: value for key in _RESOURCE if (value := others.pop(key)) is not None}
        return command(overrides=Overrides.parse(resource, assignments), **others)

    click.option(
        "--set", "assignments", metavar="NAME=VALUE", multiple=True, help="Override one of the `variables`."
    )(with_overrides)
    for key, (metavar, text) in reversed(_RESOURCE.items()):
        click.option(f"--{key}", metavar=metavar, help=text)(with_overrides)
    return with_overrides
