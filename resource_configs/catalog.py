"""Finds a machine by its name, or by the path of its file."""

import os
import re
from pathlib import Path
from typing import Any, get_args

from resource_configs.errors import ConfigError, suggest
from resource_configs.schema import BATCH_SYSTEM_OF, LaunchMethodName, Machine
from resource_configs.yamlfile import YamlFile

_SHIPPED = Path(__file__).parent / "machines"
_VARIANTS: dict[str, LaunchMethodName | None] = {
    "prte": "prun",
    "jsrun": "jsrun",
    "flux": "flux",
    "interactive": None,
}
"""What EnTK's labels put after a machine's name. A run finds out by itself that it is inside a job."""


def machine_names() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.yaml"))


def is_slurm_site(label: str) -> bool:
    """Returns whether this is EnTK's label for a machine at a site that runs Slurm."""
    sites = "access|xsede|tacc|sdsc|psc|purdue|princeton|rutgers|uva|ncsa"
    return bool(re.fullmatch(rf"({sites})\.(?!ya?ml$)\w+", label))


def load_machine(name: str, base: Path = Path()) -> Machine:
    """Reads a machine's file and those that it extends.

    `name` is a shipped machine's, a variant such as `ornl.summit_prte`, or a path relative to `base`.
    """
    path, method = _find(name, base)
    machine, _ = _load(path, method, ())
    return machine.known_as(name if path.parent == _SHIPPED else str(path.absolute()))


def is_machine_file(name: str) -> bool:
    """Returns whether a machine is named by the path of its file."""
    return name.isprintable() and ("/" in name or name.endswith((".yaml", ".yml")))


def _find(name: str, base: Path) -> tuple[Path, LaunchMethodName | None]:
    names = machine_names()
    machine, _, variant = name.rpartition("_")
    if name in names:
        return _SHIPPED / f"{name}.yaml", None
    if machine in names and variant in _VARIANTS:
        return _SHIPPED / f"{machine}.yaml", _VARIANTS[variant]
    if is_machine_file(name):
        return base / os.path.expanduser(name), None
    if is_slurm_site(name):
        raise ConfigError(
            f"there is no machine {name!r}. Run this on that cluster's login node, with generic.slurm, which asks "
            "Slurm for the description. To try it on this computer, use local.localhost."
        )
    raise ConfigError(
        f"there is no machine {name!r}. {suggest(name, names)} "
        "For a machine of your own, give the path of its .yaml file. generic.slurm is any Slurm cluster."
    )


def _load(
    path: Path, method: LaunchMethodName | None, extended_by: tuple[str, ...]
) -> tuple[Machine, dict[str, Any]]:
    """Returns the machine in a file, and its data merged with what it extends."""
    file = YamlFile(path)
    if not isinstance(file.data, dict):
        raise file.error((), "a machine file holds `key: value` pairs; start with `extends: generic.slurm`.")
    data = {"name": path.stem} | file.data
    if (parent := data.pop("extends", None)) is not None:
        inherited = _inherit(file, parent, extended_by)
        unconfirmed = inherited.get("unconfirmed") or {}
        left = {key: text for key, text in unconfirmed.items() if not _gives_value(data, key)}
        data = _merge(inherited | {"unconfirmed": left}, data)
    elif not (data.get("batch") and data.get("launch")):
        raise file.error((), "name a machine after `extends:`, or else give both `batch` and `launch`.")
    machine = file.validate(Machine, data)
    if method is None:
        return machine, data
    if BATCH_SYSTEM_OF.get(method, machine.batch.system) != machine.batch.system:
        raise ConfigError(f"{machine.name} has no {method}. Name the machine without the suffix.")
    machine = machine.with_launch_method(method)
    return machine, data | {"launch": machine.launch.model_dump()}


def _inherit(file: YamlFile, parent: object, extended_by: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(parent, str):
        raise file.error(("extends",), "expected one machine's name, or the path of one file.")
    try:
        path, method = _find(parent, file.path.parent)
    except ConfigError as error:
        raise file.error(("extends",), str(error)) from None
    if not os.path.isfile(path):
        raise file.error(("extends",), f"there is no file {path}. Give its path from this file's directory.")
    extended_by += (os.path.realpath(file.path),)
    if os.path.realpath(path) in extended_by:
        raise file.error(("extends",), f"'{parent}' leads back to this file; extend another machine.")
    machine, data = _load(path, method, extended_by)
    launch = file.data.get("launch")
    if isinstance(launch, dict) and launch.get("method") in get_args(LaunchMethodName):
        return data | {"launch": machine.with_launch_method(launch["method"]).launch.model_dump()}
    return data


def _gives_value(data: dict[str, Any], dotted: str) -> bool:
    """Returns whether a file replaces the value of this key. Of a mapping it changes only a part."""
    first, _, rest = dotted.partition(".")
    if isinstance(value := data.get(first), dict):
        return bool(rest) and _gives_value(value, rest)
    return value is not None


def _merge(inherited: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Merges a file's data over what it inherits.

    Mappings merge key by key. Any other value, a list too, replaces the inherited one.
    """
    merged = inherited | own
    for key, value in own.items():
        if isinstance(value, dict) and isinstance(inherited.get(key), dict):
            merged[key] = _merge(inherited[key], value)
        elif value is None and isinstance(inherited.get(key), dict):
            merged[key] = inherited[key]  # A section whose lines are all commented out changes nothing.
    return merged
