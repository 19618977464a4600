"""Turns a task's `metadata` into the JSON that a session stores.

Scripts keep anything there, from models to open files. So what does not fit is left out, and nothing is refused.
"""

import json
import math
import numbers
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from pathlib import PurePath

from ensemble.model.numbers import number_or_text

MAX_CHARACTERS = 4096
_MAX_DEPTH = 10
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class _LeftOut(Exception):
    """A value is of no kind that JSON has, or too large."""


def stored_metadata(metadata: Mapping[object, object], all_text: bool = False) -> str:
    """Returns a JSON object of the entries that can be stored, or no text if there is none.

    `all_text` is for YAML, whose numbers arrive as text.
    """
    members, room = [], MAX_CHARACTERS - 1
    for key, value in metadata.items():
        with suppress(_LeftOut, ValueError):  # Python refuses to print a huge integer.
            member = _encode(_Converter(room, all_text).convert({key: value}, 0))[1:-1]
            member.encode()  # The journal is UTF-8, which has no lone surrogates.
            if len(member) < room:
                members.append(member)
                room -= len(member) + 1
    return f"{{{','.join(members)}}}" if members else ""


class _Converter:
    """Converts a value to JSON's types, and gives up as soon as it is sure to need more than `room`."""

    def __init__(self, room: int, all_text: bool) -> None:
        self._room, self._all_text = room, all_text

    def convert(self, value: object, depth: int) -> object:
        self._room -= len(value) + 1 if isinstance(value, str) else 1
        if self._room < 0 or depth > _MAX_DEPTH:
            raise _LeftOut
        if isinstance(value, str):
            return number_or_text(value) if self._all_text else value
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, numbers.Integral):
            return int(value) if int(value).bit_length() < 64 else str(value)
        if isinstance(value, numbers.Real):
            return float(value) if math.isfinite(value) else None
        if isinstance(value, PurePath | date):
            return str(value)
        if isinstance(value, list | tuple):
            return [self.convert(item, depth + 1) for item in value]
        if isinstance(value, Mapping) and all(isinstance(key, str | numbers.Real) for key in value):
            return {str(key): self.convert(item, depth + 1) for key, item in value.items()}
        raise _LeftOut
