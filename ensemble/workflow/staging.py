"""Parses the entries of the staging lists: `source` or `source > target`, in all of EnTK's forms."""

import os
import re
from collections.abc import Mapping
from posixpath import basename, normpath
from typing import Annotated, Literal

from ensemble.model.task import Base, FilePlace, Transfer
from ensemble.workflow.fields import Mixed, parts_of, to_text
from ensemble.workflow.naming import readings
from ensemble.workflow.task_paths import SHARED
from launch_methods.recipe import Part
from resource_configs.checkers import BeforeValidator, PlainValidator, WithJsonSchema
from resource_configs.mistakes import WrongType
from resource_configs.validation import as_list

INPUTS = ("upload_input_data", "link_input_data", "copy_input_data", "move_input_data")
OUTPUTS = ("link_output_data", "copy_output_data", "move_output_data", "download_output_data")

# For each list: what it does, and where relative sources and targets are.
_LISTS: dict[str, tuple[Literal["copy", "link", "move"], Base, Base]] = {
    "upload_input_data": ("copy", "origin", "task"),
    "link_input_data": ("link", "task", "task"),
    "copy_input_data": ("copy", "task", "task"),
    "move_input_data": ("move", "task", "task"),
    "templates": ("copy", "origin", "task"),
    "link_output_data": ("link", "task", "task"),
    "copy_output_data": ("copy", "task", "task"),
    "move_output_data": ("move", "task", "task"),
    "download_output_data": ("copy", "task", "origin"),
    "shared_data": ("copy", "origin", "shared"),
    "outputs": ("copy", "shared", "origin"),
}
_SCHEMES: dict[str, Base] = {
    "task": "task",
    "unit": "task",
    "pilot": "shared",
    "staging": "shared",
    "session": "session",
    "resource": "sessions",
    "client": "origin",
}
_HIDDEN = "\0"
"""Stands for a verbatim character while syntax is looked for. No entry can hold it."""


def _entry(value: object) -> str:
    """Validates one entry, and returns it as text.

    `{source: ..., target: ...}` takes any file name, with `>` or blanks at its ends.
    """
    if not isinstance(value, Mapping):
        return to_text(value)
    if "source" not in value or value.keys() - {"source", "target"}:
        raise WrongType(f"expected text, or a mapping with `source` and `target`, not {value!r}")
    parts: list[Part] = []
    for side in filter(None, (value["source"], value.get("target"))):
        if parts:
            parts.append(Part(">", literal=False))
        for part in parts_of(to_text(side)):
            pieces = filter(None, re.split(r"([>\s]+)", part.text))
            parts += (Part(piece, part.literal or piece[0] == ">" or piece[0].isspace()) for piece in pieces)
    return Mixed(parts)


_SCHEMA = WithJsonSchema({"type": ["string", "number", "object"]})
Entries = Annotated[list[Annotated[str, PlainValidator(_entry), _SCHEMA]], BeforeValidator(as_list)]


def parse(key: str, entry: str) -> Transfer:
    """Returns the transfer that an entry of the list `key` asks for.

    Raises ValueError, with the cause and the remedy.
    """
    action, source_base, target_base = _LISTS[key]
    syntax = "".join(_HIDDEN * len(part.text) if part.literal else part.text for part in parts_of(entry))
    found = re.fullmatch(r"\s*([^>]*?)\s*(?:>\s*([^>]*?)\s*)?", syntax) if syntax.count(">") < 2 else None
    if not (found and found[1] and found[2] != ""):
        raise ValueError(
            f"{str(entry)!r} is neither `source` nor `source > target`. "
            "For a file name with `>` in it, write {'source': ..., 'target': ...}."
        )
    source = _place(entry[slice(*found.span(1))], found[1], source_base)
    if found[2]:
        target = _place(entry[slice(*found.span(2))], found[2], target_base)
    else:
        name = basename(
            normpath(source.path.partition("/")[2] if source.base == "reference" else source.path)
        )
        target = FilePlace(target_base, "" if name in (".", "..") else name)
    if key in ("shared_data", "outputs") and {source.base, target.base} & {"task", "reference"}:
        raise ValueError(
            f"{str(entry)!r} names a task's sandbox, and this list belongs to no task. Use $SHARED."
        )
    return Transfer(action, source, target, named=not found[2])


def _place(text: str, syntax: str, base: Base) -> FilePlace:
    """Parses one side of an entry. `syntax` is `text` with its verbatim characters hidden."""
    if url := re.match(r"([a-z][a-z0-9+]*)://(localhost(?=/))?", syntax):
        rest = text[url.end() :]
        if url[1] in ("file", "endpoint"):
            return FilePlace(base, rest)
        if url[1] not in _SCHEMES:
            raise ValueError(f"{text!r}: files cannot come by {url[1]}://. Fetch it first, or in pre_launch.")
        return FilePlace(_SCHEMES[url[1]], rest.lstrip("/"))
    if shared := SHARED.match(syntax):
        return FilePlace("shared", text[shared.end() :].lstrip("/"))
    if syntax.startswith("$"):
        if not readings(head := text[1:].partition("/")[0]):
            raise ValueError(
                f"'${head}' is neither $SHARED nor $Pipeline_<name>_Stage_<name>_Task_<name>, and staging expands "
                "no variables. Give the path itself, or ./$... for a name that starts with `$`."
            )
        return FilePlace("reference", text[1:])
    return FilePlace(base, os.path.expanduser(text) if syntax.startswith("~/") else text)
