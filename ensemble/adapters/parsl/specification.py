"""Translates an app's `parsl_resource_specification` into task fields."""

from collections.abc import Mapping
from typing import Any

from parsl.executors.errors import InvalidResourceSpecification

from ensemble.workflow.description import TaskFields
from resource_configs.errors import suggest

_RENAMED = {
    "num_ranks": "ranks",
    "cores": "cores_per_rank",
    "gpus": "gpus_per_rank",
    "memory": "mem_per_process",
    "disk": "lfs_per_process",
}
_COUNTS = ("num_nodes", "num_ranks", "ranks_per_node")
"""Parsl's `MPIExecutor` takes these as text too."""


def fields_of(specification: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the task fields for a specification, which may have those and the keys of Parsl's own executors."""
    known = [*TaskFields.known_keys(), *_RENAMED, "num_nodes", "running_time_min"]
    for key in specification.keys() - known:
        raise InvalidResourceSpecification({key}, f"A task has no such field. {suggest(str(key), known)}")
    fields: dict[str, Any] = {}
    for key, value in specification.items():
        if (field := _RENAMED.get(key, key)) != key and field in specification:
            raise InvalidResourceSpecification({key, field}, "They mean the same. Give only one.")
        fields[field] = _count(key, value) if key in _COUNTS else value
    if "running_time_min" in fields:
        fields["duration"] = f"{fields.pop('running_time_min')}m"
    if isinstance(fields.get("priority"), int):
        fields["priority"] *= -1  # As in the HighThroughputExecutor, the lowest starts first.
    if nodes := fields.pop("num_nodes", None):
        _spread(fields, nodes)
    return fields


def _count(key: str, value: object) -> int:
    if not str(value).isdecimal() or int(str(value)) < 1:
        raise InvalidResourceSpecification({key}, f"It has to be a whole number from 1, not {value!r}.")
    return int(str(value))


def _spread(fields: dict[str, Any], nodes: int) -> None:
    """Completes `ranks` and `ranks_per_node`, so that the ranks lie evenly on so many nodes."""
    ranks = fields.setdefault("ranks", nodes * fields.get("ranks_per_node", 1))
    each = fields.setdefault("ranks_per_node", max(1, _count("ranks", ranks) // nodes))
    if ranks != nodes * each:
        raise InvalidResourceSpecification(
            {"num_nodes"}, f"{nodes} nodes with {each} ranks each are not {ranks} ranks. Leave it out."
        )
