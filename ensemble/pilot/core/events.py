"""Defines what the core is told, and what it asks for. Events report; actions command."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from ensemble.coordinator.core.events import ClientGone as ClientGone
from ensemble.coordinator.core.events import StopRequested as StopRequested
from ensemble.journal.records import CancelAccepted, JobClosing, JobShrinking, Record, TasksRecalled
from ensemble.journal.task_state import TaskState
from ensemble.model.attempt import AttemptEnd
from ensemble.model.cause import Cause
from ensemble.model.task import Transfer
from ensemble.scheduler.rules import Rules
from ensemble.session.messages import Request
from launch_methods.layout import Layout
from resource_configs.topology import Topology

if TYPE_CHECKING:
    from ensemble.session.replaced import Move


class NodesJoined(NamedTuple):
    nodes: Mapping[str, Topology]
    rules: Rules
    own_node: str = ""
    """The one that runs the job's script, if it is any of the job's."""


class TaskExited(Struct, gc=False):
    """An attempt is over. One that a signal has cut off comes with a cause, whatever its exit status."""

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


class Noticed(NamedTuple):
    topic: str
    """The user hears of each topic once."""
    message: str


class Staged(NamedTuple):
    """A task's inputs or results have been staged, or that has failed."""

    uid: str
    problem: str | None
    """For people. The fields below have the facts."""
    topic: str = ""
    """See `Cause.topic`."""
    errno: int | None = None
    target: str = ""
    """The path that could not be written, if the system has given an `errno`."""


class MovedAside(NamedTuple):
    """Answers `MoveAside`. If that has failed, `replaced` is 0, and a `StopRequested` has come before."""

    replaced: int


class TaskActive(NamedTuple):
    """A task has written output or used a CPU."""

    uid: str


class TaskBegan(NamedTuple):
    """A task has only now got its first process, after a wait for a file system or the limit on processes."""

    uid: str


class StoodStill(NamedTuple):
    """For so long the pilot could see nothing of its tasks, so this time counts against no timeout."""

    seconds: float


class Suspended(NamedTuple):
    """The job was suspended at this time. The pilot mostly learns that afterwards, together with `Continued`."""

    time: float


class Continued(NamedTuple):
    """Follows each `Suspended`, unless the job ends first."""

    time: float


class DeadlineMoved(NamedTuple):
    """The job's limit was changed, or a suspension has put its end off."""

    deadline: float | None


class DeadlineRead(NamedTuple):
    """Answers `ReadDeadline`. If the deadline had moved, a `DeadlineMoved` has come before."""


class Preempted(NamedTuple):
    """The job has to make way for another. Its tasks have got their checkpoint signals, and run until it is stopped."""

    cause: Cause


class NodesGivenBack(NamedTuple):
    """Answers `ReleaseNodes`: the job has those nodes no longer."""


class NodesKept(NamedTuple):
    """Answers `ReleaseNodes`: the site has refused, or the job cannot do without them."""

    why: str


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


class ReadDeadline(NamedTuple):
    """Asks whether the job's time limit still stands, before the job is given back because of it."""


class ReleaseNodes(NamedTuple):
    """Gives idle nodes back to the batch system, and with them any that are not `kept`, since they were lost."""

    nodes: frozenset[str]
    kept: frozenset[str]


class StageFiles(NamedTuple):
    task: TaskState
    transfers: tuple[Transfer, ...]


class MoveAside(NamedTuple):
    """Has the files of the session's first so many replaced results moved aside, once the journal is committed.

    Then the nodes look at the directories again.
    """

    replaced: int
    moves: Sequence["Move"] | None = None
    directories: Sequence[str] = ()
    """With pools this is an event too, and brings what the job is to move, if anything, and where to look again."""


class TasksGiven(NamedTuple):
    """The coordinator has assigned tasks to the job. These are copies, for the core's own state."""

    tasks: Sequence[TaskState]
    turns: Sequence[int] = ()
    ways: Sequence[float] = ()
    """Both as in `TasksAssigned`."""


class HandOver(NamedTuple):
    """Has the session's journal committed and left to a coordinator, since another job wants to join."""


Event = (
    NodesJoined | TaskExited | NodeLost | StopRequested | Noticed | Staged | TaskActive
    | TaskBegan | StoodStill | Suspended | Continued | DeadlineMoved | DeadlineRead | Preempted
    | TaskReturned | MovedAside | ClientGone | Request
    | TasksGiven | TasksRecalled | CancelAccepted | JobClosing | JobShrinking | MoveAside | NodesGivenBack | NodesKept
)  # fmt: skip
Action = (
    Record
    | StartTask
    | PrefetchTask
    | StopTask
    | StageFiles
    | MoveAside
    | ReadDeadline
    | ReleaseNodes
    | HandOver
)
"""A record is to be written to the journal, before any task of the same step starts."""
