"""Counts over time the tasks that have yet to start, by what keeps them and by what they need."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from math import inf
from typing import Literal, NamedTuple

from ensemble.journal.task_state import TaskState
from ensemble.model.shape import Shape
from ensemble.model.states import PENDING, RUNNING, WAITING
from ensemble.model.task import RunningLimit
from ensemble.readiness import timing

Standing = Literal["ready", "max_running", "staging", "retry_pause", "dependencies"]
Steps = list[tuple[float, int]]
"""Each time at which a number of tasks has changed, with the new number."""

_Changes = defaultdict[float, int]
_LEAST_CHANGE = 0.02
"""A smaller change of a count is passed over. Every job walks the steps, and a long line would have one per task."""


class Need(NamedTuple):
    """Stands for the tasks that could use the same places, and are kept from them for the same reason."""

    standing: Standing
    pool: str
    shape: Shape
    seconds: float
    """What a job must have left for them."""


class Backlog:
    def __init__(self) -> None:
        self.ready_at: dict[tuple[TaskState, int], float] = {}
        """When each attempt, by its task and its number, could have started if there had been a place."""
        self._waiting: dict[tuple[Standing, str, Shape, float, RunningLimit | None], _Changes] = {}
        self._running: defaultdict[RunningLimit, _Changes] = defaultdict(lambda: defaultdict(int))
        self._open: dict[TaskState, tuple[float, _Changes, float, _Changes | None]] = {}
        """For each task that is counted: since when and where, and since when in a retry's pause before that."""

    def note(self, time: float, task: TaskState, has_left: bool = False) -> None:
        """Takes in how a task stands from now on."""
        if was := self._open.pop(task, None):
            since, changes, paused_since, paused = was
            changes[max(since, time)] -= 1
            if paused is not None and time < since:
                paused[since] += 1
                paused[max(paused_since, time)] -= 1
            if task.state == RUNNING and not task.due:
                self.ready_at[task, task.attempts] = since
        if has_left or task.stage.pipeline.spec.services:
            return
        since, paused = time, None
        if task.state == PENDING:
            changes = self._changes("dependencies", task)
        elif task.state == WAITING and not task.due:
            changes = self._changes("staging" if task.inputs_due else "ready", task)
            if task.failed_attempts and (due := timing.retry_time(task)) > time:
                since, paused = due, self._changes("retry_pause", task)
                paused[time] += 1
                paused[since] -= 1
        elif task.state == RUNNING and task.due:
            changes = self._changes("staging", task)
        elif task.state == RUNNING and task.spec.limit:
            changes = self._running[task.spec.limit]
        else:
            return
        changes[since] += 1
        self._open[task] = since, changes, time, paused

    def steps(self) -> list[tuple[Need, Steps]]:
        """Returns how the number of tasks with each need has gone. A need may be listed more than once."""
        found = []
        for (standing, pool, shape, seconds, limit), changes in self._waiting.items():
            need = Need(standing, pool, shape, seconds)
            if limit is None:
                found.append((need, _thinned(_sums(changes))))
                continue
            running, times = self._running[limit], sorted({*changes, *self._running[limit]})
            ready: Steps = []
            held: Steps = []
            waiting = copies = 0
            for time in times:
                waiting += changes.get(time, 0)
                copies += running.get(time, 0)
                allowed = min(waiting, max(0, limit.most - copies))
                ready.append((time, allowed))
                held.append((time, waiting - allowed))
            found += (
                (need, _thinned(iter(ready))),
                (need._replace(standing="max_running"), _thinned(iter(held))),
            )
        return found

    def _changes(self, standing: Standing, task: TaskState) -> _Changes:
        spec, is_ready = task.spec, standing == "ready"
        seconds, limit = (timing.time_needed(task), spec.limit) if is_ready else (0, None)
        key = standing, spec.pool, spec.shape, seconds, limit
        if (changes := self._waiting.get(key)) is None:
            changes = self._waiting[key] = defaultdict(int)
        return changes


def _sums(changes: Mapping[float, int]) -> Iterator[tuple[float, int]]:
    number = 0
    for time in sorted(changes):
        number += changes[time]
        yield time, number


def _thinned(steps: Iterator[tuple[float, int]]) -> Steps:
    kept: Steps = [(-inf, 0)]
    for time, number in steps:
        if abs(number - kept[-1][1]) > _LEAST_CHANGE * number:
            kept.append((time, number))
    return kept
