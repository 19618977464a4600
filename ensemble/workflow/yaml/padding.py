"""Refuses a zero-padded value that a task's shell would read as an octal number, where the zeros cannot be dropped.

A variable may name a file too, and it may be set in one field and read in another. So the task is read as one script.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from shlex import quote
from typing import Any

from ensemble.workflow.yaml import placeholders, shellnumbers
from ensemble.workflow.yaml.placeholders import Problem, Sandbox, Value
from ensemble.workflow.yaml.shellrisks import SLOT
from ensemble.workflow.yaml.stand_ins import StandIn
from ensemble.workflow.yaml.template import Copy
from resource_configs.mistakes import Location
from resource_configs.validation import as_list

_STEPS = ("pre_launch", "pre_exec", "post_exec", "post_launch")


class PaddingCheck:
    """Checks each copy of one task for values that its shell would misread as octal."""

    def __init__(self, fields: Mapping[str, Any], values: set[Value]) -> None:
        """`fields` are a task's as they are written, and `values` their placeholders."""
        self._fields, self._values = fields, values

    def check(self, copy: Copy) -> None:
        for piece in self._values:
            # A name may have no value here, but only in the tasks that an entry gathers.
            value = piece.among(copy.values) if piece.name in copy.values else ""
            if isinstance(value, StandIn) and piece in self._misreadings:
                value.require(_is_read_right)
            if shellnumbers.is_misread(value) and piece in self._misreadings:
                at, variable = self._misreadings[piece]
                way, spelling = (f" from ${variable}", f"${variable}") if variable else ("", piece.written)
                message = (
                    f"{piece.written} is {value}, and bash reads it{way} as a number, where a leading zero means "
                    f"octal. Write $((10#{spelling})) where the number is needed."
                )
                raise Problem(at, message, piece.written)

    @cached_property
    def _misreadings(self) -> dict[Value, tuple[Location, str]]:
        """Maps each placeholder that is read as a number to its place, and the variable that passes it on."""
        script = ""
        gaps: list[tuple[Value | Sandbox, Location]] = []
        unpadded: set[int] = set()
        for separator, written, at, is_shell in _parts(self._fields, ()):
            pieces = placeholders.parse(written, at)
            text = SLOT.join(piece for piece in pieces if isinstance(piece, str))
            if is_shell:
                unpadded.update(len(gaps) + gap for gap in shellnumbers.numeric_gaps(text))
            gaps += ((piece, at) for piece in pieces if not isinstance(piece, str))
            script += separator + (text if is_shell else quote(text))
        found = {}
        for gap, variable in sorted(shellnumbers.misreadings(script, unpadded), reverse=True):
            piece, at = gaps[gap]
            if isinstance(piece, Value):
                found[piece] = at, variable
        return found


def _is_read_right(value: str) -> bool:
    return not shellnumbers.is_misread(value)


def _parts(fields: Mapping[str, Any], at: Location) -> Iterator[tuple[str, str, Location, bool]]:
    """Yields the script's parts: what goes before each, its text, its place, and whether it is shell text or one
    word.
    """
    if isinstance(environment := fields.get("environment"), dict):
        for name, value in environment.items():
            variable = name if name.isidentifier() else "_"
            yield from (
                (f"\n{variable}=", *each, False) for each in _texts(value, (*at, "environment", name))
            )
    for key in (*_STEPS, "prefix", "command", "executable"):
        yield from (("\n", *each, True) for each in _texts(fields.get(key), (*at, key)))
    yield from ((" ", *each, False) for each in _texts(fields.get("arguments"), (*at, "arguments")))
    groups: Any = as_list(fields.get("rank_groups") or [])
    for index, group in enumerate(groups):
        if isinstance(group, dict):
            yield from _parts(group, (*at, "rank_groups", index))


def _texts(data: object, at: Location) -> Iterator[tuple[str, Location]]:
    if isinstance(data, str):
        yield data, at
    elif isinstance(data, list | dict):
        for key, item in data.items() if isinstance(data, dict) else enumerate(data):
            yield from _texts(item, (*at, key))
