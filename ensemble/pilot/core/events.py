"""Defines what the core is told, and what it asks for. Events report; actions command."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from ensemble.journal.records import Record
from ensemble.journal.state import TaskState
from ensemble.model.attempt import AttemptEnd
from ensemble.model.cause import Cause
from ensemble.model.task import Transfer
from ensemble.scheduler.rules import Rules
from ensemble.session.messages import Request
from launch_methods.layout import Layout
from resource_configs.topology import Topology


class NodesJoined(NamedTuple):
    nodes: Mapping[str, Topology]
    rules: Rules


class TaskExited(Struct, gc=False):
    uid: str
    end: AttemptEnd
    successor: str | None = None
    """The prefetched task that has taken its place."""
    seconds: float = 0
    """How long it had the place. News of a task with a successor can be a little late."""


class TaskReturned(NamedTuple):
    """A worker has given back a prefetched task without starting it."""

    uid: str


class NodeLost(NamedTuple):
    node: str


class StopRequested(NamedTuple):
    cause: Cause


class Noticed(NamedTuple):
    topic: str
    """The user hears of each topic once."""
    message: str


class Staged(NamedTuple):
    uid: str
    problem: str | None


class TaskActive(NamedTuple):
    """A task has written output or used a CPU."""

    uid: str


class ClientGone(NamedTuple):
    pass


class StartTask(Struct, gc=False):
    task: TaskState
    layout: Layout


class PrefetchTask(Struct, gc=False):
    """Sends a queued task to a node's worker before it has a place.

    It is answered by a `TaskReturned`, or by the `TaskExited` whose successor it is.
    """

    task: TaskState
    node: str


class StopTask(NamedTuple):
    """Stops a task or its staging. It is answered by the `TaskExited`, `TaskReturned` or `Staged` that is owed."""

    uid: str


class StageFiles(NamedTuple):
    task: TaskState
    transfers: tuple[Transfer, ...]


Event = (
    NodesJoined | TaskExited | NodeLost | StopRequested | Noticed | Staged | TaskActive
    | TaskReturned | ClientGone | Request
)  # fmt: skip
Action = Record | StartTask | PrefetchTask | StopTask | StageFiles
"""A record is to be written to the journal, before any task of the same step starts."""
