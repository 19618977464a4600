"""Turns the calls that wait in the script into pipelines, in which calls that are alike form one sweep."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby

from msgspec.structs import replace

from ensemble.client.executor.futures import Upstream
from ensemble.model.sweep import mark
from ensemble.model.task import PipelineSpec, PythonCall, StageSpec, Sweep, SweptTasks, TaskSpec

CALL_PREFIX = "call."


@dataclass(frozen=True, slots=True)
class CallKind:
    """Holds all of a call but its arguments, or all of a submitted `Task` but those of its function."""

    label: str
    """The name under which it shows."""
    template: TaskSpec
    call: PythonCall | None = None
    """None for a program."""
    awaited: tuple[Upstream, ...] = ()
    groups: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The futures that it comes after, and the groups that they form in its template's `after`."""
    uid: str = ""
    """That of a `Task`. Calls are numbered."""


Unsent = Mapping[str, tuple[int, CallKind, str]]
"""By uid, the number, the kind and the packed arguments of calls, in the order of their numbers."""


def uid_of(number: int) -> str:
    return f"{CALL_PREFIX}{number:06d}"


def groups(unsent: Unsent) -> dict[str, tuple[str, ...]]:
    """Returns the groups that these calls come after."""
    return {name: uids for _, kind, _ in unsent.values() if kind.groups for name, uids in kind.groups.items()}


def pipelines(unsent: Unsent, numbers: Iterator[int]) -> tuple[PipelineSpec, ...]:
    """Returns a pipeline for each run of calls with one label. They take their numbers from `numbers`."""
    found = []
    for label, runs in groupby(_runs(unsent), key=lambda run: run[1].label):
        number, tasks = next(numbers), SweptTasks(tuple(_sweep(*run) for run in runs))
        found.append(PipelineSpec(f"batch.{number:04d}", (StageSpec(f"calls.{number:04d}", tasks, label),)))
    return tuple(found)


def _runs(unsent: Unsent) -> list[tuple[int, CallKind, list[str]]]:
    """Returns the first number, the kind and the arguments of each run of consecutive calls of one kind."""
    runs: list[tuple[int, CallKind, list[str]]] = []
    column: list[str] = []
    next_number, last_kind = 0, None
    for number, kind, arguments in unsent.values():
        if number != next_number or kind is not last_kind:
            runs.append((number, kind, column := []))
        column.append(arguments)
        next_number, last_kind = number + 1, kind
    return runs


def _sweep(first: int, kind: CallKind, arguments: list[str]) -> Sweep:
    def model(text: str) -> TaskSpec:
        call = kind.call and replace(kind.call, arguments=text)
        return replace(kind.template, uid=kind.uid or uid_of(first), call=call)

    if len(arguments) == 1:
        return Sweep(model(arguments[0]))
    return Sweep(model(mark(0)), ((tuple(arguments),),))
