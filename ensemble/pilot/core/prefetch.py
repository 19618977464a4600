"""Sends a node's worker the next tasks in line, so that a core that comes free need not wait for the pilot.

This is done only where tasks have just proved short. A worker starts such a task, the successor, in the very
place of one that has succeeded, and gives it back if none has within a moment. So prefetching delays nothing
for longer than that.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass

from ensemble.journal.task_state import TaskState
from ensemble.launching.task_launch import is_lone_rank
from ensemble.pilot.core import pooled_calls
from ensemble.pilot.core.events import PrefetchTask
from ensemble.scheduler.queue import Scheduler
from launch_methods import direct

_SHORT_SECONDS = 0.04
_LARGEST_WINDOW = 2048
"""About what a worker gets through, of the shortest calls, before it would give a task back."""


@dataclass(eq=False, slots=True)
class _NodeQueue:
    """Counts the prefetched tasks of one node that can take each other's places."""

    node: str
    example: TaskState
    window: int = 0
    """The `size` to which it is filled."""
    size: int = 0


class Prefetch:
    """Decides how many tasks each node gets in advance, and remembers which it has.

    A queue's window grows when a short task ends without a successor, and shrinks when a task comes back.
    """

    def __init__(self) -> None:
        self.tasks: dict[str, tuple[TaskState, _NodeQueue]] = {}
        """By uid, the prefetched tasks that are not yet known to have started or come back."""
        self._queues: dict[object, _NodeQueue] = {}
        self._closed_nodes: set[str] = set()
        self._to_fill: dict[_NodeQueue, None] = {}

    def ended_without_successor(self, task: TaskState, now: float) -> None:
        """Widens the window after a short task has succeeded and its worker had none to follow it."""
        assert task.started is not None and task.layout is not None, "it has run"
        if now - task.started < _SHORT_SECONDS and _can_follow(task):
            node = task.layout.runs[0].nodes[0]
            key = node, task.spec.shape, _traits(task)
            queue = self._queues.get(key) or self._queues.setdefault(key, _NodeQueue(node, task))
            queue.window = min(queue.window + 2 + queue.window // 4, _LARGEST_WINDOW)
            self._to_fill[queue] = None

    def remove(self, uid: str, started: bool) -> TaskState | None:
        """Forgets a task that has started or come back, and returns it. Returns None if it was not prefetched."""
        if (entry := self.tasks.pop(uid, None)) is None:
            return None
        task, queue = entry
        queue.size -= 1
        if started:
            self._to_fill[queue] = None
        else:
            queue.window = max(queue.window - 1, 0)
        return task

    def fill_queues(
        self, scheduler: Scheduler, queued: Mapping[int, TaskState], avoid: Container[str]
    ) -> list[PrefetchTask]:
        """Takes tasks from the front of the scheduler's line for the queues that have room."""
        actions = []
        for queue in self._to_fill:
            if queue.node in self._closed_nodes or queue.node in avoid:
                continue
            shape, traits = queue.example.spec.shape, _traits(queue.example)
            while queue.size < queue.window and (index := scheduler.first_if_like(shape)) is not None:
                task = queued[index]
                # An earlier attempt's output is set aside only when a call is started in a place of its own.
                if (task.spec.call and task.attempts) or not (_can_follow(task) and _traits(task) == traits):
                    break
                scheduler.prefetch(index)
                queue.size += 1
                self.tasks[task.spec.uid] = task, queue
                actions.append(PrefetchTask(task, queue.node))
        self._to_fill.clear()
        return actions

    def forget_queues(self) -> None:
        """Begins anew, since the queues' examples may have other specs now. No task may be prefetched."""
        self._queues.clear()
        self._to_fill.clear()

    def close(self, node: str) -> list[str]:
        """Stops prefetching for the node. Returns the uids of the tasks that it has."""
        self._closed_nodes.add(node)
        return [uid for uid, (_, queue) in self.tasks.items() if queue.node == node]


def _traits(task: TaskState) -> object:
    """Returns what two tasks of one shape must have in common to take each other's places."""
    return task.spec.recipe if task.spec.call else direct.traits(task.spec.recipe)


def _can_follow(task: TaskState) -> bool:
    """Returns whether the task is plain enough for a worker to start it without asking the pilot."""
    spec = task.spec
    watched = spec.timeout or spec.stall_timeout or spec.duration or spec.colocate or spec.exclusive
    if spec.call:
        return not watched and pooled_calls.fits(spec)
    return not (watched or task.failed_attempts or spec.recipe.checkpoint_signal) and is_lone_rank(spec)
