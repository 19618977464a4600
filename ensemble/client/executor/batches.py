"""Turns the calls that wait in the script into pipelines, in which calls that are alike form one sweep."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby

from msgspec.structs import replace

from ensemble.model.sweep import mark
from ensemble.model.task import PipelineSpec, PythonCall, StageSpec, Sweep, SweptTasks, TaskSpec


@dataclass(frozen=True, slots=True)
class CallKind:
    """Holds all of a call but its arguments."""

    label: str
    """The name under which it shows."""
    template: TaskSpec
    call: PythonCall


Unsent = Mapping[str, tuple[int, CallKind, str]]
"""By uid, the number, the kind and the packed arguments of calls, in the order of their numbers."""


def uid_of(number: int) -> str:
    return f"call.{number:06d}"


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
        return replace(kind.template, uid=uid_of(first), call=replace(kind.call, arguments=text))

    if len(arguments) == 1:
        return Sweep(model(arguments[0]))
    return Sweep(model(mark(0)), ((tuple(arguments),),))
