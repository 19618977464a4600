"""Describes how results are taken from a task's output, and what was found.

Stored sessions hold these, so fields may only be added.
"""

import hashlib
from functools import lru_cache

from msgspec import Struct

Value = bool | int | float | str | None


class ResultRule(Struct, frozen=True, array_like=True, gc=False):
    """Says where one result is; or, without a name and a pattern, that a JSON file has them all."""

    name: str
    file: str
    """Absolute, or from where the command runs. Empty for the task's stdout."""
    pattern: str


class Results(Struct, frozen=True, omit_defaults=True, gc=False):
    """Holds the results that were taken from the output of one attempt."""

    rules: str = ""
    """The `rules_digest` of the rules that they were taken by. Empty if the taking was cut short."""
    values: tuple[tuple[str, Value | tuple[str]], ...] = ()
    """JSON has no `nan`, `inf` and `-inf`, so those stand as text in a tuple of one."""
    notes: tuple[tuple[str, str], ...] = ()
    """Why a value is empty, by its name; or under an empty name, what is wrong with a JSON file."""

    def as_dict(self) -> dict[str, Value]:
        return {name: float(value[0]) if isinstance(value, tuple) else value for name, value in self.values}


@lru_cache(maxsize=256)
def rules_digest(rules: tuple[ResultRule, ...]) -> str:
    """Returns a short name for a task's rules, which is the same in whatever order they are."""
    text = repr(sorted((rule.name, rule.file, rule.pattern) for rule in rules))
    return hashlib.sha256(text.encode()).hexdigest()[:12]
