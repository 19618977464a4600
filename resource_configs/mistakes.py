"""Says where and how a user's input is wrong."""

import reprlib
from typing import Literal, NamedTuple

Location = tuple[str | int, ...]
MistakeKind = Literal["unknown_key", "missing", "type", "value"]


class Mistake(NamedTuple):
    """Says where a user's input is wrong, and how: in a sentence for the user, and by a kind for programs."""

    location: Location
    message: str
    kind: MistakeKind


class WrongType(ValueError):
    """A validator has got the wrong kind of thing. A `TypeError` would count as a fault of our own."""


class ValidationError(ValueError):
    """A value has a mistake. Each mapping or list that the error passes through adds to its location."""

    def __init__(self, message: str, kind: MistakeKind = "value", location: Location = ()) -> None:
        super().__init__(message)
        self.kind, self.location = kind, location


def key_error(key: object, message: str, *below: str | int, kind: MistakeKind = "value") -> ValidationError:
    """Returns an error that a check of the whole mapping pins on one of its keys, or on a value `below` that."""
    return ValidationError(message, kind, (str(key), *below))


def located(error: ValueError, *location: str | int) -> ValidationError:
    """Returns a validator's error as one of the value that holds the wrong one at this location."""
    if isinstance(error, ValidationError):
        return ValidationError(str(error), error.kind, (*location, *error.location))
    return ValidationError(str(error), "type" if isinstance(error, WrongType) else "value", location)


def first_mistake(error: ValidationError) -> Mistake:
    """Returns the mistake at which validation has stopped."""
    message = str(error)
    return Mistake(error.location, message if message.endswith((".", "?")) else message + ".", error.kind)


def format_location(location: Location) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")


def short_repr(value: object) -> str:
    # Aliases can make a small YAML file hold a vast list.
    text = repr(value) if isinstance(value, str) else reprlib.repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
