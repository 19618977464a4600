"""Validates users' input with pydantic: it has the shared field types, and puts errors into the user's words."""

import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from resource_configs.errors import suggest

Location = tuple[str | int, ...]
MistakeKind = Literal["unknown_key", "missing", "type", "value"]


class Mistake(NamedTuple):
    """Says where a user's input is wrong, and how: in a sentence for the user, and by a kind for programs."""

    location: Location
    message: str
    kind: MistakeKind


class WrongType(ValueError):
    """A validator has got the wrong kind of thing. Pydantic would let a `TypeError` through as a crash."""


class Input(BaseModel):
    """Validates a mapping that a user writes. An unknown key is refused, with the nearest known one."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    @classmethod
    def known_keys(cls) -> Iterable[str]:
        return cls.model_fields

    @classmethod
    def respell(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Turns other accepted spellings into field names."""
        return data

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        # `key:` with nothing after it, like None in Python, asks for the default.
        data = cls.respell(dict(data))
        for key in data:
            if key not in cls.model_fields:
                raise key_error(
                    key, f"unknown key. {suggest(str(key), cls.known_keys())}", kind="unknown_key"
                )
        return {key: value for key, value in data.items() if value is not None}


def key_error(
    key: object, message: str, *below: str | int, kind: MistakeKind = "value"
) -> PydanticCustomError:
    """Returns an error that a check of the whole mapping pins on one of its keys, or on a value `below` that."""
    return PydanticCustomError(
        "bad_key", "{message}", {"keys": (str(key), *below), "message": message, "kind": kind}
    )


def rename(data: dict[str, Any], other: str, name: str) -> None:
    if other in data:
        if name in data:
            raise key_error(other, f"this is another name for '{name}'; keep one of the two")
        data[name] = data.pop(other)


def first_mistake(error: ValidationError) -> Mistake:
    """Returns the first of the mistakes that pydantic has found."""
    details = error.errors(include_url=False)[0]
    location = tuple(part for part in details["loc"] if part != "[key]")
    if details["type"] == "bad_key":
        location += details["ctx"]["keys"]
    message = _describe(details)
    return Mistake(location, message if message.endswith((".", "?")) else message + ".", _kind(details))


def format_location(location: Location) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")


def _kind(details: ErrorDetails) -> MistakeKind:
    code = details["type"]
    if code == "bad_key":
        kind: MistakeKind = details["ctx"]["kind"]
        return kind
    if code == "value_error":
        return "type" if isinstance(details["ctx"]["error"], WrongType) else "value"
    if code == "missing":
        return "missing"
    return "type" if code.startswith("int_") or code.endswith(("_type", "_parsing")) else "value"


def _describe(details: ErrorDetails) -> str:
    kind, given = details["type"], short_repr(details["input"])
    if kind == "bad_key":
        return details["msg"]
    if kind == "value_error":
        return str(details["ctx"]["error"])
    if kind == "missing":
        return "this key is required; add it"
    if kind == "literal_error":
        choices = re.findall(r"'([^']*)'", details["ctx"]["expected"])
        return f"{given} is not a choice. {suggest(str(details['input']), choices)}"
    if kind in ("model_type", "dict_type", "model_attributes_type"):
        return f"expected `key: value` pairs, not {given}"
    if kind in ("list_type", "tuple_type"):
        return f"expected a list (each entry after a `- `), not {given}"
    if kind.startswith("int_"):
        return f"expected a whole number, not {given}"
    if kind.startswith("bool_"):
        return f"expected true or false, not {given}"
    if kind == "string_type":
        return f"expected text, not {given}"
    return f"{details['msg'].replace('Input should', 'must')}, not {given}"


def short_repr(value: object) -> str:
    # Aliases can make a small YAML file hold a vast list.
    text = repr(value) if isinstance(value, str) else reprlib.repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def _one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError(f"{text!r} has a line break or another invisible character; remove it")
    return text


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(f"{name!r} cannot name a variable; use letters, digits and _, and no digit first")
    return name


def as_list(value: object) -> object:
    """Returns a value as a list. A lone value stands for a list of one."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def new_list() -> list[Any]:
    """Serves as a field's `default_factory`. Pydantic takes half a millisecond to inspect `list` itself."""
    return []


def new_dict() -> dict[Any, Any]:
    """Serves as a field's `default_factory`, like `new_list`."""
    return {}


def check_shell_text(text: str) -> str:
    if "\0" in text:
        raise ValueError("it has a NUL character, which no command can receive; remove it")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{text!r} is not valid Unicode; rename the file or retype the text") from None
    return text


Count = Annotated[int, Field(ge=1, le=10**9)]
Amount = Annotated[int, Field(ge=0, le=10**12)]
Line = Annotated[str, AfterValidator(_one_line)]
"""Text that may reach a batch script's directives, where a line break would start a command."""
Lines = Annotated[list[Line], BeforeValidator(as_list)]
ShellLines = Annotated[list[Annotated[str, AfterValidator(check_shell_text)]], BeforeValidator(as_list)]
VariableName = Annotated[str, AfterValidator(_variable_name)]
