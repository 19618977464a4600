"""Records what a task says that it reads and writes. An annotation moves no file and changes no order."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from ensemble.exceptions import EnTKTypeError, Refused
from resource_configs.mistakes import WrongType

KEYS = ("inputs", "outputs", "depends_on")


class Annotations(dict[str, list[str]]):
    """Holds a task's `inputs`, `outputs` and `depends_on`, which can be read by item or by attribute."""

    def __init__(self, given: Mapping[str, Iterable[str]] | None = None) -> None:
        if given is None:
            given = {}
        if not isinstance(given, Mapping) or set(given) - set(KEYS):
            raise WrongType(f"expected a dict of {', '.join(KEYS)}, not {given!r}; use annotate()")
        super().__init__({key: list(map(str, _listed(given.get(key)))) for key in KEYS})

    def __getattr__(self, key: str) -> list[str]:
        if key not in self:
            raise AttributeError(key)
        return self[key]

    def as_dict(self) -> dict[str, list[str]]:
        return {key: list(value) for key, value in self.items()}

    def as_tuples(self) -> tuple[tuple[str, ...], ...]:
        return tuple(tuple(map(str, self[key])) for key in KEYS)

    def add(self, inputs: object, outputs: object, owner: str) -> None:
        for entry in _listed(inputs):
            pairs = entry.items() if isinstance(entry, Mapping) else [(None, entry)]
            for producer, names in pairs:
                if producer is not None and not hasattr(producer, "uid"):
                    raise EnTKTypeError(f"{owner}: annotate: expected {{task: file name}}, not {entry!r}.")
                origin = "" if producer is None else f"{producer.uid}:"
                self._extend("inputs", (f"{origin}{name}" for name in _listed(names)))
                self._extend("depends_on", [] if producer is None else [producer.uid])
        for name in map(str, _listed(outputs)):
            if name in self["outputs"]:
                warnings.warn(f"{owner}: the output '{name}' is annotated twice.", stacklevel=3)
            self._extend("outputs", [name])

    def check(self, earlier: Mapping[str, "Annotations"], owner: str) -> None:
        """Refuses an input that no earlier task declares as its output.

        `earlier` has the annotations of the tasks before this one in its pipeline, by uid.
        """
        for entry in self["inputs"]:
            uid, _, name = entry.partition(":")
            if uid in self["depends_on"] and (uid not in earlier or name not in earlier[uid]["outputs"]):
                raise Refused(
                    f"{owner}: it is annotated to read '{name}' from {uid}, and no earlier task of its pipeline "
                    "declares that output. Annotate the producer's outputs, or correct the name."
                )

    def _extend(self, key: str, values: Iterable[str]) -> None:
        self[key] = list(dict.fromkeys([*self[key], *values]))


def _listed(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | set):
        return list(value)
    return [value] if value else []
