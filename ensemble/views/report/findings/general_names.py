"""Gives all copies of a written pipeline, stage or task one name, such as `md-{{T}}` or `cycle-*`.

A session stores only the filled names, so the placeholders are found again from the values of the sweeps.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from posixpath import basename, splitext
from typing import NamedTuple

from ensemble.model.task import Values

_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_MOST_READINGS = 64
_MOST_SWEEPS = 40
_MOST_NUMBERED = 8
_MOST_UNRELATED = 12
_MOST_NAMES = 50

_Reading = tuple[str, ...]
"""Pieces of text, with the name of a value between each two."""


class Named(NamedTuple):
    scope: str
    """Only names of one scope can count as one."""
    name: str
    values: Values
    is_ordered: bool
    """Whether it may come after one whose name differs only in a number. A few such stay apart."""


class _Sweep:
    """Holds the ways to read a name that all copies so far agree with, the likeliest first."""

    def __init__(self, name: str, values: Mapping[str, str]) -> None:
        self._name, self._differs = name, False
        found = (islice(_readings(name, 0, values, in_words), _MOST_READINGS) for in_words in (False, True))
        self._readings = list(dict.fromkeys(chain.from_iterable(found)))

    def takes(self, name: str, values: Mapping[str, str]) -> bool:
        if not (left := [each for each in self._readings if _filled(each, values) == name]):
            return False
        self._readings = left
        self._differs |= name != self._name
        return True

    def __str__(self) -> str:
        reading = self._readings[0] if self._differs else (self._name,)
        return "".join(f"{{{{{piece}}}}}" if at % 2 else piece for at, piece in enumerate(reading))


def general_names(named: Sequence[Named]) -> list[str]:
    """Returns for each the name that it shares with its like."""
    sweeps: dict[tuple[str, ...], list[_Sweep]] = {}
    found = [
        (
            each.scope,
            _sweep_of(each, sweeps) if each.values else each.name,
            each.is_ordered or bool(each.values),
        )
        for each in named
    ]
    names = {key: str(key[1]) for key in found}
    patterns = {key: (key[0], _NUMBER.sub("*", name), key[2]) for key, name in names.items()}
    alike = Counter(pattern for pattern, _ in {(patterns[key], name) for key, name in names.items()})
    for key, pattern in patterns.items():
        if alike[pattern] > (_MOST_NUMBERED if key[2] else 1):
            names[key] = pattern[1]
    # Names that say nothing of each other, such as those of molecules, are one entry too if there are many.
    odd = [key for key, name in names.items() if "*" not in name and "{{" not in name]
    sizes = Counter((scope, is_ordered) for scope, _, is_ordered in odd)
    for key in odd:
        if sizes[key[0], key[2]] > (_MOST_NAMES if key[2] else _MOST_UNRELATED):
            names[key] = "*"
    return [names[key] for key in found]


def _sweep_of(named: Named, sweeps: dict[tuple[str, ...], list[_Sweep]]) -> _Sweep | str:
    values = dict(named.values)
    known = sweeps.setdefault((named.scope, *values), [])
    for name, value in named.values:
        if "/" in value:
            values[f"{name}.name"] = basename(value)
            values[f"{name}.stem"] = splitext(basename(value))[0]
    for sweep in reversed(known):
        if sweep.takes(named.name, values):
            return sweep
    if len(known) == _MOST_SWEEPS:  # The names are made in a way that cannot be read back.
        return named.name
    known.append(_Sweep(named.name, values))
    return known[-1]


def _readings(name: str, start: int, values: Mapping[str, str], in_words: bool) -> Iterator[_Reading]:
    """Yields the ways to read the rest of a name, those with the earliest placeholders first.

    With `in_words`, a value may be a part of a longer word or number.
    """
    for at in range(start, len(name)):
        for key, value in values.items():
            end = at + len(value)
            if value and name.startswith(value, at) and (in_words or _stands_alone(name, at, end)):
                yield from ((name[start:at], key, *rest) for rest in _readings(name, end, values, in_words))
    yield (name[start:],)


def _stands_alone(name: str, start: int, end: int) -> bool:
    pairs = (name[at - 1 : at + 1] for at in (start, end) if 0 < at < len(name))
    return not any(pair.isalpha() or pair.isdigit() for pair in pairs)


def _filled(reading: _Reading, values: Mapping[str, str]) -> str:
    pieces = list(reading)
    pieces[1::2] = [values.get(key, "") for key in reading[1::2]]
    return "".join(pieces)
