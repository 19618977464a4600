"""Defines the states of tasks, jobs and sessions, and the one table of the changes between them.

A script's own objects have EnTK's states instead, which are in `ensemble.states`.
"""

from collections.abc import Mapping
from enum import Enum


class State(str, Enum):
    """A state is text too, so it is stored, compared and printed as its name."""

    PENDING = "PENDING"
    """A task whose stage has not begun, or that comes after tasks that have not ended."""
    WAITING = "WAITING"
    """A task that is ready, and waits for a place."""
    QUEUED = "QUEUED"
    """A job whose pilot has not started, or a session without a job that runs."""
    RUNNING = "RUNNING"
    SUSPENDED = "SUSPENDED"
    """A job that the batch system has stopped for a while."""
    DONE = "DONE"
    FAILED = "FAILED"
    CANCELED = "CANCELED"

    __str__ = str.__str__
    __format__ = str.__format__  # type: ignore[assignment]


# Looking a member up on its class is slow before Python 3.12.
PENDING = State.PENDING
WAITING = State.WAITING
QUEUED = State.QUEUED
RUNNING = State.RUNNING
SUSPENDED = State.SUSPENDED
DONE = State.DONE
FAILED = State.FAILED
CANCELED = State.CANCELED

FINAL = frozenset({DONE, FAILED, CANCELED})

TRANSITIONS: Mapping[str, Mapping[State, frozenset[State]]] = {
    # Any task can become pending again, when it is repaired or its session is resumed.
    "task": {
        # A service that was never needed is done when the session is.
        PENDING: frozenset({PENDING, WAITING, DONE, CANCELED}),
        # A task of which an earlier job has left only the outputs to be staged ends without a start.
        WAITING: FINAL | {PENDING, RUNNING},
        RUNNING: FINAL | {PENDING, WAITING},
        DONE: frozenset({PENDING}),
        FAILED: frozenset({PENDING}),
        CANCELED: frozenset({PENDING}),
    },
    "session": {
        QUEUED: FINAL | {RUNNING},
        RUNNING: FINAL | {QUEUED},
        DONE: frozenset({QUEUED}),
        FAILED: frozenset({QUEUED}),
        CANCELED: frozenset({QUEUED}),
    },
    "job": {
        QUEUED: frozenset({RUNNING, FAILED, CANCELED}),
        RUNNING: FINAL | {SUSPENDED},
        SUSPENDED: FINAL | {RUNNING},
    },
}
"""For each kind of thing, the states that can follow each of its states."""


class IllegalTransition(LookupError):
    """A record asks for a change of state that `TRANSITIONS` does not have."""

    def __init__(self, kind: str, name: object, old: State, new: State) -> None:
        super().__init__(f"{kind} {name} cannot go from {old} to {new}")


def checked(kind: str, name: object, old: State, new: State) -> State:
    """Returns `new`, or raises `IllegalTransition` if it cannot follow `old`."""
    if new not in TRANSITIONS[kind].get(old, ()):
        raise IllegalTransition(kind, name, old, new)
    return new
