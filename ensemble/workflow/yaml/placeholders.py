"""Parses the syntax of `{{name}}` and `{{sandbox:stage/task}}`."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from posixpath import basename, dirname, splitext
from typing import NamedTuple

from ensemble.workflow.patterns import NamePattern
from ensemble.workflow.yaml.stand_ins import StandIn
from resource_configs.errors import suggest
from resource_configs.mistakes import Location
from resource_configs.regexes import regex

NAME = regex(r"[^\W\d][\w-]*")
DOTTED_NAME = regex(rf"{NAME.pattern}(?:\.\w+)*")
HERE = "{here}"
"""The key of the file's directory among the variables. No placeholder has this name, so `here` is free for users."""
_PARTS: dict[str, Callable[[str], str]] = {
    "name": basename,
    "stem": lambda path: splitext(basename(path))[0],
    "parent": lambda path: dirname(path) or ".",
}

# Braces that hold no word, such as JSON's or those of `docker --format {{.Id}}`, are plain text.
_PLACEHOLDER = regex(
    r"\{\{(?P<escaped>\{\{[^{}]*\}\})\}\}"
    r"|\{\{ *sandbox *: *(?P<path>(?:[^{}]|\{\{[^{}]*\}\})*?) *\}\}"
    r"|\{\{ *(?P<name>[^\W\d][^{}\n]*?) *\}\}"
    r"|(?P<unclosed>\{\{ *[^\W\d][\w:/*-]* *\}?(?=[\s\"']|$))"
)
_LITERAL_BRACES = "For the braces themselves, double them: {{{{text}}}} gives {{text}}."


class Problem(Exception):
    """Says what is wrong at a place in the YAML file.

    `near` is text that finds the line in a value of many lines. `user` is the task that took a default.
    """

    def __init__(self, at: Location, message: str, near: str = "", user: Location = ()) -> None:
        self.at, self.message, self.near, self.user = at, message, near, user
        self.copy = ""


class Value(NamedTuple):
    name: str
    written: str
    parts: tuple[str, ...] = ()
    """What is taken of the value as a path, one after the other: `("parent", "name")` for `{{x.parent.name}}`."""

    def among(self, values: Mapping[str, str]) -> str:
        """Returns the text that it stands for, or raises KeyError."""
        value = values[HERE if self.name == "here" and "here" not in values else self.name]
        for part in self.parts:
            if isinstance(value, StandIn):
                value = value.mapped(partial(_part_of, part), key=part)
            else:
                value = _part_of(part, value)
        return value


def _part_of(part: str, path: str) -> str:
    return _PARTS[part](path.rstrip("/") or path)


class Sandbox(NamedTuple):
    path: tuple[tuple[str | Value, ...], ...]
    """The task's name, after those of its pipeline and its stage if they are given."""
    written: str
    gathers: bool
    """Whether it has a `*`, and so stands for any number of tasks."""
    is_target: bool = False
    """Whether it is where a staging entry puts its file."""


Piece = str | Value | Sandbox


def parse(text: str, at: Location) -> list[Piece]:
    """Splits text into text and placeholders in turn, with text, which may be empty, at both ends."""
    pieces: list[Piece] = []
    literal, done = "", 0
    for found in _PLACEHOLDER.finditer(text):
        literal += text[done : found.start()]
        done = found.end()
        if found["escaped"]:
            literal += found["escaped"]
        elif found["unclosed"]:
            if found[0].endswith("}") or "}" not in text[done:]:
                raise Problem(at, f"{found[0]} is not closed. End it with two braces.", found[0])
            literal += found[0]
        else:
            pieces += [literal, _value(found, at) if found["name"] else _sandbox(found, at)]
            literal = ""
    return [*pieces, literal + text[done:]]


def _value(found: re.Match[str], at: Location) -> Value:
    if not DOTTED_NAME.fullmatch(found["name"]):
        message = f"{found[0]} is neither {{{{name}}}} nor {{{{sandbox:stage/task}}}}. {_LITERAL_BRACES}"
        raise Problem(at, message, found[0])
    try:
        return parse_value(found["name"], found[0])
    except ValueError as error:
        raise Problem(at, f"{error} {_LITERAL_BRACES}", found[0]) from None


def parse_value(dotted_name: str, written: str) -> Value:
    """Returns the placeholder for `name` or `name.part`, or raises ValueError."""
    name, *parts = dotted_name.split(".")
    for part in parts:
        if part not in _PARTS:
            raise ValueError(f"{written}: '{part}' is no part of a path. {suggest(part, _PARTS)}")
    return Value(name, written, tuple(parts))


def _sandbox(found: re.Match[str], at: Location) -> Sandbox:
    names = [parse(name, at) for name in found["path"].split("/")]
    if len(names) > 3 or any(isinstance(piece, Sandbox) for name in names for piece in name):
        message = f"{found[0]}: expected task, stage/task or pipeline/stage/task after `sandbox:`."
        raise Problem(at, message, found[0])
    path = tuple(tuple(piece for piece in name if not isinstance(piece, Sandbox)) for name in names)
    return Sandbox(path, found[0], "*" in found["path"])


def name_pattern(name: Sequence[str | Value], values: Mapping[str, str]) -> NamePattern:
    """Fills in one name of a pattern. A star in a value is text."""
    pattern = [""]
    for piece in name:
        first, *others = piece.split("*") if isinstance(piece, str) else [piece.among(values)]
        pattern[-1] += first
        pattern += others
    return tuple(pattern)


def names_in(data: object) -> Iterator[str]:
    """Yields the names of all placeholders in a document."""
    if isinstance(data, str):
        if "{{" in data:
            yield from re.findall(rf"\{{\{{ *({NAME.pattern})(?:\.\w+)* *\}}\}}", data)
    elif isinstance(data, dict | list):
        for item in [*data, *data.values()] if isinstance(data, dict) else data:
            yield from names_in(item)
