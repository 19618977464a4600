"""EnTK's `cpu_reqs` and `gpu_reqs`, in both spellings. Nothing beyond the workflow sees them."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from ensemble.exceptions import UnknownField
from resource_configs.errors import suggest
from resource_configs.validation import key_error

REQUIREMENTS = ("cpu_reqs", "gpu_reqs")
OLD_STYLE = "old_style"
"""A key among a task's `entk` values: it was described with old EnTK's keys."""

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
    return f"{kind[:3]}_{_OLD_KEYS[key]}" if key in _OLD_KEYS else str(key) if key in _keys(kind) else None


def _unknown(kind: str, key: object) -> str:
    return f"unknown key {key!r}. {suggest(str(key), [*_keys(kind), *_OLD_KEYS])}"


def expand(data: dict[str, Any]) -> dict[str, Any]:
    """Replaces the requirements in a task's fields by our keywords. What those cannot hold goes to `entk`."""
    for kind in REQUIREMENTS:
        if kind not in data:
            continue
        given = data.pop(kind) or {}
        if not isinstance(given, Mapping):
            raise key_error(kind, f"expected a dict such as {{'{kind[:3]}_processes': 1}}, not {given!r}")
        kept = data["entk"] = dict(data.get("entk") or {})
        for spelt, value in given.items():
            if (key := _new_key(kind, spelt)) is None:
                raise key_error(kind, _unknown(kind, spelt))
            if spelt in _OLD_KEYS and kind == "cpu_reqs":
                kept[OLD_STYLE] = True
            if key in _FIELDS:
                # EnTK counts 0 threads as 1.
                own = None if key == "cpu_threads" and value in (0, "0") else value
                if data.setdefault(_FIELDS[key], own) != own:
                    raise key_error(kind, f"'{spelt}' contradicts '{_FIELDS[key]}'; keep one of the two")
                continue
            kept[key] = value
            if key in _FLAGS:
                data.setdefault(_FLAGS[key][0], str(value).lower() == _FLAGS[key][1].lower())
    return data


def defaults(kind: str) -> dict[str, None]:
    """An assignment of requirements starts from these."""
    return dict.fromkeys(_keys(kind))


class Requirements(MutableMapping[str, Any]):
    """A live view of a task's keywords, by item or by attribute."""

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
            return word if getattr(task, flag) else None if written == word else written
        return 1 if key == "gpu_threads" and written is None else written

    def __setitem__(self, key: str, value: Any) -> None:
        self._task.assign({self._kind: {key: value}})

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

    def __repr__(self) -> str:
        return repr(dict(self))
