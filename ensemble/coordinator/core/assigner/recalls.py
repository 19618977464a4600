"""Chooses the tasks that are recalled from a job which cannot start them, for one that is idle."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

from ensemble.coordinator.core.assigner.colocated_jobs import ColocatedJobs
from ensemble.coordinator.core.assigner.job_load import HeldTask, JobLoad
from ensemble.coordinator.core.step_context import StepContext
from ensemble.journal.task_state import TaskState
from ensemble.model.shape import Shape

_Stalled = dict[JobLoad, dict[HeldTask, None]]
"""Tasks of one pool and shape, by the job that holds them."""


@dataclass(slots=True)
class _History:
    recalls: int = 0
    wanted_by: int = 0
    """The number of the job for which it was last recalled, until it has been returned."""


class Recalls:
    """Holds the tasks that have waited in their jobs for longer than they should, and how often each was recalled."""

    def __init__(self, context: StepContext, colocated: ColocatedJobs) -> None:
        self._context, self._colocated = context, colocated
        self._stalled: dict[tuple[str, Shape], _Stalled] = {}
        self._has_new_tasks = False
        self._histories: dict[TaskState, _History] = {}
        self._awaiting: set[JobLoad] = set()
        """The jobs for which tasks have just been recalled. Those have first call on their room."""
        self._due: set[JobLoad] = set()
        """The jobs that have awaited tasks until this step."""

    def offer(self, load: JobLoad, held: HeldTask, may_find_room: bool = True) -> None:
        """Lets other jobs have an overdue task. Without `may_find_room`, none has room for it now."""
        if history := self._histories.get(held.task):
            # Sums can show room where there is none. The doubling keeps a task from going to and fro.
            time = held.since + load.patience * 2**history.recalls
            self._context.at(time, partial(self._offer_if_still_overdue, load, held, held.since))
        else:
            self._add(load, held)
            self._has_new_tasks |= may_find_room

    def retract(self, load: JobLoad, held: HeldTask) -> None:
        key = held.asks.pool, held.asks.shape
        if (stalled := self._stalled.get(key)) and held in (tasks := stalled.get(load, {})):
            del tasks[held]
            if not tasks:
                del stalled[load]
            if not stalled:
                del self._stalled[key]

    def forget(self, task: TaskState) -> None:
        self._histories.pop(task, None)

    def take_destination(self, task: TaskState) -> int:
        """Returns the number of the job for which a task that has come back was recalled, or 0."""
        if (history := self._histories.get(task)) is None:
            return 0
        job, history.wanted_by = history.wanted_by, 0
        return job

    def choose(self, loads: Collection[JobLoad], changed: set[JobLoad]) -> dict[int, list[TaskState]]:
        """Returns the tasks to recall, by the number of the job that holds them. `changed` jobs may have more room."""
        chosen: dict[int, list[TaskState]] = defaultdict(list)
        looking = loads if self._has_new_tasks else changed | self._due
        self._has_new_tasks, self._due = False, set()
        for load in sorted(looking, key=lambda each: each.job.number) if self._stalled else ():
            if load in self._awaiting or load.is_full or not load.job.takes_work:
                continue
            for holder, held in (found := self._choose_for(load)):
                self.retract(holder, held)
                history = self._histories.setdefault(held.task, _History())
                history.recalls, history.wanted_by = history.recalls + 1, load.job.number
                chosen[holder.job.number].append(held.task)
            if found:
                self._awaiting.add(load)
                self._context.at(self._context.now + load.patience, partial(self._stop_awaiting, load))
        return chosen

    def _add(self, load: JobLoad, held: HeldTask) -> None:
        self._stalled.setdefault((held.asks.pool, held.asks.shape), {}).setdefault(load, {})[held] = None

    def _offer_if_still_overdue(self, load: JobLoad, held: HeldTask, since: float) -> None:
        if held.standing == "overdue" and held.since == since:
            self._add(load, held)
            self._has_new_tasks = True

    def _stop_awaiting(self, load: JobLoad) -> None:
        self._awaiting.remove(load)
        self._due.add(load)

    def _choose_for(self, idle: JobLoad) -> list[tuple[JobLoad, HeldTask]]:
        found: list[tuple[JobLoad, HeldTask]] = []
        promised = Counter[Shape]()
        for (pool, shape), stalled in self._stalled.items():
            if idle.suits(pool, shape) and (room := idle.room(shape)):
                found += (taken := list(islice(self._movable_to(idle, stalled), room)))
                promised[shape] += len(taken)
                idle.count(shape, len(taken))
        for shape, count in promised.items():
            idle.count(shape, -count)
        return found

    def _movable_to(self, idle: JobLoad, stalled: _Stalled) -> Iterator[tuple[JobLoad, HeldTask]]:
        time_left = idle.time_left(self._context.now)
        for holder, tasks in stalled.items():
            # The holder would start the last ones last.
            others: Iterable[HeldTask] = () if holder is idle else reversed(tasks)
            for held in others:
                if held.asks.seconds <= time_left and not self._colocated.is_tied(held.task, held.label):
                    yield holder, held
