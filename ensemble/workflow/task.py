"""Defines a task as a script sees it: its description, and what has become of it."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any

from ensemble import states
from ensemble.exceptions import EnTKError, EnTKTypeError, UnknownField
from ensemble.workflow import changes, compat, identity
from ensemble.workflow.after import text_of
from ensemble.workflow.annotations import Annotations
from ensemble.workflow.description import TaskFields
from ensemble.workflow.fields import Uid, validated
from resource_configs.checkers import AfterValidator, BeforeValidator, PlainValidator
from resource_configs.errors import suggest
from resource_configs.inputs import Field
from resource_configs.mistakes import ValidationError, WrongType, first_mistake, key_error, short_repr
from resource_configs.validation import as_list

USE_ARGS = "this is for a command. A function takes `args`, as in args=(x,)."


def _no_parent() -> dict[str, str | None]:
    return {"uid": None, "name": None}


_Parent = Annotated[dict[str, str | None], AfterValidator(lambda given: _no_parent() | given)]


def _args(given: object) -> object:
    # The check of a tuple would take anything that it can iterate over, and make an array's rows the arguments.
    if not isinstance(given, tuple | list):
        raise WrongType(
            f"expected a tuple or list, not {short_repr(given)}. For one argument, write args=(x,)"
        )
    return given


def _kwargs(given: object) -> object:
    if not isinstance(given, Mapping):
        raise WrongType(f"expected a dict, not {short_repr(given)}. Write kwargs={{'name': x}}")
    return given


class _State(TaskFields):
    """Validates all the fields of a `Task`: its description, and what a script or a run adds to that."""

    uid: Uid = Field(default_factory=lambda: identity.next_uid("task"))
    function: Callable[..., Any] | None = None
    args: Annotated[tuple[Any, ...], BeforeValidator(_args)] = ()
    kwargs: Annotated[dict[str, Any], BeforeValidator(_kwargs)] = Field(default_factory=dict)
    state: str = states.INITIAL
    state_history: list[str] = Field(default_factory=list)
    exit_code: int | None = None
    path: str = ""
    """The sandbox, from the moment that the task starts."""
    annotations: Annotated[Annotations, PlainValidator(Annotations)] | None = None
    rts_uid: str | None = None
    exception: str | None = None
    exception_detail: str | None = None
    parent_stage: _Parent = Field(default_factory=_no_parent)
    parent_pipeline: _Parent = Field(default_factory=_no_parent)

    @classmethod
    def respell(cls, data: dict[str, Any]) -> dict[str, Any]:
        # Before the fields are checked, or the complaint would be that an argument is no text.
        if data.get("function") is not None and as_list(data.get("arguments")):
            raise key_error("arguments", USE_ARGS)
        return super().respell(data)


_KEYS = dict.fromkeys(_State.known_keys())
_DEFAULTS = vars(TaskFields.model_construct())
_FIRST_FIELDS = """
    name executable arguments environment prefix python_env pre_launch pre_exec post_exec post_launch exec_scope
    ranks cores_per_rank threads_per_rank gpus_per_rank mem_per_process ranks_per_node rank_groups mpi openmp
    gpu_visibility priority retries retry_pause timeout stall_timeout duration checkpoint_signal checkpoint_before
    sandbox stdout stderr error_is_fatal metadata upload_input_data link_input_data copy_input_data move_input_data
    link_output_data copy_output_data move_output_data download_output_data stage_on_error lfs_per_process tags tag
    entk
"""
"""The fields of the first release. Never add to them."""
_LATER = {key: default for key, default in _DEFAULTS.items() if key not in _FIRST_FIELDS.split()}
"""The fields that came later, with their defaults.

