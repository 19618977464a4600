"""Implements EnTK's `colocate` and `exclusive`: which nodes a task is confined to, and whose start it awaits."""

from collections import defaultdict
from collections.abc import Set
from typing import NamedTuple

from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState
from ensemble.model.states import WAITING
from ensemble.scheduler.idle_job import IdleJob
from launch_methods.layout import Layout


class NodeConstraint(NamedTuple):
    """A task has to run within `only`, if that is given, and should stay off `avoid`."""

    only: frozenset[str] | None = None
    avoid: frozenset[str] = frozenset()


def nodes_of(layout: Layout) -> frozenset[str]:
    return frozenset(node for run in layout.runs for node in run.nodes)


def as_submitted(
    task: TaskState, constraint: NodeConstraint, idle: IdleJob, set_aside: frozenset[str]
) -> NodeConstraint:
    """Returns the constraint with which the scheduler gets a task.

    Nodes that are too few for it do not confine it. It also avoids those of a failed attempt, and those set aside.
    """
    only, avoid = constraint
    if only and not idle.fits(task.spec.shape, only):
        only = None
    if task.failed_attempts and task.layout and not avoid:
        avoid = nodes_of(task.layout)  # The fault may be the node's.
    if set_aside:
        avoid = avoid | set_aside if avoid and not only else set_aside
    return NodeConstraint(only, avoid)


class Colocation:
    """Remembers the nodes of each label, and holds tasks back until the task that picks their nodes has started."""

    def __init__(self, state: SessionState) -> None:
        self.in_use = False
        """Until a task has had a label, `settle` has nothing to do."""
        self._state = state
        self._nodes: dict[str, frozenset[str]] = {}
        """By label."""
        self._used: dict[str, set[str]] = {}
        """By label, all nodes that its tasks have had: more than `_nodes`, once a task has outgrown those."""
        self._labelled: set[str] = set()
        self._exclusive: set[str] = set()
        """The labels that a task has asked `exclusive` for."""
        self._leaders: dict[str, TaskState] = {}
        """The first task of each label, until it has started."""
        self._last_exclusive: TaskState | None = None
        self._awaits: dict[TaskState, TaskState] = {}
        self._followers: dict[TaskState, list[TaskState]] = defaultdict(list)

    @property
    def labelled_nodes(self) -> Set[str]:
        """Returns the nodes that labels have had, and on which further tasks may expect to find files."""
        return self._labelled

    def constraint_for(self, task: TaskState, idle: IdleJob | None) -> NodeConstraint | None:
        """Returns the nodes that the task is confined to or should avoid.

        Returns None if that depends on a task that has not started; `settle` then gives this one back. Without
        the `idle` job, any nodes are taken to hold the task.
        """
        if not (label := _label(task)):
            return NodeConstraint()
        self.in_use = True
        named = self._state.tasks.get(label)
        if named and named is not task and named.layout:
            return self._beside(task, nodes_of(named.layout), idle)
        if named and self._waits_for(task, named):
            return None
        if label in self._nodes:
            return self._beside(task, self._nodes[label], idle)
        if self._waits_for(task, self._leaders.setdefault(label, task)):
            return None
        if not task.spec.exclusive:
            return NodeConstraint()
        return NodeConstraint(avoid=frozenset(self._labelled)) if self._takes_its_turn(task) else None

    def _beside(self, task: TaskState, nodes: frozenset[str], idle: IdleJob | None) -> NodeConstraint | None:
        """Confines a task to its label's nodes. If they are too few, an exclusive label keeps off other labels'."""
        label, shape = _label(task), task.spec.shape
        is_exclusive = task.spec.exclusive or label in self._exclusive
        if not is_exclusive or idle is None or idle.fits(shape, nodes):
            return NodeConstraint(nodes)
        own = nodes.union(self._used.get(label, ()))
        if idle.fits(shape, own):
            return NodeConstraint(own)
        # `as_submitted` drops the nodes that are too few.
        return NodeConstraint(nodes, frozenset(self._labelled - own)) if self._takes_its_turn(task) else None

    def _takes_its_turn(self, task: TaskState) -> bool:
        """Returns whether the task may choose unused nodes now. All at once, they would choose the same."""
        if self._last_exclusive and self._waits_for(task, self._last_exclusive):
            return False
        self._last_exclusive = task
        return True

    def settle(self, task: TaskState, layout: Layout | None) -> list[TaskState]:
        """Notes that the task has started with this layout, or will not start. Returns those that awaited it."""
        if label := _label(task):
            if layout:
                self._nodes.setdefault(label, nodes := nodes_of(layout))
                self._used.setdefault(label, set()).update(nodes)
                self._labelled |= nodes
            if task.spec.exclusive:
                self._exclusive.add(label)
            if self._leaders.get(label) is task:
                del self._leaders[label]
            if self._last_exclusive is task:
                self._last_exclusive = None
        followers = self._followers.pop(task, [])
        for follower in followers:
            del self._awaits[follower]
        return [follower for follower in followers if follower.state == WAITING]

    def forget_who_waits(self) -> None:
        """Lets go of the tasks that have not started, for the caller to ask about again. Labels keep their nodes."""
        self._leaders.clear()
        self._last_exclusive = None
        self._awaits.clear()
        self._followers.clear()

    def awaited_by(self, task: TaskState) -> TaskState | None:
        """Returns the task whose start this one awaits, if there is one."""
        return self._awaits.get(task)

    def count_awaiting(self) -> int:
        """Returns how many tasks await another's start."""
        return sum(task.state == WAITING for task in self._awaits)

    @staticmethod
    def is_beside(task: TaskState, other: TaskState) -> bool:
        """Returns whether the task wants the other's nodes."""
        return _label(task) in (other.spec.uid, _label(other))

    def _waits_for(self, task: TaskState, other: TaskState) -> bool:
        """Makes the task await the other's start, if that is still to come. Returns whether it does."""
        if other.state != WAITING:
            return False
        link: TaskState | None = other
        while link is not None and link is not task:
            link = self._awaits.get(link)
        if link is task:
            return False  # Tasks that name each other would wait for ever.
        self._awaits[task] = other
        self._followers[other].append(task)
        return True


def _label(task: TaskState) -> str:
    return task.spec.colocate or (task.spec.uid if task.spec.exclusive else "")
