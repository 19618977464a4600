"""Chooses the tasks that are recalled from a job which cannot start them, for one that is idle."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ensemble.coordinator.core.colocated_jobs import ColocatedJobs
from ensemble.coordinator.core.job_load import HeldTask, JobLoad
from ensemble.journal.task_state import TaskState
from ensemble.model.shape import Shape

_LOOK_SECONDS = 0.5
"""How often an idle job looks for tasks of others."""


@dataclass(slots=True)
class _History:
    recalls: int = 0
    wanted_by: int = 0
    """The number of the job for which it was last recalled, until it has been returned."""


class Recalls:
    """Holds the tasks that have waited in their jobs for longer than they should, and how often each was recalled."""

    def __init__(self, colocated: ColocatedJobs) -> None:
        self._colocated = colocated
        self._stalled: dict[tuple[JobLoad, str, Shape], dict[HeldTask, None]] = {}
        """By their job, pool and shape."""
        self._histories: dict[TaskState, _History] = {}

    def offer(self, load: JobLoad, held: HeldTask) -> None:
        self._stalled.setdefault((load, held.asks.pool, held.asks.shape), {})[held] = None

    def retract(self, load: JobLoad, held: HeldTask) -> None:
        if self._stalled and (tasks := self._stalled.get(key := (load, held.asks.pool, held.asks.shape))):
            tasks.pop(held, None)
            if not tasks:
                del self._stalled[key]

    def forget(self, task: TaskState) -> None:
        self._histories.pop(task, None)

    def take_destination(self, task: TaskState) -> int:
        """Returns the number of the job for which a task that has come back was recalled, or 0."""
        if (history := self._histories.get(task)) is None:
            return 0
        job, history.wanted_by = history.wanted_by, 0
        return job

    def choose(self, loads: Iterable[JobLoad], now: float) -> dict[int, list[TaskState]]:
        """Returns the tasks to recall for these jobs, by the number of the job that holds them."""
        chosen = defaultdict(list)
        for load in loads if self._stalled else ():
            # A clock that has stepped back must not put this off.
            if load.job.takes_work and not load.is_full and not 0 < load.next_recall - now <= load.patience:
                found = self._choose_for(load, now)
                # Its room is kept for those until they have had the time to come.
                load.next_recall = now + (load.patience if found else _LOOK_SECONDS)
                for holder, held in found:
                    self.retract(holder, held)
                    history = self._histories.setdefault(held.task, _History())
                    history.recalls, history.wanted_by = history.recalls + 1, load.job.number
                    chosen[holder.job.number].append(held.task)
        return chosen

    def _choose_for(self, idle: JobLoad, now: float) -> list[tuple[JobLoad, HeldTask]]:
        found: list[tuple[JobLoad, HeldTask]] = []
        time_left, promised = idle.time_left(now), Counter[Shape]()
        for (holder, pool, shape), tasks in self._stalled.items():
            if holder is idle or not idle.suits(pool, shape) or not (room := idle.room(shape)):
                continue
            before = len(found)
            # The holder would start the last ones last.
            for held in reversed(tasks):
                if held.asks.seconds <= time_left and self._may_recall(holder, held, now):
                    found.append((holder, held))
                    if len(found) - before == room:
                        break
            promised[shape] += len(found) - before
            idle.count(shape, len(found) - before)
        for shape, count in promised.items():
            idle.count(shape, -count)
        return found

    def _may_recall(self, holder: JobLoad, held: HeldTask, now: float) -> bool:
        task = held.task
        if (task.inputs_due and held is not holder.reserved) or self._colocated.is_tied(task, held.label):
            return False
        # Sums can show room where there is none. The doubling keeps a task from going to and fro.
        history = self._histories.get(task)
        return history is None or abs(now - held.since) >= holder.patience * 2**history.recalls
