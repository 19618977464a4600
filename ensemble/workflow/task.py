"""A task as a script sees it: its description, and what has become of it."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, PlainValidator

from ensemble import states
from ensemble.exceptions import EnTKError, EnTKTypeError, UnknownField
from ensemble.workflow import changes, compat, identity
from ensemble.workflow.annotations import Annotations
from ensemble.workflow.description import TaskFields
from ensemble.workflow.fields import Uid, validated
from resource_configs.errors import suggest


def _no_parent() -> dict[str, str | None]:
    return {"uid": None, "name": None}


class _State(TaskFields):
    uid: Uid = Field(default_factory=lambda: identity.next_uid("task"))
    state: str = states.INITIAL
    state_history: list[str] = Field(default_factory=lambda: [states.INITIAL])
    exit_code: int | None = None
    path: str = ""
    """The sandbox, from the moment that the task starts."""
    annotations: Annotated[Annotations, PlainValidator(Annotations)] | None = None
    rts_uid: str | None = None
    exception: str | None = None
    exception_detail: str | None = None
    parent_stage: dict[str, str | None] = Field(default_factory=_no_parent)
    parent_pipeline: dict[str, str | None] = Field(default_factory=_no_parent)


class Task(_State):
    """One program, of one or more ranks. `Task(executable="./md", ranks=6)`, or set the fields one by one."""

    def __init__(self, from_dict: Mapping[str, Any] | None = None, **fields: Any) -> None:
        if not (from_dict is None or isinstance(from_dict, Mapping)):
            raise EnTKTypeError(
                f"Task takes keywords or a dict, not {from_dict!r}. Write Task(executable=...)."
            )
        data = {**(from_dict or {}), **fields}
        if not data.get("uid"):
            data.pop("uid", None)
        checked = validated(_State, data, f"task {data['name']!r}" if data.get("name") else "Task")
        identity.checked_state(checked.state, "Task")
        self.__setstate__(checked.__getstate__())

    @property
    def luid(self) -> str:
        parents = (parent["name"] or parent["uid"] for parent in (self.parent_pipeline, self.parent_stage))
        return ".".join([*filter(None, parents), self.name or self.uid])

    @property
    def command(self) -> str:
        return self.executable

    @property
    def cpu_reqs(self) -> compat.Requirements:
        return compat.Requirements(self, "cpu_reqs")

    @property
    def gpu_reqs(self) -> compat.Requirements:
        return compat.Requirements(self, "gpu_reqs")

    def description(self, owner: str) -> TaskFields:
        """The fields as they are now, checked again: a list may have been changed in place."""
        values = vars(self)
        data = {
            key: values[key] for key in TaskFields.model_fields if values[key] or key in self.model_fields_set
        }
        data["rank_groups"] = [dict(group) for group in self.rank_groups]
        return validated(TaskFields, data, owner)

    def assign(self, data: Mapping[str, Any]) -> None:
        """Changes some fields, or none if one of them is refused."""
        if data.get("uid", self.uid) != self.uid:
            raise EnTKError(
                f"{self._label}: a uid cannot be changed. Choose it with Task(uid=...), or use `name`."
            )
        checked = validated(_State, {"uid": self.uid, "entk": self.entk, **data}, self._label)
        changed = _State.respell(dict(data)).keys()
        if "state" in changed:
            self.state_history.append(identity.checked_state(checked.state, self._label))
        vars(self).update({key: vars(checked)[key] for key in changed})
        self.model_fields_set.update(changed)
        changes.touch(self.parent_pipeline["uid"])

    def annotate(self, inputs: object = None, outputs: object = None) -> None:
        """An input is a file name, or `{producer: names}`."""
        annotations = vars(self)["annotations"] = self.annotations or Annotations()
        annotations.add(inputs, outputs, self._label)

    def from_dict(self, data: Mapping[str, Any]) -> None:
        """Starts the task afresh from `data`."""
        if not isinstance(data, Mapping):
            raise EnTKTypeError(f"{self._label}: from_dict takes a dict, not {data!r}.")
        Task.__init__(self, data)

    def as_dict(self) -> dict[str, Any]:
        data = {key: copy.copy(self[key]) for key in self.keys()}
        data["rank_groups"] = [group.model_dump(exclude_unset=True) for group in self.rank_groups]
        # Said once, and in the spelling that keeps their meaning.
        for key in (
            "ranks",
            "gpus_per_rank",
            "mpi",
            "openmp",
            *([] if self.cores_per_rank else ["threads_per_rank"]),
        ):
            del data[key]
        cpu_reqs = dict(self.cpu_reqs) | {
            "cpu_threads": self.threads_per_rank or (None if self.cores_per_rank else 1)
        }
        return data | {"cpu_reqs": cpu_reqs, "gpu_reqs": dict(self.gpu_reqs), "entk": dict(self.entk)}

    to_dict = as_dict

    def keys(self) -> list[str]:
        return [key for key in _State.known_keys() if key != "command"]

    def items(self) -> list[tuple[str, Any]]:
        return [(key, self[key]) for key in self.keys()]

    def values(self) -> list[Any]:
        return [self[key] for key in self.keys()]

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def update(self, data: Mapping[str, Any] | Iterable[tuple[str, Any]] = (), **fields: Any) -> None:
        for key, value in dict(data, **fields).items():
            setattr(self, key, value)

    @property
    def _label(self) -> str:
        return f"task {self.name!r}" if self.name else self.uid

    def __getitem__(self, key: str) -> Any:
        return getattr(self, key)

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self, key, value)

    def __contains__(self, key: object) -> bool:
        return key in list(_State.known_keys())

    def __iter__(self) -> Iterator[str]:  # type: ignore[override]
        return iter(self.keys())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Task) and other.uid == self.uid

    def __hash__(self) -> int:
        return hash(self.uid)

    def __repr_args__(self) -> Iterable[tuple[str, Any]]:
        return [(key, value) for key in ("uid", "name", "executable", "state") if (value := self[key])]

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__"):
            super().__setattr__(name, value)
        elif name in compat.REQUIREMENTS and isinstance(value, Mapping):
            given = dict(value)
            validated(TaskFields, {name: given}, self._label)
            self.assign({name: compat.defaults(name)})
            self.assign({name: given})
        elif name.startswith("_") or (type(self) is not Task and name not in self):
            vars(self)[name] = value  # A subclass's own attribute.
        else:
            self.assign({name: value})

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_"):
                raise AttributeError(name)
            raise UnknownField(f"Task has no field '{name}'. {suggest(name, _State.known_keys())}")
