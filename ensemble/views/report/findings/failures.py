"""Groups what has failed, so that all in a group have failed in the same way."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState
from ensemble.model.cause import Cause
from ensemble.model.states import CANCELED, DONE, FAILED
from ensemble.session import replaced
from ensemble.views import outputs, summary
from ensemble.views.observer import Observer
from ensemble.views.outputs import Output
from ensemble.views.spans import AttemptSpan

OUTPUTS_READ = 1000

Kind = Literal["failed", "canceled", "retried", "replaced"]
"""How a task has ended; or for an attempt, that another has followed it, or that an edit has."""
Outcome = Literal["recovered", "failed", "canceled", "unfinished", "removed"]


class Failure(NamedTuple):
    task: TaskState
    cause: Cause
    span: AttemptSpan | None
    """None if the cause is not that of an attempt."""


@dataclass
class Group:
    kind: Kind
    failures: list[Failure] = field(default_factory=list)
    output: Output | None = None
    """That of the first, if it has been read."""

    @property
    def tasks(self) -> list[TaskState]:
        return list(dict.fromkeys(each.task for each in self.failures))

    @property
    def cause(self) -> Cause:
        """Returns the first one's cause, with its rank and its node only if all have those."""
        first = self.failures[0].cause
        rank = first.rank if all(each.cause.rank == first.rank for each in self.failures) else None
        node = first.node if all(each.cause.node == first.node for each in self.failures) else None
        return Cause(first.kind, first.message, rank, node, first.details, first.log)

    @property
    def has_one_message(self) -> bool:
        return len({each.cause.message for each in self.failures}) == 1

    @property
    def error_line(self) -> str:
        """Returns what the first has printed of its error, where the cause is only an exit status."""
        line = self.output.error_line if self.output and outputs.is_only_a_status(self.cause) else ""
        return "" if line in self.cause.message else line

    def outcomes(self, state: SessionState) -> dict[Outcome, list[TaskState]]:
        """Returns what has become of its tasks since."""
        names: dict[str, Outcome] = {DONE: "recovered", FAILED: "failed", CANCELED: "canceled"}
        found: dict[Outcome, list[TaskState]] = {}
        for task in self.tasks:
            now = state.tasks.get(task.spec.uid)
            found.setdefault(names.get(now.state, "unfinished") if now else "removed", []).append(now or task)
        return {outcome: list(dict.fromkeys(tasks)) for outcome, tasks in found.items()}


class Failures:
    def __init__(self, observer: Observer, attempts: Sequence[AttemptSpan]) -> None:
        by_cause = [*_final(observer.state, attempts), *_earlier(observer.state, attempts)]
        spans = (
            [each.span for each in group.failures if each.span]
            for group in by_cause
            if group.kind != "canceled"
        )
        self.outputs = dict(_read(observer, outputs.sample(spans, OUTPUTS_READ)))
        order = ("failed", "canceled", "retried", "replaced")
        self.groups = sorted(
            (
                Group(group.kind, *part)
                for group in by_cause
                for part in outputs.split(group.failures, self._facts)
            ),
            key=lambda group: (order.index(group.kind), group.output is None, -len(group.failures)),
        )

    def _facts(self, failure: Failure) -> tuple[TaskState, Cause, Output | None]:
        return failure.task, failure.cause, self.outputs.get(failure.span) if failure.span else None


def _read(observer: Observer, attempts: Iterable[AttemptSpan]) -> Iterator[tuple[AttemptSpan, Output]]:
    session, state = observer.session, observer.state
    moved = {each.task: each for each in state.replaced if each.number <= state.moved_aside_count}
    for span in attempts:
        result = moved.get(span.task)
        place = partial(replaced.place_of, session, result) if result else str
        yield span, outputs.read(session, span.task, span.attempt, place)


def _final(state: SessionState, attempts: Sequence[AttemptSpan]) -> Iterator[Group]:
    last = {span.task: span for span in attempts if span.task.cause}
    for tasks in summary.alike(state):
        group = Group("failed" if tasks[0].state == FAILED else "canceled")
        for task in tasks:
            assert task.cause is not None, "they are grouped by it"
            span = last.get(task)
            is_its_own = span is not None and span.attempt.end.cause == task.cause
            group.failures.append(Failure(task, task.cause, span if is_its_own else None))
        yield group


def _earlier(state: SessionState, attempts: Sequence[AttemptSpan]) -> list[Group]:
    """Returns the groups of lost attempts that their tasks no longer show."""
    groups: dict[tuple[object, ...], Group] = {}
    for span in attempts:
        task, end = span.task, span.attempt.end
        if not (end.cause and span.is_lost):
            continue
        is_last = span.attempt.number == task.attempts and end.cause == task.cause
        if is_last and state.tasks.get(task.spec.uid) is task:
            continue
        kind: Kind = "replaced" if is_last else "retried"
        key = kind, summary.gist(task, end.cause), end.exit_code
        groups.setdefault(key, Group(kind)).failures.append(Failure(task, end.cause, span))
    return list(groups.values())
