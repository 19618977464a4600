"""Defines the field types that the mappings which users write have in common."""

import re
from typing import Annotated, Any

from resource_configs.checkers import AfterValidator, BeforeValidator, Limits
from resource_configs.mistakes import key_error


def rename(data: dict[str, Any], other: str, name: str) -> None:
    if other in data:
        if name in data:
            raise key_error(other, f"this is another name for '{name}'; keep one of the two")
        data[name] = data.pop(other)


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


def check_shell_text(text: str) -> str:
    if "\0" in text:
        raise ValueError("it has a NUL character, which no command can receive; remove it")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{text!r} is not valid Unicode; rename the file or retype the text") from None
    return text


Count = Annotated[int, Limits(ge=1, le=10**9)]
Amount = Annotated[int, Limits(ge=0, le=10**12)]
Line = Annotated[str, AfterValidator(_one_line)]
"""Text that may reach a batch script's directives, where a line break would start a command."""
Lines = Annotated[list[Line], BeforeValidator(as_list)]
ShellLines = Annotated[list[Annotated[str, AfterValidator(check_shell_text)]], BeforeValidator(as_list)]
VariableName = Annotated[str, AfterValidator(_variable_name)]
