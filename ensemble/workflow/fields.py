"""Defines the types of a description's fields, with EnTK's conversions, and turns mistakes into EnTK's errors."""

import re
from collections.abc import Iterable, Mapping
from datetime import timedelta
from fractions import Fraction
from math import ceil
from typing import Annotated, Literal, TypeVar

from ensemble.exceptions import EnTKMissingError, EnTKTypeError, EnTKValueError, InputError, UnknownField
from launch_methods.recipe import Part
from resource_configs.checkers import AfterValidator, BeforeValidator, PlainValidator, WithJsonSchema
from resource_configs.inputs import Input
from resource_configs.mistakes import (
    Mistake,
    MistakeKind,
    ValidationError,
    WrongType,
    first_mistake,
    format_location,
    short_repr,
)
from resource_configs.regexes import regex
from resource_configs.validation import Amount, VariableName, as_list, check_shell_text

_Model = TypeVar("_Model", bound=Input)
CLOCK = regex(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)")
"""`[days-]hours:minutes:seconds`"""
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "min": 60, "s": 1}
_ERRORS: dict[MistakeKind, type[InputError]] = {
    "unknown_key": UnknownField,
    "missing": EnTKMissingError,
    "type": EnTKTypeError,
    "value": EnTKValueError,
}


class Verbatim(str):
    """An argument or a variable's value that arrives exactly as it is: no `$NAME`, no operator."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"Verbatim({str(self)!r})"


class Mixed(str):
    """Text of which some parts are verbatim."""

    parts: tuple[Part, ...]

    def __new__(cls, parts: Iterable[Part]) -> "Mixed":
        kept = tuple(parts)
        text = super().__new__(cls, "".join(part.text for part in kept))
        text.parts = kept
        return text

    def __getnewargs__(self) -> tuple[tuple[Part, ...]]:  # type: ignore[override]
        return (self.parts,)


def parts_of(text: str) -> tuple[Part, ...]:
    return text.parts if isinstance(text, Mixed) else (Part(str(text), isinstance(text, Verbatim)),)


def validated(model: type[_Model], data: object, owner: str) -> _Model:
    """Validates `data` as a `model`, and raises EnTK's kind of error if it is wrong.

    `owner` names the object in an error.
    """
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise as_error(first_mistake(error), owner) from None


def as_error(mistake: Mistake, owner: str, error_type: type[InputError] | None = None) -> InputError:
    """Returns the error that tells a script of a mistake: of EnTK's class for its kind, or of `error_type`."""
    text = ": ".join(filter(None, [owner, format_location(mistake.location), mistake.message]))
    return (error_type or _ERRORS[mistake.kind])(text)


def to_text(value: object) -> str:
    if isinstance(value, Mapping):
        raise WrongType(f"expected text, not the mapping {value!r}; in YAML, quote text that has `: ` in it")
    if value is None or isinstance(value, list | tuple | set | bytes) or callable(value):
        raise WrongType(f"expected text, not {value!r}")
    return check_shell_text(value if isinstance(value, str) else str(value))


def _name(name: str) -> str:
    if "/" in name:
        raise ValueError(
            f"{name!r} has a '/', which separates the parts of a task's path; use another character"
        )
    return check_shell_text(name)


def _executable(value: object) -> object:
    """Returns the executable of a value that may be a list. Old EnTK takes a list, and uses its first entry."""
    return (value[0] if value else "") if isinstance(value, list | tuple) else value


def _gpus(value: object) -> float:
    try:
        number = float(Fraction(value.strip()) if isinstance(value, str) else value)  # type: ignore[arg-type]
    except (TypeError, ValueError, ZeroDivisionError, OverflowError):
        raise WrongType(f"expected a number of GPUs, such as 2, 0.25 or 1/3, not {value!r}") from None
    if not (number == 0 or 0.001 <= number <= 4096):
        raise ValueError(f"{value} is no number of GPUs; give 0, a share from 0.001, or a whole number")
    if number > 1 and not number.is_integer():
        raise ValueError(f"{value} is neither a whole number nor a share of one GPU; round it")
    return int(number) if number.is_integer() else number


