"""Holds back the tasks that have `after`, and releases or skips them as the tasks that they come after end."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from ensemble.journal import skipping
from ensemble.journal.members import WholeSweep, objects_of, parts_of, sweep_of, sweep_with
from ensemble.journal.skipping import GroupOutcome, TooFew
from ensemble.journal.state import SessionState
from ensemble.journal.swept import SweepState
from ensemble.journal.task_state import StageState, TaskState
from ensemble.model.cause import WITHDRAWN, Cause
from ensemble.model.states import DONE, FAILED, PENDING, WAITING
from ensemble.text import count


@dataclass(eq=False, slots=True)
class _Group(GroupOutcome):
    number: int = 0
    """How many groups had been counted before it."""
    dependents: list[TaskState] = field(default_factory=list)
    """The tasks that have waited for it."""


class Dependents:
    """Counts, for the pending tasks of open stages, what they still wait for. It is built from the state alone.

    A group is counted once, when the first task that names it is held, so N producers and M consumers cost N + M.
    """

    def __init__(self, state: SessionState, on_failure: str) -> None:
        self._state, self._on_failure = state, on_failure
        self.held: dict[TaskState, int] = {}
        """For each task that is held back, how many of its groups have not ended."""
        self._stand_ins: dict[TaskState, SweepState] = {}
        """Those of the held tasks that are in no stage, and stand for all pending copies of a sweep."""
        self.decided: deque[tuple[TaskState | SweepState, Cause | None]] = deque()
        """The tasks to release, or to skip for a cause. One may have been canceled since. A sweep has no cause."""
        self._groups: dict[str, _Group] = {}
        self._groups_of: dict[str, list[_Group]] = {}
        """By the uid of a member."""
        self._groups_around: dict[SweepState | None, list[_Group]] = {}
        """By a sweep whose copies are all members. Those are not in `_groups_of` for these groups."""
        self._cut_off: set[str] = set()
        """The groups with a member that is yet to go on, in a later job."""
        self._first_failures: dict[TaskState, TaskState] = {}
        """For a task that was skipped here, the one with which the skipping began."""
        for pipeline in state.pipelines.values():
            if pipeline.opened and not pipeline.spec.services:
                self.hold(pipeline.stages[pipeline.opened - 1])

    def hold(self, stage: StageState) -> None:
        """Takes in the tasks that are still pending in a stage that has opened."""
        for task in self._pending_in(stage):
            awaited = [group for group in self._groups_before(task) if group.unfinished]
            for group in awaited:
                group.dependents.append(task)
            self.held[task] = len(awaited)
            self._decide(task)

    def _pending_in(self, stage: StageState) -> Iterator[TaskState]:
        """Yields, in order, the stage's pending tasks, with a stand-in for the copies of a sweep that are alike."""
        if isinstance(tasks := stage.tasks, list):
            yield from [task for task in tasks if task.state == PENDING]
            return
        for part in tasks.parts():
            if isinstance(part, TaskState):
                yield from [part] if part.state == PENDING else ()
            elif part.rest.state == PENDING and self._go_together(part):
                self._stand_ins[stand_in := TaskState(part.sweep.copy(0), stage, -1)] = part
                yield stand_in
            else:
                yield from _pending_copies(part)

    def _go_together(self, sweep: SweepState) -> bool:
        """Returns whether one record can release a sweep's pending copies, without naming each."""
        spec = sweep.rest.spec
        self._groups_before(sweep.rest)
        if self._state.pools or any(each.group in self._cut_off for each in spec.after):
            return False
        others = (task.spec for task in objects_of(sweep) if task.state == PENDING)
        return all((other.after, other.at_least) == (spec.after, spec.at_least) for other in others)

    def task_ended(self, task: TaskState) -> None:
        self.held.pop(task, None)
        groups = self._groups_of.get(task.spec.uid, [])
        if self._groups_around and (around := self._groups_around.get(sweep_of(task))):
            groups = sorted(groups + around, key=attrgetter("number"))
        for group in groups:
            group.unfinished -= 1
            is_new_failure = group.add(task, task.state, self._on_failure)
            if is_new_failure or not group.unfinished:
                for dependent in group.dependents:
                    if dependent in self.held:
                        self.held[dependent] -= not group.unfinished
                        if is_new_failure or not self.held[dependent]:
                            self._decide(dependent)

    @property
    def in_use(self) -> bool:
        """Returns False as long as `task_ended` has nothing to do."""
        return bool(self._groups)

    def ahead_of_their_turn(self, released: Iterable[TaskState]) -> tuple[str, ...]:
        """Returns the uids of those that come after a task which was cut off, as a submitted one can."""
        if not self._cut_off:
            return ()
        return tuple(
            task.spec.uid for task in released if any(each.group in self._cut_off for each in task.spec.after)
        )

    def has_counted(self, uids: Iterable[str]) -> bool:
        """Returns whether the counts are out of date if these tasks are added, replaced or removed."""
        return any(
            uid in self._groups_of or sweep_with(uid, self._state) in self._groups_around for uid in uids
        )

    def _decide(self, task: TaskState) -> None:
        reason = skipping.reason_to_skip(task, self._groups_before(task))
        if reason is not None or not self.held[task]:
            del self.held[task]
            sweep = self._stand_ins.pop(task, None)
            if reason is None:
                self.decided.append((sweep or task, None))
            else:
                skipped = _pending_copies(sweep) if sweep else [task]
                self.decided += ((each, self._cause(each, reason)) for each in skipped)

    def _cause(self, task: TaskState, reason: TaskState | TooFew) -> Cause:
        if isinstance(reason, TooFew):
            return Cause(
                "skipped",
                f"after_at_least asks for {count(task.spec.at_least or 0, 'task')}, and of those that it comes "
                f"after {reason.done:,} {'is' if reason.done == 1 else 'are'} done",
            )
        if reason.cause == WITHDRAWN:  # The script wants neither result, so neither is missing.
            return WITHDRAWN
        first = self._first_failures[task] = self._first_failures.get(reason, reason)
        since = "" if first is reason else f" since {first.path} {how_it_ended(first)}"
        return Cause("skipped", f"it comes after {reason.path}, which {how_it_ended(reason)}{since}")

    def _groups_before(self, task: TaskState) -> list[_Group]:
        names = dict.fromkeys(dependency.group for dependency in task.spec.after)
        return [self._groups.get(name) or self._count(name) for name in names]

    def _count(self, name: str) -> _Group:
        group = self._groups[name] = _Group(number=len(self._groups))
        for part in parts_of(name, self._state):
            others = self._count_one(part, group) if isinstance(part, str) else self._count_sweep(part, group)
            for member in others:
                if member.cut_off:
                    self._cut_off.add(name)
                if member.ended is None:
                    group.unfinished += 1
                else:
                    group.add(member, member.state, self._on_failure)
        return group

    def _count_sweep(self, whole: WholeSweep, group: _Group) -> list[TaskState]:
        """Counts the copies that have no object, and returns the others."""
        self._groups_around.setdefault(whole.sweep, []).append(group)
        group.done.update(whole.packed_uids())
        group.unfinished += whole.sweep.rest.copies
        return objects_of(whole.sweep)

    def _count_one(self, uid: str, group: _Group) -> list[TaskState]:
        """Does as `_count_sweep`, for one member."""
        self._groups_of.setdefault(uid, []).append(group)
        if (state := self._state.state_of_copy(uid)) == DONE:
            group.done.add(uid)
        elif state in (PENDING, WAITING):
            group.unfinished += 1
        elif member := self._state.tasks.get(uid):
            return [member]
        return []


def _pending_copies(sweep: SweepState) -> list[TaskState]:
    if sweep.rest.state == PENDING:
        sweep.rest.stage.make_rest(sweep)
    return [task for task in objects_of(sweep) if task.state == PENDING]


def how_it_ended(task: TaskState) -> str:
    if task.state == FAILED:
        return "failed"
    return "was skipped" if task.cause and task.cause.kind == "skipped" else "was canceled"
