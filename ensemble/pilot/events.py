"""What the core is told, and what it asks for. Events report; actions command."""

from collections.abc import Mapping
from typing import NamedTuple

from ensemble.journal.records import Cause, Record
from ensemble.journal.state import TaskState
from ensemble.scheduler.shape import Rules
from launch_methods.layout import Layout
from resource_configs.topology import Topology


class NodesJoined(NamedTuple):
    nodes: Mapping[str, Topology]
    rules: Rules


class TaskExited(NamedTuple):
    uid: str
    exit_code: int | None
    cause: Cause | None
    """None if it succeeded."""
    observed: Layout | None = None
    unpinned: bool = False


class NodeLost(NamedTuple):
    node: str


class TaskCanceled(NamedTuple):
    uid: str
    cause: Cause


class StopRequested(NamedTuple):
    cause: Cause


class Noticed(NamedTuple):
    topic: str
    """The user hears of each topic once."""
    message: str


class StartTask(NamedTuple):
    task: TaskState
    layout: Layout


class StopTask(NamedTuple):
    uid: str


Event = NodesJoined | TaskExited | NodeLost | TaskCanceled | StopRequested | Noticed
Action = Record | StartTask | StopTask
"""A record is to be written to the journal, before any task of the same step starts."""
