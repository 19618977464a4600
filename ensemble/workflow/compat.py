"""Translates EnTK's `cpu_reqs` and `gpu_reqs`, in both spellings, and makes its conversions.

Only the workflow sees them.
"""

from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import PurePath
from typing import Any

from ensemble.exceptions import InputError, UnknownField, UnknownTag
from ensemble.workflow.fields import as_error
from resource_configs.errors import suggest
from resource_configs.mistakes import Mistake, key_error

REQUIREMENTS = ("cpu_reqs", "gpu_reqs")
OLD_STYLE = "old_style"
"""A key among a task's `entk` values: it was described with old EnTK's keys."""

RETIRED = {"cores": "Use `ranks` and `cores_per_rank`."}
"""What to say about a field that scripts of long ago set."""

_OLD_KEYS = {
    "processes": "processes",
    "threads_per_process": "threads",
    "process_type": "process_type",
    "thread_type": "thread_type",
}
_FIELDS = {"cpu_processes": "ranks", "cpu_threads": "threads_per_rank", "gpu_processes": "gpus_per_rank"}
_FLAGS = {"cpu_process_type": ("mpi", "MPI"), "cpu_thread_type": ("openmp", "OpenMP")}


def _keys(kind: str) -> list[str]:
    return [f"{kind[:3]}_{key}" for key in _OLD_KEYS.values()]


def _new_key(kind: str, key: object) -> str | None:
    """Returns the current spelling of a requirement's key, or None if it is unknown."""
    if key in _OLD_KEYS:
        return f"{kind[:3]}_{_OLD_KEYS[key]}"
    return str(key) if key in _keys(kind) else None


def _unknown(kind: str, key: object) -> str:
    return f"unknown key {key!r}. {suggest(str(key), [*_keys(kind), *_OLD_KEYS])}"


def expand(data: dict[str, Any]) -> dict[str, Any]:
    """Replaces the requirements in a task's fields by our keywords. What those cannot hold goes to `entk`."""
    for kind in REQUIREMENTS:
        if kind not in data:
            continue
        if (given := data.pop(kind)) is None:
            continue
        if not isinstance(given, Mapping):
            raise key_error(
                kind, f"expected a dict such as {{'{kind[:3]}_processes': 1}}, not {given!r}", kind="type"
            )
        kept = data["entk"] = dict(data.get("entk") or {})
        for spelt, value in given.items():
            if (key := _new_key(kind, spelt)) is None:
                raise key_error(kind, _unknown(kind, spelt), kind="unknown_key")
            if spelt in _OLD_KEYS and kind == "cpu_reqs":
                kept[OLD_STYLE] = True
            if key in _FIELDS:
                # EnTK counts 0 threads as 1.
                own = None if key == "cpu_threads" and value in (0, "0") else value
                if key == "cpu_threads" and own == data.get("cores_per_rank"):
                    own = None  # It only repeats the cores, as `cpu_reqs` does when it is read.
                if data.get(_FIELDS[key]) is None:
                    data[_FIELDS[key]] = own
                elif own not in (None, data[_FIELDS[key]]):
                    raise key_error(kind, f"'{spelt}' contradicts '{_FIELDS[key]}'; keep one of the two")
                continue
            kept[key] = value
            if key in _FLAGS:
                data.setdefault(_FLAGS[key][0], str(value).lower() == _FLAGS[key][1].lower())
    return data


def replacement(kind: str, given: object, entk: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields for `task.cpu_reqs = given`: what it leaves out goes back to its default."""
    if given is None:
        given = {}
    if isinstance(given, Mapping):
        said = {_new_key(kind, key) for key in given}
        given = {**dict.fromkeys(key for key in _keys(kind) if key not in said), **given}
    kept = {key: value for key, value in entk.items() if key != OLD_STYLE or kind != "cpu_reqs"}
    return {kind: given, "entk": kept}


def fields_in_requirements(task: Any) -> set[str]:
    """Returns the fields that `cpu_reqs` and `gpu_reqs` repeat.

    A dict of the task leaves these out, so that a script can edit its `cpu_reqs` without contradiction.
    """
    fields = {*_FIELDS.values(), *(flag for flag, _ in _FLAGS.values())}
    return fields - {"threads_per_rank"} if task.cores_per_rank else fields


def converted(given: Mapping[str, Any]) -> dict[str, Any]:
    """Converts the values that EnTK takes from a script beyond the types of our fields, which YAML has too."""
    data = dict(given)
    for key in data.keys() & {"name", "uid", "path"}:
        if isinstance(data[key], int | float | PurePath):
            data[key] = str(data[key])
    if isinstance(words := data.get("arguments"), list | tuple):
        data["arguments"] = [str(w) if w is None or isinstance(w, list | tuple | dict) else w for w in words]
    for key, entries in data.items():
        if isinstance(entries, list | tuple) and key.endswith(("_exec", "_launch", "put_data")):
            data[key] = [entry for entry in entries if entry is not None]
    if isinstance(data.get("tag"), Mapping):  # For some releases it was the other name of `tags`.
        data["tags"], data["tag"] = data["tag"], None
    return data


def as_written(mistake: Mistake, data: Mapping[str, Any], owner: str) -> InputError:
    """Returns the error for a mistake in a task's `data`, by the requirement's key if the script has used that."""
    location = mistake.location
    if mistake.kind == "unknown_key" and len(location) > 1 and location[0] == "tags":
        return as_error(mistake, owner, UnknownTag)
    if len(location) == 1 and location[0] not in data:
        for kind in REQUIREMENTS:
            if not isinstance(data.get(kind), Mapping):
                continue
            for spelt in data[kind]:
                if _FIELDS.get(_new_key(kind, spelt) or "") == location[0]:
                    return as_error(mistake._replace(location=(kind, spelt)), owner)
    return as_error(mistake, owner)


class Requirements(MutableMapping[str, Any]):
    """Shows a task's keywords as `cpu_reqs` or `gpu_reqs`, by item or by attribute. Writes go to the task."""

    def __init__(self, task: Any, kind: str) -> None:
        vars(self).update(_task=task, _kind=kind)

    def __getitem__(self, spelt: str) -> Any:
        task, key = self._task, _new_key(self._kind, spelt)
        if key is None:
            raise UnknownField(f"{self._kind}: {_unknown(self._kind, spelt)}")
        if key == "cpu_threads":
            return task.threads_per_rank or task.cores_per_rank or 1
        if key in _FIELDS:
            return getattr(task, _FIELDS[key])
        written = task.entk.get(key)
        if key in _FLAGS:
            flag, word = _FLAGS[key]
            if getattr(task, flag):
                return word
            return None if written == word else written
        return 1 if key == "gpu_threads" and written is None else written

    def __setitem__(self, key: str, value: Any) -> None:
        self._task._ens_assign({self._kind: {key: value}})

    def __delitem__(self, key: str) -> None:
        self[key] = None

    def __iter__(self) -> Iterator[str]:
        return iter(_keys(self._kind))

    def __len__(self) -> int:
        return len(_OLD_KEYS)

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_"):
            raise AttributeError(key)
        return self[key]

    def __setattr__(self, key: str, value: Any) -> None:
        self[key] = value

    def as_dict(self) -> dict[str, Any]:
        return dict(self)

    copy = as_dict

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy must not write through to the task.
        return dict, (dict(self),)

    def __repr__(self) -> str:
        return repr(dict(self))