A subclass may have been using such a name for its own ends. So their values are not among a task's attributes, but
in its `_ens_later`, and in a subclass an attribute of that name is the subclass's own. Read them with `description`.
"""
_FIRST_DEFAULTS = {key: default for key, default in _DEFAULTS.items() if key not in _LATER}

# At run time a task is a plain object: a subclass's annotations and attributes are its own, and no fields.
if TYPE_CHECKING:
    _Fields = _State
else:
    _Fields = object


class Task(_Fields):
    """A task is one program, of one or more ranks.

    Write `Task(executable="./md", ranks=6)`, or set the fields one by one.
    """

    _ens_later: Mapping[str, Any] = {}
    """Those of the later fields that have been set. It is replaced, never changed: a copy of the task shares it."""

    def __init__(self, from_dict: Mapping[str, Any] | None = None, **fields: Any) -> None:
        if not (from_dict is None or isinstance(from_dict, Mapping)):
            raise EnTKTypeError(
                f"Task takes keywords or a dict, not {from_dict!r}. Write Task(executable=...)."
            )
        given = from_dict.as_dict() if isinstance(from_dict, Task) else from_dict or {}
        data = compat.converted({**given, **fields})
        for key in ("uid", "state"):
            if not data.get(key):
                data.pop(key, None)
        checked = _checked(data, f"task {data['name']!r}" if data.get("name") else "Task")
        later = {key: checked.pop(key) for key in _LATER}
        vars(self).update(
            checked,
            state_history=checked["state_history"] or [checked["state"]],
            _ens_later={k: later[k] for k in data if k in later and (k in fields or later[k] != _LATER[k])},
        )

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

    def annotate(self, inputs: object = None, outputs: object = None) -> None:
        """Records the files that the task reads and writes. An input is a file name, or `{producer: names}`."""
        annotations = vars(self)["annotations"] = self.annotations or Annotations()
        annotations.add(inputs, outputs, _label(self))

    def from_dict(self, data: Mapping[str, Any]) -> None:
        """Starts the task afresh from `data`."""
        if not isinstance(data, Mapping):
            raise EnTKTypeError(f"{_label(self)}: from_dict takes a dict, not {data!r}.")
        Task.__init__(self, data)

    def as_dict(self) -> dict[str, Any]:
        said_in_requirements = compat.fields_in_requirements(self)
        data = {key: copy.copy(self[key]) for key in self.keys() if key not in said_in_requirements}
        data.update((key, copy.copy(value)) for key, value in self._ens_later.items())
        if "after" in self._ens_later or type(self) is Task:
            data["after"] = list(map(text_of, self._ens_later.get("after", ())))
        data.update(
            rank_groups=[group.model_dump(exclude_unset=True) for group in self.rank_groups],
            annotations=self.annotations and self.annotations.as_dict(),
            cpu_reqs=dict(self.cpu_reqs),
            gpu_reqs=dict(self.gpu_reqs),
        )
        return data | ({"entk": {compat.OLD_STYLE: True}} if self.entk.get(compat.OLD_STYLE) else {})

    to_dict = as_dict

    def keys(self) -> list[str]:
        return [key for key in _KEYS if key != "command" and (key not in _LATER or _shows(self, key))]

    def items(self) -> list[tuple[str, Any]]:
        return [(key, self[key]) for key in self.keys()]

    def values(self) -> list[Any]:
        return [self[key] for key in self.keys()]

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def update(self, data: Mapping[str, Any] | Iterable[tuple[str, Any]] = (), **fields: Any) -> None:
        for key, value in dict(data, **fields).items():
            setattr(self, key, value)

    def set_fields(self, **fields: Any) -> None:
        """Sets fields, also those whose names a subclass has for attributes of its own."""
        self._ens_assign(fields)

    def _ens_assign(self, given: Mapping[str, Any]) -> None:
        """Changes some fields, or none if one of them is refused."""
        data = compat.converted(given)
        if data.get("uid", self.uid) != self.uid:
            raise EnTKError(
                f"{_label(self)}: a uid cannot be changed. Choose it with Task(uid=...), or use `name`."
            )
        checked = _checked({"uid": self.uid, "entk": self.entk, **data}, _label(self))
        changed = _State.respell({"entk": {}, **data}).keys()
        if "state" in changed:
            self.state_history.append(checked["state"])
        vars(self).update({key: checked[key] for key in changed if key not in _LATER})
        if later := {key: checked[key] for key in changed if key in _LATER}:
            self._ens_later = {**self._ens_later, **later}
        changes.touch(self.parent_pipeline["uid"])

    def __getitem__(self, key: str) -> Any:
        if key not in _KEYS and key not in vars(self):
            raise _unknown(key)
        return getattr(self, key)

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self, key, value)

    def __contains__(self, key: object) -> bool:
        return key in _KEYS and (key not in _LATER or _shows(self, str(key)))

    def __iter__(self) -> Iterator[str]:  # type: ignore[override]
        return iter(self.keys())

    def __len__(self) -> int:
        return len(Task.keys(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Task) and identity.first_uid(other) == identity.first_uid(self)

    def __hash__(self) -> int:
        return hash(identity.first_uid(self))

    def __repr__(self) -> str:
        shown = (f"{key}={self[key]!r}" for key in ("uid", "name", "executable", "state") if self[key])
        return f"{type(self).__name__}({', '.join(shown)})"

    def __setattr__(self, name: str, value: Any) -> None:
        if name in compat.REQUIREMENTS:
            self._ens_assign(compat.replacement(name, value, self.entk))
        elif name in _KEYS and (name not in _LATER or type(self) is Task):
            self._ens_assign({name: value})
        elif name.startswith("_") or type(self) is not Task:
            object.__setattr__(self, name, value)  # A subclass's own attribute.
        else:
            raise _unknown(name)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_"):
                raise AttributeError(name)
            if name == "result":  # No property, since a subclass may have an attribute of this name.
                return vars(self).get("_ens_result", lambda: None)()
            if name == "result_values" and (type(self) is Task or "results" in self._ens_later):
                return vars(self).get("_ens_result_values", {})
            if name in _LATER:
                return _later_field(self, name)
            if name in _KEYS or name == "entk":
                raise UnknownField(
                    f"{type(self).__name__}: call Task.__init__(self) before using its fields."
                )
            raise _unknown(name)


Mapping.register(Task)


def description(task: Task, owner: str) -> TaskFields:
    """Returns a task's fields as they are now, checked again: a list may have been changed in place."""
    values = vars(task)
    data = {key: values[key] for key, default in _FIRST_DEFAULTS.items() if values[key] != default}
    data.update(task._ens_later)
    if task.rank_groups:
        data["rank_groups"] = [dict(g) if isinstance(g, Iterable) else g for g in task.rank_groups]
    return validated(TaskFields, compat.converted(data), owner)


