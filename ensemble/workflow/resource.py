"""Defines the resource description: `resource_desc` in Python, `resource` in YAML."""

import os
import platform
import re
from collections.abc import Iterable, Mapping
from math import ceil
from typing import Annotated, Any, Literal

from ensemble.exceptions import EnTKTypeError
from ensemble.workflow.fields import CLOCK, PoolName, Size, total, validated
from resource_configs.catalog import is_slurm_site, machine_names
from resource_configs.checkers import AfterValidator, BeforeValidator, Limits, WithJsonSchema
from resource_configs.errors import suggest
from resource_configs.inputs import Field, Input
from resource_configs.mistakes import WrongType, key_error, short_repr
from resource_configs.schema import LaunchMethodName
from resource_configs.validation import Amount, Count, Line, Lines, ShellLines, rename

THIS_COMPUTER = "local.localhost"
_MINUTES = {"d": 1440, "h": 60, "m": 1, "min": 1, "s": 1 / 60}
SESSION_KEYS = ("pools", "max_node_hours")
"""The keys of a description that may also stand beside it: at a file's top level, or among a script's keywords."""
_MOST_POOLS = 100
_SYSTEM_NAMES = ("SLURM_CLUSTER_NAME", "LMOD_SYSTEM_NAME", "TACC_SYSTEM")


def _minutes(value: object) -> object:
    if isinstance(value, float):
        return ceil(value) if 0 < value < 1e9 else value
    if not isinstance(value, str):
        return value
    text = value.strip()
    if re.fullmatch(r"-?\d+", text):
        return value
    if found := re.fullmatch(r"(\d+):(\d\d)", text):
        hours, minutes = int(found[1]), int(found[2])
        raise ValueError(
            f"'{text}' is ambiguous: LSF reads it as hours:minutes, and Slurm as minutes:seconds. "
            f"Write minutes ({60 * hours + minutes}), or hours:minutes:seconds ({hours:02}:{minutes:02}:00)"
        )
    if found := CLOCK.fullmatch(text):
        return int(found[1] or 0) * 1440 + int(found[2]) * 60 + int(found[3]) + ceil(int(found[4]) / 60)
    if re.fullmatch(r"(\d+(\.\d+)? *(d|h|min|m|s) *)+|\d+\.\d+", text):
        return ceil(total(text, _MINUTES, "m"))
    raise WrongType(f"expected minutes, such as 90, or 01:30:00, or 1h30m, not {value!r}")


def _word(text: str) -> str:
    if not re.fullmatch(r"[\w.,:@+=/-]*", text):
        raise ValueError(f"{text!r} has a space or a symbol that a batch script cannot carry; check it")
    return text


_Word = Annotated[Line, AfterValidator(_word)]
_Minutes = Annotated[Count, BeforeValidator(_minutes), WithJsonSchema({"type": ["number", "string"]})]


_Machine = Annotated[Line, BeforeValidator(lambda v: v.__fspath__() if hasattr(v, "__fspath__") else v)]
NodeHours = Annotated[float, Limits(gt=0, le=10**12)]


class JobKeys(Input):
    """Describes the batch job to ask for: the machine, the job's size and time, and how tasks are launched."""

    resource: _Machine = ""
    walltime: _Minutes | None = None
    nodes: Count | None = None
    cpus: Count | None = None
    gpus: Amount | None = None
    memory: Size = 0
    """MB in all."""
    exclusive: bool = True
    """False asks for just `cpus`, `gpus` and `memory`, on nodes that other jobs share."""
    smt: Count | None = None
    gpu_unit: Literal["tile", "gpu"] | None = None
    project: _Word | None = None
    queue: _Word | None = None
    job_name: Line | None = None
    new_job: bool = False
    """Whether to submit a job even from inside one."""
    access_schema: str | None = None
    """EnTK's way to the machine. Ensemble always submits from where it runs."""
    batch_options: Lines = Field(default_factory=list)
    alloc_flags: list[_Word] = Field(default_factory=list)
    setup: ShellLines = Field(default_factory=list)
    launch_method: LaunchMethodName | None = None
    launcher_command: Line | None = None
    launcher_options: Lines | None = None
    mpi: _Word | None = None
    node_local_mpi: bool | Line | None = None
    share_cores: bool | None = None
    max_jobs: Annotated[int, Limits(ge=1, le=10_000)] = 1
    min_nodes: Count | None = None
    min_walltime: _Minutes | None = None
    shrink: bool = False

    @classmethod
    def known_keys(cls) -> Iterable[str]:
        return [*cls.model_fields, "schema", "system_architecture"]

    @classmethod
    def respell(cls, data: dict[str, Any]) -> dict[str, Any]:
        if data.get("schema") == data.get("access_schema"):
            data.pop("schema", None)
        rename(data, "schema", "access_schema")
        architecture = data.pop("system_architecture", None) or {}
        if not isinstance(architecture, Mapping) or architecture.keys() - {"smt", "options"}:
            raise key_error(
                "system_architecture", "expected a mapping with only `smt` and `options`", kind="type"
            )
        if (smt := architecture.get("smt")) and str(data.setdefault("smt", smt)) != str(smt):
            raise key_error(
                "system_architecture", "its `smt` contradicts the one beside it; keep one of the two"
            )
        if options := architecture.get("options"):
            data["alloc_flags"] = options.split() if isinstance(options, str) else options
        return {key: None if value == "" and key != "resource" else value for key, value in data.items()}


