"""Holds the rules for which tasks are skipped because of how others have ended.

A task comes after the stage before its own, and after the groups that its `after` names. A failure or a cancel among
those skips it, as `on_failure` says. With `at_least`, the members of its groups are counted instead, also where
they are in the stage before.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ensemble.journal.task_state import StageState, TaskState
from ensemble.model.graph import Groups, members_of
from ensemble.model.states import CANCELED, DONE, FAILED, State


def blocks(state: State, is_fatal: bool, on_failure: str) -> bool:
    """Returns whether what comes after a task in this state is skipped."""
    return state == FAILED and is_fatal if on_failure == "continue" else state in (FAILED, CANCELED)


def has_failed_fatally(task: TaskState) -> bool:
    return task.spec.fatal and task.state == FAILED


def failures_in(stage: StageState, on_failure: str) -> list[TaskState]:
    """Returns the stage's tasks that have ended so that what comes after them is skipped."""
    return stage.undone_where(lambda task: blocks(task.state, task.spec.fatal, on_failure))


def spared(stage: StageState, failures: Collection[TaskState], groups: Groups) -> set[TaskState]:
    """Returns the stage's tasks that count all these failures of the stage before, and so are not skipped for them."""
    counts = (task.spec.at_least is not None for task in (*stage.in_memory, *(s.rest for s in stage.sweeps)))
    counting = [task for task in stage.tasks if task.spec.at_least is not None] if any(counts) else []
    if not counting or any(map(has_failed_fatally, failures)):
        return set()
    uids = {task.spec.uid for task in failures}
    named = {dependency.group for task in counting for dependency in task.spec.after}
    failed_in = {name: uids.intersection(members_of(name, groups)) for name in named}
    return {
        task
        for task in counting
        if _distinct([failed_in[dependency.group] for dependency in task.spec.after]) == len(uids)
    }


def stops_pipeline(stage: StageState, failures: Collection[TaskState], groups: Groups) -> bool:
    """Returns whether all later stages are skipped for these failures in `stage`."""
    if not failures:
        return False
    stages = stage.pipeline.stages
    return stage is stages[-1] or not spared(stages[stages.index(stage) + 1], failures, groups)


@dataclass(eq=False, slots=True)
class GroupOutcome:
    """Adds up how the members of one group have ended."""

    unfinished: int = 0
    done: set[str] = field(default_factory=set)
    failure: TaskState | None = None
    """The first member that `blocks`."""
    fatal_failure: TaskState | None = None

    def add(self, member: TaskState, state: State, on_failure: str) -> bool:
        """Counts a member that ends in `state`. Returns whether it has become one of the two failures."""
        if state == DONE:
            self.done.add(member.spec.uid)
        elif self.fatal_failure is None and has_failed_fatally(member):
            self.failure, self.fatal_failure = self.failure or member, member
            return True
        elif self.failure is None and blocks(state, member.spec.fatal, on_failure):
            self.failure = member
            return True
        return False


class TooFew(NamedTuple):
    """Fewer of the tasks that one comes after are done than its `at_least`."""

    done: int


def reason_to_skip(task: TaskState, outcomes: Sequence[GroupOutcome]) -> TaskState | TooFew | None:
    """Returns what skips a task whose groups have these outcomes, if anything does so far."""
    at_least = task.spec.at_least
    for outcome in outcomes:
        if failure := outcome.failure if at_least is None else outcome.fatal_failure:
            return failure
    if at_least is None or any(outcome.unfinished for outcome in outcomes):
        return None
    done = _distinct([outcome.done for outcome in outcomes])
    return TooFew(done) if done < at_least else None


def _distinct(sets: Sequence[set[str]]) -> int:
    """Returns the size of the union, without a walk over the largest set, which many tasks may share."""
    largest = max(sets, key=len, default=set())
    return len(largest) + len({uid for each in sets if each is not largest for uid in each - largest})
