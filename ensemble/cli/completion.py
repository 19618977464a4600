"""Completes arguments in the shell. It goes by the argument's name, so a new command has completion too."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import TYPE_CHECKING

import click

from ensemble.exceptions import Refused

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

_MOST_OFFERED = 200


def _sessions(context: click.Context, start: str) -> Iterable[str]:
    from ensemble.session import store

    return ["last", *sorted((file.parent.name for file in store.home().glob("*/session.json")), reverse=True)]


def _tasks(context: click.Context, start: str) -> Iterable[str]:
    from ensemble.session import store
    from ensemble.views.task_names import completions

    return completions(store.find(context.params.get("session") or "last").directory, start, _MOST_OFFERED)


def _machines(context: click.Context, start: str) -> Iterable[str]:
    from resource_configs.catalog import machine_names

    return machine_names()


class _Completed(click.types.StringParamType):
    def __init__(self, choices: Callable[[click.Context, str], Iterable[str]], paths: str | None) -> None:
        self._choices, self._paths = choices, paths

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list["CompletionItem"]:
        from click.shell_completion import CompletionItem

        try:
            names = (name for name in self._choices(ctx, incomplete) if name.startswith(incomplete))
            found = [CompletionItem(name) for name in islice(names, _MOST_OFFERED)]
        except (Refused, OSError):
            found = []
        return found or ([CompletionItem(incomplete, type=self._paths)] if self._paths else [])


def attach(command: click.Command) -> None:
    """Gives completion to the command's arguments and options whose value is a SESSION, a TASK or a NAME."""
    kinds = {"SESSION": _Completed(_sessions, "dir"), "TASK": _Completed(_tasks, None)}
    kinds["NAME"] = _Completed(_machines, "file")
    for parameter in command.params:
        if parameter.type is click.STRING:
            parameter.type = kinds.get(parameter.metavar or parameter.human_readable_name, parameter.type)