def _step(value: object) -> str | dict[str, list[str]]:
    """Validates a step, which is shell text, or texts by rank: `{'0': 'text', '1': ['text', 'more']}`."""
    if not (isinstance(value, Mapping) and value and all(str(key).isdecimal() for key in value)):
        return to_text(value)
    return {str(int(rank)): [to_text(text) for text in as_list(texts)] for rank, texts in value.items()}  # type: ignore[attr-defined]


def total(text: str, units: Mapping[str, float], default: str) -> float:
    """Adds up a text such as `1h30m`, which has been checked. A bare number has the `default` unit."""
    return sum(float(n) * units[unit or default] for n, unit in re.findall(r"([\d.]+) *([a-z]*)", text))


def to_seconds(value: object) -> float:
    text = str(value.total_seconds() if isinstance(value, timedelta) else value).strip()
    if re.fullmatch(r"\d+:\d\d", text):
        raise ValueError(
            f"'{text}' is ambiguous. Write seconds, hours:minutes:seconds, or as in 1h30m or 1m30s"
        )
    if found := CLOCK.fullmatch(text):
        text = f"{found[1] or 0}d{found[2]}h{found[3]}m{found[4]}s"
    if not re.fullmatch(r"(\d{1,9}(\.\d+)? *(d|h|min|m|s) *)+|\d{1,9}(\.\d+)?", text):
        raise WrongType(f"expected seconds, such as 90, or 00:01:30, or 1m30s, not {value!r}")
    seconds = total(text, _SECONDS, "s")
    return int(seconds) if seconds == int(seconds) else seconds


def _megabytes(value: object) -> object:
    """Converts a size with a unit to MB, rounded up. A bare number is left to be checked as any other."""
    if not (isinstance(value, str) and re.search("[A-Za-z]", value)):
        return value
    if not (found := re.fullmatch(r"\s*(\d{1,15}(?:\.\d{1,9})?)\s*([KMGT])(?:i?B)?\s*", value, re.I | re.A)):
        raise WrongType(
            f"expected MB, such as 500, or a size with K, M, G or T, such as 4G, not {short_repr(value)}"
        )
    return ceil(Fraction(found[1]) * 1024 ** "KMGT".index(found[2].upper()) / 1024)


def _sandbox(value: object) -> str | Literal[False]:
    if value is False:
        return False
    return "" if value is True else to_text(value)


def _uid(uid: str) -> str:
    if not re.fullmatch(r"\w[\w.\- ]{0,199}", uid):
        raise ValueError(f"{uid!r} cannot be a uid, which names files; use letters, digits, '.', '-' and '_'")
    return uid


def _pool_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,59}", name):
        raise ValueError(
            f"{short_repr(name)} cannot name a pool; use up to 60 letters, digits, '.', '-' and '_'"
        )
    return name


_SCALAR = WithJsonSchema({"type": ["string", "number", "boolean"]})
Text = Annotated[str, PlainValidator(to_text), _SCALAR]
Texts = Annotated[list[Text], BeforeValidator(as_list)]
_Step = Annotated[
    str | dict[str, list[str]],
    PlainValidator(_step),
    WithJsonSchema({"type": ["string", "number", "boolean", "object"]}),
]
Sandbox = Annotated[
    str | Literal[False],
    PlainValidator(_sandbox),
    _SCALAR,
]
Steps = Annotated[list[_Step], BeforeValidator(as_list)]
Seconds = Annotated[float, PlainValidator(to_seconds), WithJsonSchema({"type": ["number", "string"]})]
Size = Annotated[Amount, BeforeValidator(_megabytes), WithJsonSchema({"type": ["number", "string"]})]
"""In MB. As in Slurm, each unit is 1024 times the one before."""
Name = Annotated[str, AfterValidator(_name)]
PoolName = Annotated[str, AfterValidator(_pool_name)]
Uid = Annotated[str, AfterValidator(_uid)]
Executable = Annotated[Text, BeforeValidator(_executable)]
Environment = dict[
    Annotated[VariableName, BeforeValidator(str)],
    Annotated[Text, BeforeValidator(lambda v: "" if v is None else v)],
]
Gpus = Annotated[float, PlainValidator(_gpus), WithJsonSchema({"type": ["number", "string"]})]
