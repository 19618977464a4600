"""Finds a machine by its name, or by the path of its file."""

from pathlib import Path
from typing import Any

from resource_configs.errors import ConfigError, suggest
from resource_configs.schema import Machine
from resource_configs.yamlfile import YamlFile

_SHIPPED = Path(__file__).parent / "machines"


def machine_names() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.yaml"))


def load_machine(name: str, base: Path = Path()) -> Machine:
    """`name` is a shipped machine's, or a path that is relative to `base`."""
    return _load(_find(name, base), ())[0]


def _find(name: str, base: Path) -> Path:
    if name in machine_names():
        return _SHIPPED / f"{name}.yaml"
    if "/" in name or name.endswith((".yaml", ".yml")):
        return base / Path(name).expanduser()
    raise ConfigError(
        f"there is no machine '{name}'. {suggest(name, machine_names())} "
        "For a machine of your own, give the path of its .yaml file."
    )


def _load(path: Path, extended_by: tuple[Path, ...]) -> tuple[Machine, dict[str, Any]]:
    file = YamlFile(path)
    if not isinstance(file.data, dict):
        raise file.error((), "a machine file holds `key: value` pairs; start with `extends: generic.slurm`.")
    data = {"name": path.stem} | file.data
    if (parent := data.pop("extends", None)) is not None:
        try:
            parent_path = _find(str(parent), path.parent)
        except ConfigError as error:
            raise file.error(("extends",), str(error)) from None
        extended_by += (path.resolve(),)
        if parent_path.resolve() in extended_by:
            raise file.error(("extends",), f"'{parent}' leads back to this file; extend another machine.")
        data = _merge(_load(parent_path, extended_by)[1], data)
    return file.validate(Machine, data), data


def _merge(inherited: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Mappings merge key by key. Any other value, a list too, replaces the inherited one."""
    merged = inherited | own
    for key, value in own.items():
        if isinstance(value, dict) and isinstance(inherited.get(key), dict):
            merged[key] = _merge(inherited[key], value)
    return merged
