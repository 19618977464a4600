"""Tells the compiler what a workflow's tasks are called in a session that has had earlier versions of it."""

from collections.abc import Callable, Mapping
from math import inf
from typing import TypeVar

from msgspec import Struct, field

_Item = TypeVar("_Item")


class SessionUids(Struct):
    """Gives the uids from which the paths of other tasks' sandboxes are made, and notes which were asked for.

    A workflow is compiled with uids that count its tasks. By default they are the session's too.
    """

    uids: Mapping[str, str] = field(default_factory=dict)
    """By the uid that a task is compiled with."""
    positions: Mapping[str, int] = field(default_factory=dict)
    """If there are any, gathers go by these and not by the workflow's order."""
    asked: set[str] = field(default_factory=set)

    def of(self, uid: str) -> str:
        self.asked.add(uid)
        return self.uids.get(uid, uid)

    def in_order(self, gathered: list[_Item], uid_of: Callable[[_Item], str]) -> list[_Item]:
        positions = self.positions
        return sorted(gathered, key=lambda each: positions.get(uid_of(each), inf)) if positions else gathered
