"""Turns a field's annotation into a function that checks and converts its values.

The annotations are written as for pydantic, which takes longer to import than a small run may take in all. So values
in their usual form are checked here, and pydantic is asked only about the others, such as a NumPy integer or `yes`.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from resource_configs.errors import suggest
from resource_configs.mistakes import ValidationError, located, short_repr

Checker = Callable[[Any], Any]
"""Returns a value as its field holds it, or raises `ValueError`."""

_SWITCHES = {"true": True, "false": False}
_EXPECTED: dict[object, str] = {
    int: "a whole number",
    bool: "true or false",
    str: "text",
    list: "a list (each entry after a `- `)",
    tuple: "a list (each entry after a `- `)",
    dict: "`key: value` pairs",
}


class Rule:
    """Stands in an `Annotated`, and adds to the check of all that is left of it."""

    def around(self, inner: Checker) -> Checker:
        return inner


class _Validator(Rule):
    def __init__(self, function: Checker) -> None:
        self.function = function


class BeforeValidator(_Validator):
    """Converts a value before it is checked."""

    def around(self, inner: Checker) -> Checker:
        function = self.function
        return lambda value: inner(function(value))


class AfterValidator(_Validator):
    """Checks or converts a value that has passed so far."""

    def around(self, inner: Checker) -> Checker:
        function = self.function
        return lambda value: function(inner(value))


class PlainValidator(_Validator):
    """Takes the place of the type's own check."""

    def around(self, inner: Checker) -> Checker:
        return self.function


class WithJsonSchema(Rule):
    """Describes a field to editors, in place of its type. None hides it from them."""

    def __init__(self, schema: dict[str, Any] | None) -> None:
        self.schema = schema


class Limits(Rule):
    """Keeps a number finite, and at least `ge`, greater than `gt` and at most `le`."""

    def __init__(self, *, ge: int | None = None, gt: int | None = None, le: int | None = None) -> None:
        self.ge, self.gt, self.le = ge, gt, le

    def around(self, inner: Checker) -> Checker:
        def check(given: Any) -> Any:
            number = inner(given)
            if self.le is not None and not number <= self.le:
                wanted = f"less than or equal to {self.le}"
            elif self.ge is not None and not number >= self.ge:
                wanted = f"greater than or equal to {self.ge}"
            elif self.gt is not None and not number > self.gt:
                wanted = f"greater than {self.gt}"
            elif number == math.inf:
                wanted = "a finite number"
            else:
                return number
            raise ValueError(f"must be {wanted}, not {short_repr(given)}")

        return check


def checker(annotation: Any) -> Checker:
    """Returns the function that checks the values of a field with this annotation."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        check = checker(parts[0])
        for rule in parts[1:]:
            check = rule.around(check)
        return check
    if origin in (Union, UnionType):
        return _any_of([checker(part) for part in parts if part is not NoneType], NoneType in parts)
    if origin is Literal:
        return lambda value: value if type(value) is str and value in parts else _unusual(annotation, value)
    if origin in (list, tuple):
        return _sequence(origin, checker(parts[0]))
    if origin is dict:
        return _mapping(checker(parts[0]), checker(parts[1]))
    if origin is Callable:
        return lambda value: value if callable(value) else _unusual(Callable, value)
    if annotation is Any:
        return lambda value: value
    if model_validate := getattr(annotation, "model_validate", None):
        return model_validate  # type: ignore[no-any-return]
    return lambda value: value if type(value) is annotation else _converted(annotation, value)


def _any_of(choices: Sequence[Checker], may_be_none: bool) -> Checker:
    """Returns a check that tries the choices in order. If none fits, its complaint is the first one's."""

    def check(value: Any) -> Any:
        if value is None and may_be_none:
            return None
        errors = []
        for choice in choices:
            try:
                return choice(value)
            except ValueError as error:
                errors.append(error)
        raise errors[0]

    return check


def _sequence(kind: Any, check_item: Checker) -> Checker:
    def check(given: Any) -> Any:
        items: list[Any] = []
        for item in given if type(given) in (list, tuple) else _unusual(kind, given):
            try:
                items.append(check_item(item))
            except ValueError as error:
                raise located(error, len(items)) from None
        return items if kind is list else tuple(items)

    return check


def _mapping(check_key: Checker, check_value: Checker) -> Checker:
    def check(given: Any) -> Any:
        checked = {}
        for key, value in (given if isinstance(given, dict) else _unusual(dict, given)).items():
            try:
                name = check_key(key)
                checked[name] = check_value(value)
            except ValueError as error:
                raise located(error, key if isinstance(key, str | int) else repr(key)) from None
        return checked

    return check


def _converted(kind: type, value: Any) -> Any:
    """Returns a value of another type as a `kind`. YAML's numbers and switches arrive as text."""
    if type(value) is str:
        if kind is bool and value in _SWITCHES:
            return _SWITCHES[value]
        digits = value.replace(".", "", 1) if kind is float else value
        if kind in (int, float) and len(digits) < 16 and digits.isascii() and digits.isdigit():
            return kind(value)
    elif kind is float and type(value) is int and abs(value) < 2**53:
        return float(value)
    return _unusual(kind, value)


def _unusual(kind: Any, value: Any) -> Any:
    """Returns pydantic's conversion of a value, or raises its refusal in the user's words."""
    import pydantic

    try:
        return _adapter(kind).validate_python(value)
    except pydantic.ValidationError as error:
        details, given = error.errors()[0], short_repr(value)
    if get_origin(kind) is Literal:
        raise ValidationError(f"{given} is not a choice. {suggest(str(value), get_args(kind))}")
    code = details["type"]
    is_type = code.startswith("int_") or code.endswith(("_type", "_parsing"))
    if is_type and kind in _EXPECTED:
        raise wrong_type(kind, value)
    message = f"{details['msg'].replace('Input should', 'must')}, not {given}"
    raise ValidationError(message, "type" if is_type else "value")


def wrong_type(kind: type, value: object) -> ValidationError:
    return ValidationError(f"expected {_EXPECTED[kind]}, not {short_repr(value)}", "type")


@cache
def _adapter(kind: Any) -> Any:
    import pydantic

    return pydantic.TypeAdapter(kind)
