"""Checks a task's `results` and `creates` as they are written, and compiles them."""

import re
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Annotated, Any

from ensemble.model.results import ResultRule
from ensemble.worker.results import MAX_VALUES, compiled
from ensemble.workflow import task_paths
from ensemble.workflow.fields import to_text
from resource_configs.checkers import PlainValidator, WithJsonSchema
from resource_configs.errors import suggest
from resource_configs.mistakes import WrongType, key_error, short_repr
from resource_configs.validation import check_shell_text

_LONGEST_PATTERN = 2000
_EXAMPLE = r"'Energy = (\S+)'"
_FLAGS = {re.IGNORECASE: "i", re.DOTALL: "s", re.VERBOSE: "x", re.ASCII: "a"}
_RULE_KEYS = ("file", "match")


def _results(given: object) -> str | dict[str, Any]:
    if given is None:
        return {}
    if isinstance(given, str | PurePath):
        if re.search(r"\(.*[\\\[+*].*\)", str(given)):
            raise ValueError(
                f"this is taken for a JSON file. A pattern needs a name, as in {{energy: {_EXAMPLE}}}"
            )
        return _file(given)
    if not isinstance(given, Mapping):
        raise WrongType(
            f"expected names with their patterns, as in {{energy: {_EXAMPLE}}}, or a JSON file, not {short_repr(given)}"
        )
    if len(given) > MAX_VALUES:
        raise ValueError(f"a task can have at most {MAX_VALUES:,} results")
    # A task drops one of its defaults by giving it no value.
    return {to_text(name): _rule(to_text(name), rule) for name, rule in given.items() if rule is not None}


def _rule(name: str, given: object) -> str | dict[str, str]:
    if not name:
        raise key_error(name, "a result needs a name")
    if not isinstance(given, Mapping):
        return _at(_pattern, given, name)
    for key in given:
        if key not in _RULE_KEYS:
            raise key_error(
                name, f"unknown key. {suggest(str(key), _RULE_KEYS)}", str(key), kind="unknown_key"
            )
    if given.get("match") is None:
        raise key_error(name, f"this needs `match`, as in {{file: log, match: {_EXAMPLE}}}", kind="missing")
    file = {} if given.get("file") is None else {"file": _at(_file, given["file"], name, "file")}
    return file | {"match": _at(_pattern, given["match"], name, "match")}


def _at(check: Callable[[object], str], given: object, name: str, *below: str) -> str:
    try:
        return check(given)
    except ValueError as error:
        raise key_error(
            name, str(error), *below, kind="type" if isinstance(error, WrongType) else "value"
        ) from None


def _file(given: object) -> str:
    if not (name := str(to_text(given))):
        raise ValueError("the file's name is empty. Give one, or leave this out")
    return name


def _pattern(given: object) -> str:
    if isinstance(given, re.Pattern) and isinstance(given.pattern, str):
        flags = "".join(letter for flag, letter in _FLAGS.items() if given.flags & flag)
        given = f"(?{flags}){given.pattern}" if flags else given.pattern
    if not isinstance(given, str):
        raise WrongType(
            f"expected a regular expression in single quotes, such as {_EXAMPLE}, not {short_repr(given)}"
        )
    if len(check_shell_text(given)) > _LONGEST_PATTERN:
        raise ValueError(f"the regular expression has over {_LONGEST_PATTERN:,} characters. Shorten it")
    if "\b" in given:
        raise ValueError(r"\b has become a backspace here. Use 'single quotes' in YAML, and r'...' in Python")
    try:
        groups = compiled(given).groups
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(
            f"the regular expression does not compile: {error}. Put \\ before a sign that is to match itself"
        ) from None
    if not groups:
        raise ValueError(
            f"the regular expression has no group. Put parentheses around the value, as in {_EXAMPLE}"
        )
    return str(given)


_PATTERN = {"type": "string"}
_RULE = {
    "type": "object",
    "properties": {"file": {"type": "string"}, "match": _PATTERN},
    "additionalProperties": False,
}
ResultsField = Annotated[
    str | dict[str, Any],
    PlainValidator(_results),
    WithJsonSchema(
        {
            "anyOf": [
                {"type": "string"},
                {"type": "object", "additionalProperties": {"anyOf": [_PATTERN, _RULE]}},
            ]
        }
    ),
]


def result_rules(results: str | Mapping[str, Any], sandbox: str, workdir: str) -> tuple[ResultRule, ...]:
    """Compiles `results` that have been checked. Raises ValueError, with the remedy."""
    if isinstance(results, str):
        return (ResultRule("", file_path(results, sandbox, workdir), ""),)
    rules = {name: {"match": rule} if isinstance(rule, str) else rule for name, rule in results.items()}
    return tuple(
        ResultRule(name, file_path(rule["file"], sandbox, workdir) if "file" in rule else "", rule["match"])
        for name, rule in rules.items()
    )


def file_path(written: str, sandbox: str, workdir: str) -> str:
    """Returns the path of a file that a task writes: absolute, or from where it runs. Raises ValueError."""
    if not written:
        raise ValueError("a file's name is empty. Give one, or remove the entry.")
    if "*" in written:
        raise ValueError(f"{written!r}: `*` is not expanded here. Name the file, or its directory.")
    if workdir and task_paths.OWN_SANDBOX.match(written):
        raise ValueError("$ENSEMBLE_SANDBOX cannot be used with a `workdir`. Give a path from that.")
    return str(task_paths.output_file(written, workdir or sandbox))
