"""Groups what has failed, so that all in a group have failed in the same way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest
from typing import Literal, NamedTuple

from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState
from ensemble.model.cause import Cause
from ensemble.model.states import CANCELED, DONE, FAILED
from ensemble.views import summary
from ensemble.views.observer import Observer
from ensemble.views.report.findings import outputs
from ensemble.views.report.findings.outputs import Output
from ensemble.views.spans import AttemptSpan

OUTPUTS_READ = 1000
"""Each takes two reads on a parallel file system."""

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
        line = self.output.error_line if self.output and self.cause.kind == "exit" else ""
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
        # In turns, so that a thousand failures of one kind leave room for the others.
        turns = zip_longest(*(group.failures for group in by_cause if group.kind != "canceled"))
        wanted = (each.span for each in chain.from_iterable(turns) if each and each.span)
        self.outputs = outputs.read(observer, islice(wanted, OUTPUTS_READ))
        order = ("failed", "canceled", "retried", "replaced")
        self.groups = sorted(
            (part for group in by_cause for part in self._by_output(group)),
            key=lambda group: (order.index(group.kind), group.output is None, -len(group.failures)),
        )

    def _by_output(self, group: Group) -> list[Group]:
        """Splits a group of one exit status by what the programs have said. Those not read are a group too."""
        parts: dict[str | None, Group] = {}
        for failure in group.failures:
            output = self.outputs.get(failure.span) if failure.span else None
            gist = output.gist(failure.task) if output and failure.cause.kind == "exit" else None
            if gist not in parts:
                parts[gist] = Group(group.kind, output=output)
            parts[gist].failures.append(failure)
        return list(parts.values())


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
