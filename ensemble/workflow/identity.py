"""Gives out uids and checks states, for pipelines, stages and tasks alike."""

import threading
from collections.abc import Iterable

from ensemble import states
from ensemble.exceptions import EnTKValueError
from resource_configs.errors import suggest

_DIGITS = {"pipeline": 4, "stage": 4, "task": 6}
_NEXT = dict.fromkeys(_DIGITS, 0)
_LOCK = threading.Lock()


def uid(kind: str, number: int) -> str:
    return f"{kind}.{number:0{_DIGITS[kind]}d}"


def next_uid(kind: str) -> str:
    with _LOCK:
        _NEXT[kind] += 1
        return uid(kind, _NEXT[kind] - 1)


def skip_past(uids: Iterable[str]) -> None:
    """Makes sure that none of these uids is given out any more."""
    for kind, _, number in (each.partition(".") for each in uids):
        if kind in _NEXT and number.isdecimal():
            _NEXT[kind] = max(_NEXT[kind], int(number) + 1)


def checked_state(state: object, owner: str) -> str:
    if not isinstance(state, str) or state not in states.state_numbers:
        raise EnTKValueError(f"{owner}: {state!r} is no state. {suggest(str(state), states.state_numbers)}")
    return state
