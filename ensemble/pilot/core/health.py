"""Finds the nodes on which tasks keep failing that succeed elsewhere.

A faulty node fails tasks within seconds and is always the first to be free, so it can use up a whole ensemble.
The evidence can mislead, so a node is only avoided, and tried again after a while.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from ensemble.coordinator.core.step_context import StepContext
from ensemble.journal.records import NodesSetAside
from ensemble.journal.task_state import TaskState
from ensemble.model.cause import Cause
from ensemble.model.shape import Shape
from ensemble.readiness.colocation import nodes_of

_PROOFS = 3
"""Tasks that have failed there and then succeeded elsewhere."""
_STREAK = 8
"""Failures in a row, of a kind that fails nowhere else."""
_FIRST_AVOID_SECONDS = 300
_POSSIBLE_NODE_FAULTS = ("exit", "signal", "not_found", "pre_exec", "launcher", "stalled")

_Kind = tuple[Shape, str, str]


def _kind(task: TaskState) -> _Kind:
    return task.spec.shape, task.stage.spec.name, task.spec.recipe.programs[0].executable.partition(" ")[0]


@dataclass
class _Suspect:
    """Holds the evidence against a node on which nothing has succeeded since these tasks failed."""

    tasks: set[TaskState] = field(default_factory=set)
    kinds: set[_Kind] = field(default_factory=set)
    longest: float = 0
    proofs: int = 0
    times_avoided: int = 0
    shared: bool = False
    """Whether one of the kinds has failed on another node meanwhile."""


class Health:
    """Keeps the set of nodes that tasks should avoid. It never holds more than half of the job's nodes."""

    def __init__(
        self, context: StepContext, running: Iterable[TaskState], changed: Callable[[], None]
    ) -> None:
        """Takes a live view of the running tasks. `changed` is called whenever `avoided` has changed."""
        self.avoided: frozenset[str] = frozenset()
        self._context, self._running, self._changed = context, running, changed
        self._suspects: dict[str, _Suspect] = {}
        self._last_failure: dict[_Kind, str] = {}
        self._failed_on: dict[TaskState, set[str]] = {}
        self._works: set[_Kind] = set()
        self._last_success: object = None

    def failed(self, task: TaskState, cause: Cause) -> None:
        """Counts a failure against its node, if it may be that node's fault."""
        assert task.layout is not None and task.started is not None, "it has run"
        nodes = nodes_of(task.layout)
        node: str | None = None
        if cause.node in nodes:
            node = cause.node
        elif len(nodes) == 1:
            (node,) = nodes
        if node is None or cause.kind not in _POSSIBLE_NODE_FAULTS or len(self._context.state.nodes) < 2:
            return
        kind = _kind(task)
        suspect = self._suspects.setdefault(node, _Suspect())
        before = self._last_failure.get(kind, node)
        self._last_failure[kind] = node
        if before != node and (other := self._suspects.get(before)) and kind in other.kinds:
            other.shared = suspect.shared = True
            if other.proofs < _PROOFS:
                self._readmit(before)
        suspect.tasks.add(task)
        suspect.kinds.add(kind)
        suspect.longest = max(suspect.longest, self._context.now - task.started)
        if task.spec.retries:
            self._failed_on.setdefault(task, set()).add(node)
        if suspect.proofs >= _PROOFS or (
            len(suspect.tasks) % _STREAK == 0 and not suspect.shared and self._works_elsewhere(kind, node)
        ):
            self._avoid(node)

    def succeeded(self, task: TaskState) -> None:
        """Clears the task's nodes, and counts its success against the nodes on which it had failed."""
        spec = task.spec
        if (like := (task.stage, spec.shape, spec.recipe.programs[0].executable)) != self._last_success:
            self._last_success = like
            self._works.add(_kind(task))
        if not (self._suspects or self._failed_on):
            return
        if self._suspects and task.layout:
            for node in nodes_of(task.layout) & self._suspects.keys():
                del self._suspects[node]
                self._readmit(node)
        for node in sorted(self._failed_on.pop(task, ())):
            if (suspect := self._suspects.get(node)) and task in suspect.tasks:
                suspect.proofs += 1
                if suspect.proofs >= _PROOFS:
                    self._avoid(node)

    def _works_elsewhere(self, kind: _Kind, node: str) -> bool:
        # Long tasks have not succeeded anywhere yet, but they have got past the point where these fail.
        since = self._context.now - 1 - 3 * self._suspects[node].longest
        return kind in self._works or any(
            task.started and task.started < since and task.layout and _kind(task) == kind
            and node not in nodes_of(task.layout)
            for task in self._running
        )  # fmt: skip

    def _avoid(self, node: str) -> None:
        if node in self.avoided or 2 * (len(self.avoided) + 1) > len(self._context.state.nodes):
            return
        suspect = self._suspects[node]
        self._context.at(
            self._context.now + _FIRST_AVOID_SECONDS * 4**suspect.times_avoided, partial(self._readmit, node)
        )
        suspect.times_avoided += 1
        self._context.notice(
            f"sick {node}",
            f"Node {node} is set aside: {len(suspect.tasks)} tasks in a row have failed there, and such tasks "
            "work elsewhere. Tell the site, and exclude it from later jobs.",
        )
        self._set_aside(self.avoided | {node})

    def _readmit(self, node: str) -> None:
        if node in self.avoided:
            self._set_aside(self.avoided - {node})

    def _set_aside(self, nodes: frozenset[str]) -> None:
        self.avoided = nodes
        self._context.record(NodesSetAside(self._context.now, tuple(sorted(nodes))))
        self._changed()
