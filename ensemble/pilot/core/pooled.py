"""Makes the decisions of a pilot that is one of several: it runs the tasks that it is given, and returns the rest."""

from collections.abc import Iterable
from itertools import count

from ensemble.coordinator.core.flow import Flow
from ensemble.coordinator.core.policy import Policy
from ensemble.journal import records
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState
from ensemble.model.cause import Cause
from ensemble.model.shape import Shape
from ensemble.model.states import PENDING, RUNNING, WAITING
from ensemble.pilot.core import events
from ensemble.pilot.core.decisions import PilotCore
from ensemble.pilot.core.events import Event
from ensemble.pilot.core.shrinking import Shrinking
from ensemble.readiness.colocation import nodes_of
from ensemble.scheduler.idle_job import IdleJob
from ensemble.session import messages

_RECALLED = Cause("canceled", "the workflow was edited")


class PooledCore(PilotCore):
    """Works on a state of its own, which has no pipelines, and only the tasks that the job has been given.

    Further invariants:
    - Each task that it is given gets a `TaskEnded` or a `TasksReturned`, or is still held at the job's end.
    - A task is returned only when nothing of it runs, is being staged or is prefetched.
    """

    def __init__(self, state: SessionState, rules: Policy) -> None:
        super().__init__(state, rules)
        self._begin()

    @classmethod
    def continuing(cls, core: PilotCore, rules: Policy) -> "PooledCore":
        """Turns a core that has just returned `HandOver` into one of these, with the tasks that are under way."""
        core.__class__ = cls  # In place, since its timers and its parts refer to it.
        assert isinstance(core, cls), "it has just become one"
        state = core.state
        held = [task for task in state.tasks.values() if task.holder]
        state.pools, state.pipelines, state.tasks = None, {}, {task.spec.uid: task for task in held}
        state.sweeps = []
        state.counts.clear()
        state.counts.update(task.state for task in held)
        core._policy, core._flow = rules, Flow(core._context, rules.on_failure)
        core._idling.on_work()
        core._colocation.forget_who_waits()
        core._begin()
        return core

    def _begin(self) -> None:
        self._job = self.state.jobs[-1]
        taken = [*(task.index for task in self.state.tasks.values()), *self._placed_as.values()]
        self._indices = count(1 + max(taken, default=0))
        self._given_turns: dict[TaskState, int] = {}
        """The ages of the tasks in the session's line. A retry keeps that of its task."""
        self._turn_of = lambda task: self._given_turns.get(task, 0)
        self._recalled: dict[TaskState, None] = {}
        self._too_late: list[TaskState] = []
        self._unfit: list[TaskState] = []
        self._shrinking: Shrinking | None = None

    @property
    def awaits_client(self) -> bool:
        return False

    def _handle(self, event: Event) -> None:
        match event:
            case events.TasksGiven():
                for task in event.tasks:
                    self._take(task)
                self._given_turns.update(zip(event.tasks, event.turns, strict=False))
                uids = (task.spec.uid for task in event.tasks)
                self._flow.ways.seconds.update(zip(uids, event.ways, strict=False))
            case records.TasksRecalled():
                for task in self._held(event.uids):
                    self._recall(task, event.stop)
            case records.CancelAccepted():
                self._cancel_tasks([task.spec.uid for task in self._held(event.uids or ())], event.cause)
            case records.JobClosing() if event.why != "own":
                self._job.closing = self._job.closing or event
                self._stop_all(event.cause)
            case records.JobShrinking():
                self._job.shrinks_to = event.nodes
            case events.NodesGivenBack() if self._shrinking:
                self._admissible += map(self._queued.pop, self._shrinking.on_released())
            case events.NodesKept() if self._shrinking:
                for node in self._shrinking.on_kept(event):
                    self._on_node_lost(node)
            case events.NodeLost() if self._shrinking and self._shrinking.expects_loss(event.node):
                pass
            case events.MoveAside():
                self._moves.due.append(event)
            case messages.Request() | events.ClientGone():
                pass  # They are the coordinator's.
            case _:
                super()._handle(event)

    def _has_only_plain_ends(self) -> bool:
        return self._shrinking is None and super()._has_only_plain_ends()

    def _on_task_exited(self, event: events.TaskExited) -> None:
        if self._shrinking and (task := self._running.get(event.uid)) and task.layout:
            self._shrinking.on_vacated(nodes_of(task.layout))
        super()._on_task_exited(event)

    def _take(self, task: TaskState) -> None:
        state = self.state
        if earlier := state.tasks.get(task.spec.uid):  # It has ended here, and runs again after an edit.
            state.counts[earlier.state] -= 1
        task.index, state.tasks[task.spec.uid] = next(self._indices), task
        state.counts[task.state] += 1
        self._admissible.append(task)

    def _held(self, uids: Iterable[str]) -> list[TaskState]:
        return [task for uid in uids if (task := self.state.tasks.get(uid)) and task.holder]

    def _recall(self, task: TaskState, stop: bool) -> None:
        self._recalled[task] = None
        # Otherwise a prefetched task comes back by itself in a moment, or has started.
        if stop and self._is_under_way(task):
            self._stop(task, None)

    def _before_starts(self) -> None:
        """Returns the tasks that are to go, so that none of them starts."""
        if self._job.closing:
            # What has been stopped for the job's end is returned with that, when its processes are sure to be gone.
            waiting = self.state.tasks.values() if self.state.counts[WAITING] else ()
            self._return([task for task in waiting if task.state == WAITING])
        if self._recalled:
            self._recalled = {task: None for task in self._recalled if task.holder}
            self._return([task for task in self._recalled if not (self._ending and task.state == RUNNING)])
        if self._job.shrinks_to and self._scheduler and not self._shrinking:
            self._shrinking = Shrinking(self._context, self._scheduler, self._own_node)
        if self._shrinking:
            self._shrinking.step(
                0 if self._job.closing else self._job.shrinks_to, self._colocation.labelled_nodes
            )
        super()._before_starts()

    def _end_if_nothing_to_do(self) -> None:
        """Leaves that to the coordinator, and returns what the step has found that it cannot run."""
        too_late, unfit, self._too_late, self._unfit = self._too_late, self._unfit, [], []
        self._return(too_late)
        self._return(unfit, unfit=True)
        if (
            self._admissible and not self._ending
        ):  # They had awaited the start of one of those, and need a step.
            self._context.at(self._context.now, lambda: None)

    def _return(self, tasks: Iterable[TaskState], unfit: bool = False) -> None:
        """Returns those of the tasks that the job still holds, and that are not under way."""
        state, busy = self.state, (self._running, self._staging, self._prefetch.tasks)
        free = [
            task
            for task in dict.fromkeys(tasks)
            if task.holder and not any(task.spec.uid in each for each in busy)
        ]
        if not free:
            return
        cause = _RECALLED if any(task.state == RUNNING for task in free) else None
        uids = tuple(task.spec.uid for task in free)
        self._context.record(
            records.TasksReturned(self._context.now, uids, cause, unfit, job=self._job.number)
        )
        for task in free:
            if self._queued.pop(task.index, None) and self._scheduler:
                self._scheduler.withdraw(task.index)
            self._flow.limits.stop_counting(task)
            self._given_turns.pop(task, None)
            # The state has no record for forgetting. As it is pending, all that still refers to it passes it over.
            state.counts[WAITING] -= 1
            state.tasks.pop(task.spec.uid).state = PENDING
            self._admissible += self._colocation.settle(task, None)

    def _defer(self, task: TaskState) -> None:
        self._too_late.append(task)

    def _does_not_fit(self, task: TaskState) -> None:
        self._unfit.append(task)

    def _fits_somewhere(self, task: TaskState, shape: Shape) -> bool:
        """Returns whether a task that needs more memory can have it here, or in a job of a pool."""
        return super()._fits_somewhere(task, shape) or any(
            IdleJob({f"node{n}": pool.node for n in range(pool.settings.job.nodes)}, pool.rules).fits(shape)
            for pool in self._policy.pools
            if task.spec.pool in ("", pool.name)
        )

    def _stop_for_failure(self, why: str) -> None:
        """Leaves that to the coordinator."""

    def _takes_no_more(self, cause: Cause | None) -> None:
        if self._job.closing is None:
            self._context.record(records.JobClosing(self._context.now, "own", cause))

    def _close(self) -> None:
        if not self._moves.is_moving:  # Another job would repeat the moves beside this one's.
            self._context.record(records.JobEnded(self._context.now, self._stop_cause))
