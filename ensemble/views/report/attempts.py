"""Rebuilds every attempt at every task from the journal. The state keeps only the last one of each."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from ensemble.journal import records
from ensemble.model.cause import Cause
from ensemble.model.shape import Shape
from ensemble.model.states import CANCELED, DONE
from ensemble.model.task import StageSpec
from ensemble.views.allocations import Allocations, JobHistory
from launch_methods.layout import Layout

Result = Literal["done", "running", "checkpointed", "failed", "canceled"]
_RESULTS: dict[str, Result] = {DONE: "done", CANCELED: "canceled"}


@dataclass(slots=True)
class Attempt:
    uid: str
    allocation: JobHistory
    shape: Shape
    layout: Layout
    """What the scheduler set aside for it."""
    started: float
    ended: float
    """When it gave its place back. Its outputs may have been staged later."""
    result: Result = "running"
    cause: Cause | None = None
    observed: Layout | None = None

    @property
    def is_lost(self) -> bool:
        return self.result in ("failed", "canceled")


def span(allocation: JobHistory, now: float) -> tuple[float, float, float]:
    """Returns a job's start, the end of its start-up, and its end; in that order, whatever the clocks have done."""
    end = max(allocation.started, now if allocation.ended is None else allocation.ended)
    ready = end if allocation.ready is None else min(max(allocation.ready, allocation.started), end)
    return allocation.started, ready, end


def attempts(history: Iterable[records.Record], allocations: Allocations, now: float) -> list[Attempt]:
    """Returns all attempts in the order of their starts. Each lies within its allocation."""
    found: list[Attempt] = []
    shapes: dict[str, Shape] = {}
    running: dict[str, Attempt] = {}
    staging: dict[str, Attempt] = {}
    jobs = iter(allocations.all)
    job = None
    ready = end = 0.0

    def note(stages: Iterable[StageSpec | str]) -> None:
        shapes.update((t.uid, t.shape) for stage in stages if not isinstance(stage, str) for t in stage.tasks)

    def close(attempt: Attempt, time: float, result: Result, cause: Cause | None) -> None:
        attempt.ended = min(max(time, attempt.started), attempt.ended)
        attempt.result, attempt.cause = result, cause

    for record in history:
        match record:
            case records.TaskStarted() if job:
                start = min(max(record.time, ready), end)
                running[record.uid] = Attempt(record.uid, job, shapes[record.uid], record.layout, start, end)
                found.append(running[record.uid])
                staging.pop(record.uid, None)
            case records.TaskEnded():
                result = _RESULTS.get(record.state, "failed")
                if attempt := running.pop(record.uid, None) or staging.pop(record.uid, None):
                    close(attempt, record.time, result, record.end.cause)
                    attempt.observed = record.end.observed
            case records.TaskRetried() if attempt := running.pop(record.uid, None):
                saved = record.excused and record.end.cause and record.end.cause.kind == "walltime"
                close(attempt, record.time, "checkpointed" if saved else "failed", record.end.cause)
            case records.OutputsDue() if attempt := running.pop(record.uid, None):
                close(attempt, record.time, "failed" if record.end.cause else "done", record.end.cause)
                staging[record.uid] = attempt
            case records.SessionEnded():
                by_choice = record.cause is None or record.cause.kind in ("canceled", "skipped")
                for attempt in running.values():
                    close(attempt, record.time, "canceled" if by_choice else "failed", record.cause)
                running.clear()
            case records.PilotStarted():
                job = next(jobs)
                _, ready, end = span(job, now)
            case records.PipelineAdded():
                note(record.pipeline.stages)
            case records.StagesRevised():
                note(record.stages)
            case records.TaskRevised():
                shapes[record.task.uid] = record.task.shape
    return found
