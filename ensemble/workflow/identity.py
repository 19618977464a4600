"""Uids and states, which pipelines, stages and tasks have alike."""

from itertools import count

from ensemble import states
from ensemble.exceptions import EnTKValueError
from resource_configs.errors import suggest

_DIGITS = {"pipeline": 4, "stage": 4, "task": 6}
_COUNTERS = {kind: count() for kind in _DIGITS}


def uid(kind: str, number: int) -> str:
    return f"{kind}.{number:0{_DIGITS[kind]}d}"


def next_uid(kind: str) -> str:
    return uid(kind, next(_COUNTERS[kind]))


def checked_state(state: object, owner: str) -> str:
    if not isinstance(state, str) or state not in states.state_numbers:
        raise EnTKValueError(f"{owner}: {state!r} is no state. {suggest(str(state), states.state_numbers)}")
    return state
