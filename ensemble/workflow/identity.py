"""Gives out uids and checks states, for pipelines, stages and tasks alike."""

import threading
from collections.abc import Iterable, Mapping
from typing import Any

from ensemble import states
from ensemble.exceptions import EnTKValueError
from resource_configs.errors import suggest
from resource_configs.regexes import regex

_DIGITS = {"pipeline": 4, "stage": 4, "task": 6}
_NEXT = dict.fromkeys(_DIGITS, 0)
_LOCK = threading.Lock()
IN_TEXT = regex(r"task\.\d{6,}|stage\.\d{4,}|pipeline\.\d{4,}")
BETWEEN_WORDS = regex(r"""[\s"'=:<>]""")
WORD_WITH_UID = regex(rf"""(?<![^\s"'=:<>])[^\s"'=:<>]*?(?:{IN_TEXT.pattern})[^\s"'=:<>]*""")


def uid(kind: str, number: int) -> str:
    return f"{kind}.{number:0{_DIGITS[kind]}d}"


def next_uid(kind: str) -> str:
    with _LOCK:
        _NEXT[kind] += 1
        return uid(kind, _NEXT[kind] - 1)


def is_counted(kind: str, uid: str) -> bool:
    """Returns whether a uid is of the form that Ensemble gives out, and so was not chosen by a script."""
    return uid.startswith(f"{kind}.") and uid[len(kind) + 1 :].isdecimal()


def words_with_uids(text: str) -> list[str]:
    return WORD_WITH_UID.findall(text) if IN_TEXT.search(text) else []


def numbers_past(uids: Iterable[str], least: Mapping[str, int]) -> dict[str, int]:
    """Returns for each kind the number that follows those of all these uids, or its `least` if that is more."""
    numbers = {kind: least.get(kind, 0) for kind in _DIGITS}
    for kind, _, number in (each.partition(".") for each in uids):
        if kind in numbers and number.isdecimal():
            numbers[kind] = max(numbers[kind], int(number) + 1)
    return numbers


def skip_past(uids: Iterable[str], least: Mapping[str, int] | None = None) -> None:
    """Makes sure that none of these uids is given out any more, nor one with a number below the `least` of its kind."""
    numbers = numbers_past(uids, least or {})
    with _LOCK:
        _NEXT.update({kind: max(number, _NEXT[kind]) for kind, number in numbers.items()})


def next_number(kind: str) -> int:
    return _NEXT[kind]


def number_of(uid: str) -> int | None:
    """Returns the number in a uid, or None if a script has chosen that."""
    kind, _, number = uid.partition(".")
    return int(number) if kind in _DIGITS and number.isdecimal() else None


def first_uid(part: Any) -> str:
    """Returns the uid that an object was made with. In an incremental run it may take over another."""
    found: str = vars(part).get("_ens_first_uid") or part.uid
    return found


def checked_state(state: object, owner: str) -> str:
    if not isinstance(state, str) or state not in states.state_numbers:
        raise EnTKValueError(f"{owner}: {state!r} is no state. {suggest(str(state), states.state_numbers)}")
    return state
