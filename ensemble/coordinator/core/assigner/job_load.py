"""Keeps account of the tasks that one job holds, and says for how many more it has room."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from operator import le
from typing import Literal

from ensemble.coordinator.core.assigner.job_capacity import WHOLE, capacity_of
from ensemble.coordinator.core.assigner.turnover import Turnover
from ensemble.coordinator.core.ready_tasks import TaskClass, Ticket
from ensemble.journal.jobs import Job
from ensemble.journal.task_state import TaskState
from ensemble.model.shape import Shape

Standing = Literal["running", "expected", "overdue", "aside"]
"""How a held task counts against its job's room.

One that is `running`, or `expected` to start in a moment, counts in full. An `overdue` one should have started by now,
so it counts only against tasks that are no smaller: others may fit beside it. One that is `aside` does not count. It
stages its outputs, pauses before a retry, or waits for certain nodes.
"""

_ROUNDING = 1e-9


@dataclass(eq=False, slots=True)
class HeldTask:
    """Holds what the coordinator knows of a task that is in a job."""

    task: TaskState
    asks: TaskClass
    ticket: Ticket | None = None
    """None if an earlier coordinator has assigned it."""
    label: str = ""
    """What it is colocated by."""
    standing: Standing = "aside"
    since: float = 0
    """When it was assigned, or was last reported on."""


class JobLoad:
    """Holds a job's tasks, and what they add up to. Only `Assignment` changes it."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.held: dict[TaskState, HeldTask] = {}
        self.capacity = capacity_of(job)
        self.turnover = Turnover()
        self.unfit: set[Shape] = set()
        """The shapes that its pilot has returned as such."""
        self.reserved: dict[Shape, HeldTask] = {}
        """The tasks that it has got beyond its room, so that its scheduler prefers them to their overtakers."""
        self.last_overdue: Ticket | None = None
        """The last in line of those that have become overdue, since it last had none but the reserved ones."""
        self.timed: HeldTask | None = None
        self.timed_since: float = 0
        """The task by whose start the round trip is being measured, and when it was assigned."""
        self.last_end: float | None = None
        """When an attempt last ended in it, by its own clock."""
        self._expected: OrderedDict[HeldTask, None] = OrderedDict()
        self._counted: Counter[Shape] = Counter()
        self._used = [0] * 5
        """The sums of the `Demand.parts` of the tasks in `_counted`, which are those that count in full."""
        self._overdue: Counter[Shape] = Counter()
        self._version = self._current_version()
        self._heard = job.heard
        self._heard_at: float | None = None
        """When `refresh` first saw that record. A core is built before it is told the time."""

    @property
    def patience(self) -> float:
        """Returns the seconds after which a task that has not started is overdue."""
        return 2 * self.turnover.horizon

    @property
    def is_full(self) -> bool:
        return self._used[0] >= WHOLE * (1 - _ROUNDING)

    def time_left(self, now: float) -> float:
        """Returns the seconds to its deadline, which is by its own clock. It errs on the long side."""
        job = self.job
        if job.deadline is None:
            return inf
        latest = job.heard.latest if job.heard else job.ready or job.started or 0
        since = 0 if self._heard_at is None or job.heard is not self._heard else now - self._heard_at
        return max(0, job.deadline - latest - max(0, since))

    def suits(self, pool: str, shape: Shape) -> bool:
        """Returns whether tasks of this pool and shape may run in the job, whatever its load and its time."""
        job = self.job
        is_allowed = pool in ("", job.pool) or (job.is_joined and not job.pool)
        return is_allowed and shape not in self.unfit and self.capacity.demand(shape).at_once > 0

    def may_take(self, asks: TaskClass, now: float) -> bool:
        return (
            self.job.takes_work and asks.seconds <= self.time_left(now) and self.suits(asks.pool, asks.shape)
        )

    def room(self, shape: Shape, backlog: float = 0) -> int:
        """Returns how many more such tasks it can start now by sums, or hold with so many jobfuls of backlog."""
        parts, at_once = self.capacity.demand(shape)
        jobfuls = 1 + backlog + _ROUNDING
        most = int(at_once * jobfuls) - self._counted.get(shape, 0) - self._overdue.get(shape, 0)
        most = _places(parts, self._used, int(WHOLE * jobfuls), most)
        if most and self._overdue:
            used = self._used
            for other, count in self._overdue.items():
                if all(map(le, others := self.capacity.demand(other).parts, parts)):
                    used = [amount + count * part for amount, part in zip(used, others, strict=True)]
            most = _places(parts, used, int(WHOLE * jobfuls), most)
        return most

    def refresh(self, now: float) -> bool:
        """Catches up with the job's nodes and times. Returns whether it may have room for other tasks than before."""
        if self._heard_at is None:
            for held in self._expected:
                held.since = now
        if self._heard_at is None or self.job.heard is not self._heard:
            self._heard, self._heard_at = self.job.heard, now
        if (version := self._current_version()) == self._version:
            return False
        self._version, self.capacity = version, capacity_of(self.job)
        counted, self._counted, self._used = self._counted, Counter(), [0] * len(self._used)
        for shape, count in counted.items():
            self.count(shape, count)
        return True

    def newly_overdue(self, now: float) -> HeldTask | None:
        """Returns an expected task that has had its time, if there is one."""
        if self._expected and abs(now - (held := next(iter(self._expected))).since) > self.patience:
            return held
        return None

    def move(self, held: HeldTask, standing: Standing) -> None:
        """Gives a task another standing. A task comes, leaves and changes its class only while it is aside."""
        shape, before = held.asks.shape, held.standing
        held.standing = standing
        if before == "expected":
            del self._expected[held]
        if standing == "expected":
            self._expected[held] = None
        if change := (standing == "overdue") - (before == "overdue"):
            _add(self._overdue, shape, change)
            if change < 0 and self._overdue.total() <= len(self.reserved):
                self.last_overdue = None
        if change := (standing in ("running", "expected")) - (before in ("running", "expected")):
            self.count(shape, change)

    def count(self, shape: Shape, tasks: int) -> None:
        """Counts so many more tasks in full, or fewer."""
        _add(self._counted, shape, tasks)
        used = self._used
        for resource, part in enumerate(self.capacity.demand(shape).parts):
            if part:
                used[resource] += tasks * part

    def _current_version(self) -> tuple[object, ...]:
        job = self.job
        return job.ready, job.state, job.deadline, job.shrinks_to, len(job.lost), len(job.released)


def _places(parts: Sequence[int], used: Sequence[int], limit: int, most: int) -> int:
    """Returns how often the parts fit between what is used and the limit, up to `most`."""
    for amount, part in zip(used, parts, strict=True):
        if part and (places := (limit - amount) // part) < most:
            most = places
        if most <= 0:
            return 0
    return most


def _add(counts: Counter[Shape], shape: Shape, change: int) -> None:
    if total := counts[shape] + change:
        counts[shape] = total
    else:
        counts.pop(shape, None)