def mistaken_attributes(task: Task, judged: set[tuple[type, str]]) -> Iterator[str]:
    """Yields a warning for each of a subclass's own attributes that looks as if it were meant for the field.

    `judged` has those that need no further look, and is added to.
    """
    kind = type(task)
    for key in _LATER.keys() & vars(task).keys():
        if (
            (kind, key) in judged
            or hasattr(kind, key)
            or (own := vars(task)[key]) is task._ens_later.get(key)
        ):
            continue
        judged.add((kind, key))
        with contextlib.suppress(ValidationError):
            if getattr(TaskFields.model_validate({key: own}), key) != task._ens_later.get(key, _LATER[key]):
                yield (
                    f"{kind.__name__} is a subclass of Task, so its attribute `{key}` is its own, and does not set the "
                    f"field. For the field, use the constructor or set_fields({key}=...). If it is meant so, write "
                    f"`{key} = None` in the class."
                )


def _shows(task: Task, key: str) -> bool:
    """Returns whether the task's attribute `key` is the later field of that name."""
    return type(task) is Task or (
        key in task._ens_later and key not in vars(task) and not hasattr(type(task), key)
    )


def _later_field(task: Task, key: str) -> Any:
    if key not in task._ens_later:
        if type(task) is not Task:  # It may be asking whether it has set an attribute of its own yet.
            raise UnknownField(
                f"{type(task).__name__} has no attribute {key!r}. In a subclass of Task, give that field to the "
                f"constructor, or with set_fields({key}=...)."
            )
        # It is kept, since the script may be about to append to it.
        task._ens_later = {**task._ens_later, key: copy.copy(_LATER[key])}
    return task._ens_later[key]


def _checked(data: dict[str, Any], owner: str) -> dict[str, Any]:
    try:
        checked = _State.model_validate(data)
    except ValidationError as error:
        raise compat.as_written(first_mistake(error), data, owner) from None
    for state in (checked.state, *checked.state_history):
        identity.checked_state(state, owner)
    return vars(checked)


def _label(task: Task) -> str:
    return f"task {task.name!r}" if task.name else task.uid


def _unknown(name: object) -> UnknownField:
    return UnknownField(
        f"Task has no field {name!r}. {compat.RETIRED.get(str(name)) or suggest(str(name), _KEYS)}"
    )