def _pool(value: object) -> dict[str, Any]:
    for key in (*SESSION_KEYS, "max_allocations", "idle_timeout"):
        if isinstance(value, Mapping) and key in value:
            raise key_error(key, "this holds for all pools together; put it beside `pools`")
    return JobKeys.model_validate({} if value is None else value).model_dump(exclude_unset=True)


def _by_name(value: object) -> object:
    if not isinstance(value, Mapping):
        raise WrongType(
            f"expected each pool under its name, as in {{sim: {{nodes: 8}}}}, not {short_repr(value)}"
        )
    if len(value) > _MOST_POOLS:
        raise ValueError(f"there are {len(value):,} pools, and the limit is {_MOST_POOLS}; use `max_jobs`")
    return value


PoolKeys = Annotated[
    dict[PoolName, Annotated[dict[str, Any], BeforeValidator(_pool)]], BeforeValidator(_by_name)
]
"""The keys that each pool gives itself, by the pool's name."""


class ResourceDescription(JobKeys):
    """Describes all jobs of a session. With `pools`, the other keys are what those have in common."""

    resource: _Machine
    pools: PoolKeys = Field(default_factory=dict)
    max_node_hours: NodeHours | None = None

    def check_consistency(self) -> None:
        for name, pool in self.by_pool().items():
            for key, most in (("min_nodes", "nodes"), ("min_walltime", "walltime")):
                if (least := getattr(pool, key) or 0) > (getattr(pool, most) or least):
                    of_pool = f" of the pool '{name}'" if name else ""
                    message = f"{least} is more than the `{most}`{of_pool}, which is {getattr(pool, most)}; lower it"
                    if key in self.pools.get(name, ()):
                        raise key_error("pools", message, name, key)
                    raise key_error(key, message + (", or give that pool its own" if name else ""))

    @property
    def has_pools(self) -> bool:
        """Returns whether its session needs a coordinator. Without `pools`, it then has one pool with no name."""
        least = self.min_nodes or self.min_walltime
        return bool(self.pools or self.max_jobs > 1 or least or self.shrink or self.max_node_hours)

    @property
    def is_plain_localhost(self) -> bool:
        """Returns whether it asks for just one job on this computer, without `setup`."""
        return self.resource == THIS_COMPUTER and not (self.setup or self.has_pools)

    def by_pool(self) -> dict[str, "ResourceDescription"]:
        """Returns the whole description of each pool's jobs."""
        described = {}
        for name, own in (self.pools or {"": {}}).items():
            # The size is given either in nodes or in what they hold, and a pool may choose the other way.
            other_way: dict[str, Any] = {"nodes": None} if own.get("cpus") or own.get("gpus") else {}
            if own.get("nodes"):
                other_way |= {"cpus": None, "gpus": self.gpus and None}
            described[name] = self.model_copy(update={**other_way, **own, "pools": {}})
        return described


def _is_here(label: str) -> bool:
    """Returns whether a resource's label names the cluster that this runs on.

    A job for one cluster must not be sent to another, only because both have Slurm.
    """
    names = [platform.node(), *(os.environ.get(name, "") for name in _SYSTEM_NAMES)]
    return re.split(r"[._]", label)[1].lower() in re.split(r"[^a-z0-9]+", " ".join(names).lower())


def from_python(data: object) -> tuple[ResourceDescription, str | None]:
    """Validates a script's `resource_desc`, and returns it with a warning or None.

    Unknown keys get only a warning, since EnTK ignores them and scripts therefore have them.
    """
    if not isinstance(data, Mapping):
        raise EnTKTypeError(
            f"resource_desc must be a dict such as {{'resource': 'local.localhost'}}, not {data!r}."
        )
    known = list(ResourceDescription.known_keys())
    kept = {key: value for key, value in data.items() if key in known}
    # To EnTK `schema` is an unknown key, so it can hold anything.
    if kept.get("access_schema") is not None or not isinstance(kept.get("schema"), str):
        kept.pop("schema", None)
    else:
        kept.pop("access_schema", None)
    notes = [
        f"ignoring the unknown key {key!r}. {suggest(str(key), known)}" for key in data if key not in known
    ]
    if isinstance(label := kept.get("resource"), str) and label not in machine_names():
        if re.fullmatch(r"local\.localhost_\w+", label) and not label.endswith(("_prte", "_flux")):
            kept["resource"] = "local.localhost"  # The others differ in how RADICAL-Pilot installs itself.
        elif is_slurm_site(label) and _is_here(label):
            kept["resource"] = "generic.slurm"
            notes.append(
                f"there is no file for {label}, so this cluster's Slurm describes it (generic.slurm)."
            )
    description = validated(ResourceDescription, kept, "resource_desc")
    return description, f"resource_desc: {' Also, '.join(notes)}" if notes else None
