"""Reads the arguments of `AppManager`, in EnTK's old and new order and with Ensemble's own keywords."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from ensemble.client.incremental.choices import Choices
from ensemble.exceptions import EnTKTypeError, EnTKValueError
from ensemble.session.config import IDLE_TIMEOUT, OnFailure
from ensemble.workflow.fields import Seconds, validated
from ensemble.workflow.python_envs import PythonEnvs
from ensemble.workflow.resource import NodeHours, PoolKeys
from resource_configs.checkers import BeforeValidator
from resource_configs.errors import suggest
from resource_configs.inputs import Field, Input
from resource_configs.validation import Amount, Count, Line

_NEW_ORDER = (
    "config_path", "reattempts", "resubmit_failed", "autoterminate", "write_workflow", "rts", "rts_config",
    "name", "base_path",
)  # fmt: skip
_OLD_ORDER = (
    "config_path", "hostname", "port", "username", "password", "reattempts", "resubmit_failed", "autoterminate",
    "write_workflow", "rts", "rmq_cleanup", "rts_config", "name",
)  # fmt: skip
_SERVER = ("hostname", "port", "username", "password")
_RESUBMISSIONS = 3

_Path = Annotated[str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, Path) else value)]
_Names = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)
]


class Options(Input):
    """Holds the arguments of `AppManager`, once they have been checked."""

    name: Line | None = None
    on_failure: OnFailure = "continue"
    autoterminate: bool = True
    idle_timeout: Seconds = IDLE_TIMEOUT
    max_allocations: Count | None = None
    pools: PoolKeys = Field(default_factory=dict)
    max_node_hours: NodeHours | None = None
    max_failures: Count | None = None
    resume: _Path | None = None
    retry_failed: bool = False
    incremental: bool = False
    session: _Path | None = None
    rerun: _Names = ()
    keep: _Names = ()
    only: _Names = ()
    python_envs: PythonEnvs = Field(default_factory=dict)
    reattempts: Amount = 1
    resubmit_failed: bool = False
    write_workflow: bool = False
    rts: Literal["radical.pilot", "mock"] = "radical.pilot"
    rts_config: dict[str, Any] | None = None
    base_path: _Path = "."

    @property
    def choices(self) -> Choices:
        return Choices(self.incremental, self.session, self.rerun, self.keep, self.only)

    def allocations(self, has_pools: bool) -> int:
        """Returns `max_allocations`, or 0 for its default. EnTK's `reattempts` counts jobs that follow each other."""
        return self.max_allocations or (0 if has_pools else self.reattempts)

    @property
    def retries(self) -> int:
        return _RESUBMISSIONS if self.resubmit_failed else 0


def parse(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Options, list[str]]:
    """Returns the options, and the notes for the user. No note shows a value, since one may be a password."""
    order = _OLD_ORDER if _is_old(arguments) else _NEW_ORDER
    if len(arguments) > len(order):
        raise EnTKTypeError(f"AppManager takes at most {len(order)} arguments in order. Use keywords.")
    given = {key: value for key, value in zip(order, arguments, strict=False) if value is not None}
    if twice := given.keys() & keywords.keys():
        raise EnTKTypeError(f"AppManager: '{twice.pop()}' is given both in order and by keyword. Keep one.")
    given |= {key: value for key, value in keywords.items() if value is not None}
    notes = []
    if given.keys() & _SERVER:
        notes.append("note: hostname, port, username and password are not used: no server is needed.")
    defaults = _stored(given.pop("config_path")) if "config_path" in given else {}
    for key in sorted(given.keys() - {*Options.model_fields, *_SERVER, "rmq_cleanup"}):
        notes.append(
            f"warning: AppManager: ignoring the unknown keyword '{key}'. {suggest(key, Options.model_fields)}"
        )
    known = {key: value for key, value in (defaults | given).items() if key in Options.model_fields}
    options = validated(Options, known, "AppManager")
    if options.retry_failed and not options.resume:
        raise EnTKValueError(
            "AppManager: retry_failed needs resume=SESSION. For a new run, give tasks `retries`."
        )
    check_incremental(options, options.choices)
    if (options.rts_config or {}).get("sandbox_cleanup"):
        notes.append("note: sandbox_cleanup is not used: the sandboxes are kept.")
    return options, notes


def check_incremental(options: Options, choices: Choices) -> None:
    if choices.is_incremental and options.resume:
        raise EnTKValueError(
            "AppManager: `resume` continues the same workflow, and an incremental run compares an edited one. "
            "Keep one; an incremental run names its session with `session`."
        )
    is_known = options.name or choices.session or hasattr(sys.modules["__main__"], "__file__")
    if choices.is_incremental and not is_known:
        raise EnTKValueError(
            "AppManager: an incremental run finds its session by its name, and there is no script to take one from. "
            "Give it a `name`."
        )
    if choices.is_incremental and options.rts == "mock":
        raise EnTKValueError(
            "AppManager: a run with rts='mock' cannot be incremental, since it would replace real results."
        )


def passwords(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[str]:
    """Returns the server's password, if it is given, so that it can be hidden in the script's stored text."""
    given = dict(zip(_OLD_ORDER if _is_old(arguments) else (), arguments, strict=False))
    return [str(each["password"]) for each in (given, keywords) if each.get("password")]


def _is_old(arguments: Sequence[Any]) -> bool:
    """Returns whether the arguments are in EnTK's old order: too many, or of a type that does not suit the new one."""
    given = dict(zip(_NEW_ORDER, arguments, strict=False))
    return (
        len(arguments) > len(_NEW_ORDER)
        or isinstance(given.get("reattempts"), str)
        or any(given.get(key) not in (None, True, False) for key in _NEW_ORDER[2:5])
        or any(isinstance(given.get(key), int) for key in _NEW_ORDER[5:])
    )


def _stored(directory: object) -> dict[str, Any]:
    file = Path(str(directory), "config.json")
    try:
        data = json.loads(file.read_bytes())
    except OSError as error:
        raise EnTKValueError(f"AppManager: config_path: cannot read {file}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise EnTKValueError(f"AppManager: config_path: {file} is not JSON: {error}.") from None
    if not isinstance(data, dict):
        raise EnTKValueError(f"AppManager: config_path: {file} must hold an object of AppManager's keywords.")
    return data
