"""Lends a node's worker the next tasks in line, so that a core that comes free need not wait for the pilot.

Only where tasks have just proved short. A worker starts such a task in the very place of one that has
succeeded, and gives it back if none has within a moment. So a loan delays nothing for longer than that.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass

from ensemble.journal.state import TaskState
from ensemble.pilot.core import pooled_calls
from ensemble.pilot.core.events import LendTask
from ensemble.scheduler.queue import Scheduler
from launch_methods import direct

_SHORT_SECONDS = 0.04
_WIDEST = 2048
"""About what a worker gets through, of the shortest calls, before it would give a loan back."""


@dataclass(eq=False, slots=True)
class _Lane:
    """Tasks of one node that can take each other's places."""

    node: str
    model: TaskState
    window: int = 0
    lent: int = 0


class Prefetch:
    def __init__(self) -> None:
        self.loans: dict[str, tuple[TaskState, _Lane]] = {}
        self._lanes: dict[object, _Lane] = {}
        self._closed: set[str] = set()
        self._wanting: dict[_Lane, None] = {}

    def ended_alone(self, task: TaskState, now: float) -> None:
        """It has succeeded, and its worker had no task to follow it."""
        assert task.started is not None and task.layout is not None, "it has run"
        if now - task.started < _SHORT_SECONDS and _can_follow(task):
            node = task.layout.runs[0].nodes[0]
            key = node, task.spec.shape, _traits(task)
            lane = self._lanes.get(key) or self._lanes.setdefault(key, _Lane(node, task))
            lane.window = min(lane.window + 2 + lane.window // 4, _WIDEST)
            self._wanting[lane] = None

    def settle(self, uid: str, started: bool) -> TaskState | None:
        if (loan := self.loans.pop(uid, None)) is None:
            return None
        task, lane = loan
        lane.lent -= 1
        if started:
            self._wanting[lane] = None
        else:
            lane.window = max(lane.window - 1, 0)
        return task

    def lend(
        self, scheduler: Scheduler, in_line: Mapping[int, TaskState], avoid: Container[str]
    ) -> list[LendTask]:
        loans = []
        for lane in self._wanting:
            if lane.node in self._closed or lane.node in avoid:
                continue
            shape, traits = lane.model.spec.shape, _traits(lane.model)
            while lane.lent < lane.window and (index := scheduler.first_if_like(shape)) is not None:
                task = in_line[index]
                # An earlier attempt's output is set aside only when a call is started in a place of its own.
                if (task.spec.call and task.attempts) or not (_can_follow(task) and _traits(task) == traits):
                    break
                scheduler.lend(index)
                lane.lent += 1
                self.loans[task.spec.uid] = task, lane
                loans.append(LendTask(task, lane.node))
        self._wanting.clear()
        return loans

    def close(self, node: str) -> list[str]:
        """Lends the node nothing more. Returns the uids of the tasks that it has."""
        self._closed.add(node)
        return [uid for uid, (_, lane) in self.loans.items() if lane.node == node]


def _traits(task: TaskState) -> object:
    return task.spec.recipe if task.spec.call else direct.traits(task.spec.recipe)


def _can_follow(task: TaskState) -> bool:
    spec = task.spec
    watched = spec.timeout or spec.stall_timeout or spec.duration or spec.colocate or spec.exclusive
    if spec.call:
        return not watched and pooled_calls.fits(spec)
    return (
        not (watched or spec.shape.launched or task.failed_attempts)
        and direct.command(spec.recipe) is not None
    )
