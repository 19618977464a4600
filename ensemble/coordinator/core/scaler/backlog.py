"""Counts the unfinished tasks by kind and by how they stand, so that scaling need not look at single tasks."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import log
from typing import Literal, cast

from ensemble.coordinator.core.assignment import Assignment
from ensemble.coordinator.core.ready_tasks import class_of
from ensemble.journal import records
from ensemble.journal.records import Record
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState
from ensemble.model.shape import Shape
from ensemble.model.states import PENDING, RUNNING
from ensemble.model.task import RunningLimit

Standing = Literal["pending", "soon", "free", "held", "running", "ending"]
"""A waiting task is `free` or `held` by a job. By the forecast, a pending one is ready `soon`, or one is `ending`."""

_DURATION_STEP = log(1.1)
_Key = tuple[Shape, str, int, RunningLimit | None, bool]


@dataclass(eq=False, slots=True)
class Kind:
    """Describes tasks that need the same of a job."""

    key: _Key
    shape: Shape
    pool: str
    limit: RunningLimit | None
    is_colocated: bool
    """Whether they may be bound to the nodes of other tasks, so that a further job need not help them."""
    example: TaskState
    seconds: int = 0
    """The time that a job must have left for the longest of them. It is 0 where that is not known."""
    tallies: dict[tuple[Standing, int], "_Tally"] = field(default_factory=dict)
    """By standing, and by the job if they run."""

    def count(self, *standings: Standing) -> int:
        return sum(tally.count for tally in self.tallies.values() if tally.standing in standings)


@dataclass(eq=False, slots=True)
class _Tally:
    kind: Kind
    standing: Standing
    job: int
    count: int = 0


Work = Counter[Kind]


class Backlog:
    """Follows the records to keep its counts."""

    def __init__(self, state: SessionState, assignment: Assignment) -> None:
        self._state, self._assignment = state, assignment
        self._kinds: dict[_Key, Kind] = {}
        self._tallies: dict[str, _Tally] = {}
        """By uid."""
        self._foreseen: dict[str, None] = {}
        self._may_have_removed = False
        self._update(state.tasks)

    def __len__(self) -> int:
        return len(self._tallies)

    @property
    def kinds(self) -> list[Kind]:
        return list(self._kinds.values())

    def kind_of(self, task: TaskState) -> Kind | None:
        tally = self._tallies.get(task.spec.uid)
        return tally.kind if tally else None

    def tasks(self) -> Iterator[TaskState]:
        return (self._state.tasks[uid] for uid in self._tallies)

    def note(self, record: Record) -> None:
        match record:
            case records.TaskEnded():
                self._remove(record.uid)
            case records.TaskStarted() | records.TaskRetried():
                self._update((record.uid,))
            case records.TasksAssigned() | records.TasksReturned() | records.TasksReleased():
                self._update(record.uids)
            case records.TaskRevised():
                self._update((record.task.uid,))
            case records.StageOpened():
                pipeline = self._state.pipelines[record.pipeline]
                self._update(task.spec.uid for task in pipeline.stages[pipeline.opened - 1].tasks)
            case records.PipelineAdded():
                self._update(task.uid for stage in record.pipeline.stages for task in stage.tasks)
            case records.StagesRevised():
                new = (stage for stage in record.stages if not isinstance(stage, str))
                self._update(task.uid for stage in new for task in stage.tasks)
                self._may_have_removed = True
            case records.WorkflowRevised() | records.SessionResumed() | records.SessionEnded():
                self._update([*self._tallies, *self._state.tasks])

    def settle(self) -> None:
        """Forgets the tasks that a script has taken out. This has to follow the last `note` of a step."""
        if self._may_have_removed and len(self._tallies) > self._state.unfinished:
            self._update([uid for uid in self._tallies if uid not in self._state.tasks])
        self._may_have_removed = False

    def foresee(self, tasks: Iterable[TaskState]) -> None:
        """Has these tasks count as `soon` or `ending`, in place of those that did so far."""
        uids = dict.fromkeys(task.spec.uid for task in tasks)
        self._update([uid for uid in self._foreseen if uid not in uids])
        new = [uid for uid in uids if self._tallies[uid].standing not in ("soon", "ending")]
        self._update(new, is_foreseen=True)
        self._foreseen = uids

    def work(self, *standings: Standing, beside: tuple[Standing, ...] = ()) -> Work:
        """Returns the tasks that stand so, as far as `max_running` lets them run at once, `beside` those others."""
        found, used = Work(), Counter[RunningLimit]()
        kinds = self.kinds
        if limited := [kind for kind in kinds if kind.limit]:
            # Of the kinds under one limit, those whose turn it is come first.
            let_through = {(each.pool, each.shape) for each in self._assignment.ready_classes()}
            kinds.sort(key=lambda kind: (kind.pool, kind.shape) not in let_through)
        for kind in limited:
            used[cast(RunningLimit, kind.limit)] += kind.count(*beside)
        for standing in standings:
            for kind in kinds:
                number = kind.count(standing)
                if kind.limit:
                    number = max(0, min(number, kind.limit.most - used[kind.limit]))
                    used[kind.limit] += number
                if number:
                    found[kind] += number
        return found

    def by_job(self, standing: Standing) -> dict[int, Work]:
        found: dict[int, Work] = {}
        for kind in self._kinds.values():
            for tally in kind.tallies.values():
                if tally.standing == standing:
                    found.setdefault(tally.job, Work())[kind] = tally.count
        return found

    def _update(self, uids: Iterable[str], is_foreseen: bool = False) -> None:
        tasks = self._state.tasks
        for uid in uids:
            task = tasks.get(uid)
            if task is None or task.ended is not None:
                self._remove(uid)
                continue
            standing: Standing
            if task.state == RUNNING:
                standing, job = "ending" if is_foreseen else "running", task.holder
            elif task.state == PENDING:
                standing, job = "soon" if is_foreseen else "pending", 0
            else:
                standing, job = "held" if task.holder else "free", task.holder
            kind = self._kind_for(task)
            if (tally := kind.tallies.get((standing, job))) is None:
                tally = kind.tallies[standing, job] = _Tally(kind, standing, job)
            tally.count += 1  # First, so that the kind outlasts the removal.
            self._remove(uid)
            self._tallies[uid] = tally

    def _remove(self, uid: str) -> None:
        if (tally := self._tallies.pop(uid, None)) is None:
            return
        tally.count -= 1
        if not tally.count:
            del tally.kind.tallies[tally.standing, tally.job]
            if not tally.kind.tallies:
                del self._kinds[tally.kind.key]

    def _kind_for(self, task: TaskState) -> Kind:
        spec, (pool, shape, seconds) = task.spec, class_of(task)
        # Durations within a tenth of each other are one kind, or each task of a sweep could be its own.
        step = 1 + int(log(1 + seconds) / _DURATION_STEP) if seconds else 0
        key = shape, pool, step, spec.limit, bool(spec.colocate)
        if (kind := self._kinds.get(key)) is None:
            kind = self._kinds[key] = Kind(key, shape, pool, spec.limit, bool(spec.colocate), task)
        if seconds >= kind.seconds:
            kind.seconds, kind.example = seconds, task
        return kind
