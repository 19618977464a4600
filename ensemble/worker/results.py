"""Takes a task's results from its output and its files. This runs in a helper, or in a client's child process."""

import json
import math
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

from ensemble.worker import output_search
from ensemble.worker.protocol import Examine, Findings, ResultValue

MAX_FILE_BYTES = 2**20
MAX_VALUES = 1000
MAX_CHARACTERS = 1000
_MOST_TIMEOUTS = 3
_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9]{0,17})")
# Fortran writes D for E, and leaves the letter out where the exponent has three digits.
_REAL = re.compile(
    r"([-+]?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*|(?=[ed]))|\.[0-9]+))(?:[ed]([-+]?[0-9]+)|([-+][0-9]{3}))?",
    re.IGNORECASE,
)
_NOT_FINITE = re.compile(r"[-+]?(?:nan|inf|infinity)", re.IGNORECASE | re.ASCII)
_TOO_SLOW = "the pattern takes too long. Start it with fixed text, and nest no repetitions, as (a+)+ does"


class _NoValue(Exception):
    """Says why a value is empty."""


class SlowPatterns:
    """Remembers the patterns that have run out of time again and again, so that they cost no further task any."""

    def __init__(self) -> None:
        self._timeouts: Counter[str] = Counter()

    def __bool__(self) -> bool:
        return bool(self._timeouts)

    def given_up(self, order: Examine) -> list[str]:
        return [pattern for _, _, pattern in order["rules"] if self._timeouts[pattern] >= _MOST_TIMEOUTS]

    def note(self, order: Examine, slow: Iterable[str] | None) -> None:
        """Counts an examination, in which these patterns were too slow. None says that it has died of one."""
        patterns = {pattern for _, _, pattern in order["rules"] if pattern}
        timed_out = patterns if slow is None else set(slow)
        self._timeouts.update(timed_out)
        for pattern in patterns - timed_out:
            del self._timeouts[pattern]


@lru_cache(maxsize=256)
def compiled(pattern: str) -> re.Pattern[str]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About what a later Python may make of it.
        return re.compile(pattern, re.MULTILINE)


def take(order: Examine, given_up: Iterable[str] = ()) -> Findings:
    """Returns the results that the order's rules find, and a note for each that they do not."""
    values: dict[str, ResultValue] = {}
    notes: dict[str, str] = {}
    slow = []
    for name, file, pattern in order["rules"]:
        try:
            if pattern in given_up:
                raise output_search.TooSlow
            if pattern:
                values[name] = _number_or_text(_search(order, file, pattern))
            else:
                _read_object(os.path.join(order["directory"], file), file, values, notes)
        except _NoValue as problem:
            notes[name] = str(problem)
        except (OSError, UnicodeError) as error:  # This node's locale may be unable to spell the name.
            notes[name] = f"{file or 'its stdout'} cannot be read: {getattr(error, 'strerror', error)}"
        except output_search.TooSlow:
            notes[name] = _TOO_SLOW
            slow.append(pattern)
    return Findings(digest=order["digest"], values=[*values.items()], notes=[*notes.items()], slow=slow)


def not_taken(order: Examine) -> Findings:
    """Returns the findings in place of a `take` that has not returned."""
    note = "the search was cut short: a pattern took too long, the task was being stopped, or no process was to be had"
    return Findings(digest="", notes=[(name, note) for name, _, _ in order["rules"]])


def _search(order: Examine, file: str, pattern: str) -> str:
    log = None if file else order.get("log")
    path = os.path.join(order["directory"], file) if file else log[0] if log else order["stdout"]
    try:
        with output_search.open_regular(path) as stream:
            if log:
                _, prefix, start, end = log
                blocks = output_search.own_lines(
                    output_search.blocks_from_end(stream, start, end), prefix.encode()
                )
            else:
                blocks = output_search.blocks_from_end(stream)
            found = output_search.last_match(compiled(pattern), blocks)
    except FileNotFoundError:
        if file:
            raise
        found = None  # A call that prints nothing has no file, and a node's log begins with its first line.
    if found is None:
        raise _NoValue(f"nothing in {file or 'its stdout'} matches the pattern")
    return found.strip()


def _number_or_text(text: str) -> ResultValue:
    """Returns the number that a program has printed, or else its text. A leading zero marks a label."""
    _check_length(text)
    if _INTEGER.fullmatch(text):
        return int(text)
    if real := _REAL.fullmatch(text):
        return _real(float(f"{real[1]}e{real[2] or real[3] or 0}"))
    return _real(float(text)) if _NOT_FINITE.fullmatch(text) else text


def _real(number: float) -> ResultValue:
    return number if math.isfinite(number) else (str(number),)


def _check_length(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise _NoValue(f"the value has over {MAX_CHARACTERS:,} characters")


def _read_object(path: str, written: str, values: dict[str, ResultValue], notes: dict[str, str]) -> None:
    """Adds the members of a JSON file's object to `values`, or to `notes` if they are no single values."""
    with output_search.open_regular(path) as stream:
        if os.fstat(stream.fileno()).st_size > MAX_FILE_BYTES:
            raise _NoValue(
                f"{written} has over {MAX_FILE_BYTES >> 20} MiB. Give the results a file of their own"
            )
        data = stream.read()
    try:
        found = json.loads(data.decode(json.detect_encoding(data), errors="replace"), parse_int=_integer)
    except RecursionError:
        raise _NoValue(f"{written} is nested too deeply") from None
    except json.JSONDecodeError as error:
        raise _NoValue(f"{written} is not JSON: {error.msg}, in line {error.lineno}") from None
    if not isinstance(found, dict):
        raise _NoValue(f'{written} holds no JSON object, such as {{"energy": -1.5}}')
    if len(found) > MAX_VALUES:
        raise _NoValue(f"{written} has over {MAX_VALUES:,} values")
    for key, value in found.items():
        name = _encodable(key[:MAX_CHARACTERS])
        try:
            if not name:
                raise _NoValue(f"{written} has a value without a name")
            if isinstance(value, dict | list):
                raise _NoValue(f"in {written} it is a list or an object, and a result is one value")
            if isinstance(value, str):
                _check_length(value := _encodable(value))
            values[name] = _real(value) if isinstance(value, float) else value
        except _NoValue as problem:
            notes[name] = str(problem)


def _integer(text: str) -> int | str:
    return int(text) if len(text) <= 20 and -(2**63) <= int(text) < 2**63 else text


def _encodable(text: str) -> str:
    """Replaces the lone surrogates that JSON's escapes can make, which the journal could not hold."""
    return text.encode(errors="replace").decode()
