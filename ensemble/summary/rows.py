"""Packs the parts of a state for the summary and the index, and unpacks them.

What is stored follows the fields of the state's classes, so a new field needs nothing here.
"""

import dataclasses
from collections import Counter, deque
from collections.abc import Callable
from operator import attrgetter
from types import GenericAlias
from typing import Any, NamedTuple, get_args, get_origin

import msgspec
from msgspec import Raw, Struct
from msgspec.msgpack import Decoder
from msgspec.structs import replace

from ensemble.journal.jobs import Job
from ensemble.journal.state import Failure, SessionState
from ensemble.journal.swept import StageTasks, SweepPlace, SweepState
from ensemble.journal.task_state import PipelineState, StageState, TaskState
from ensemble.model.attempt import Attempt
from ensemble.model.task import PipelineSpec, StageSpec, Sweep, TaskSpec
from ensemble.summary import index
from ensemble.summary.census import Run, RunKind, Runs
from ensemble.summary.files import decode
from ensemble.summary.kinds import TaskKind
from ensemble.summary.standing import Standing
from ensemble.summary.tally import Tally
from ensemble.summary.usage import KindUsage, RunTimes, Samples

_VERSION = 2
"""Raise it when something is stored with another meaning, or when the same records come to add up to another state.

A change of the fields in `LAYOUT` is noticed without that.
"""

encode = msgspec.msgpack.Encoder().encode


class PipelineClass(Struct, frozen=True, array_like=True, gc=False):
    """Is the same for the pipelines that are `Alike`."""

    digest: bytes
    has_unfinished: bool
    has_paused: bool


class Totals(Struct):
    """Holds what a summary knows of all pipelines and tasks together."""

    classes: Tally[PipelineClass] = msgspec.field(default_factory=Tally)
    """By pipeline."""
    stage_names: dict[str, list[str]] = {}
    """The first few names that have each `stage_name`."""
    runs: Runs = {}
    run_times: dict[TaskKind, RunTimes] = {}
    usage: dict[TaskKind, KindUsage] = {}


class StageRow(NamedTuple):
    stage: StageState
    first: int
    """The index of its first task. Those of the others follow."""
    tally: Tally[Standing]


def _readable(kind: Any) -> Any:
    """Returns the type as which msgspec reads a field of this type."""
    if get_origin(kind) is Counter:
        return GenericAlias(dict, (*get_args(kind), int))
    return GenericAlias(list, get_args(kind)) if get_origin(kind) is deque else kind


class _Fields:
    """Lists the fields of a class that are stored: all but its links to other parts of the state."""

    def __init__(self, kind: type, *links: str) -> None:
        fields = [field for field in dataclasses.fields(kind) if field.name not in links]
        self.names = tuple(field.name for field in fields)
        self.type: Any = GenericAlias(tuple, tuple(_readable(field.type) for field in fields))
        self.values = attrgetter(*self.names)

    def by_name(self, values: tuple[Any, ...]) -> dict[str, Any]:
        return dict(zip(self.names, values, strict=True))


_TASK = _Fields(TaskState, "spec", "stage", "index")
_STAGE = _Fields(StageState, "spec", "pipeline", "tasks")
_PIPELINE = _Fields(PipelineState, "spec", "stages")
_SESSION = _Fields(
    SessionState, "pipelines", "tasks", "replaced", "on_change", "packs_copies", "_listed_in_order", "_shapes"
)

_TASK_ROW: Decoder[Any] = Decoder(GenericAlias(tuple, (int, int, TaskSpec, _TASK.type)))
_SWEEP_ROW = GenericAlias(tuple, (Sweep, int, TaskSpec, _TASK.type))
_STAGE_ROW = GenericAlias(
    tuple, (StageSpec, int, Tally[Standing], _STAGE.type, GenericAlias(list, (_SWEEP_ROW,)))
)
_PIPELINE_ROW: Decoder[Any] = Decoder(
    GenericAlias(tuple, (PipelineSpec, _PIPELINE.type, GenericAlias(list, (_STAGE_ROW,))))
)
_PIPELINE_SPEC = Decoder(tuple[PipelineSpec, Raw, Raw])
_HEAD: Decoder[Any] = Decoder(GenericAlias(tuple, (float, int, _SESSION.type)))
_TOTALS = Decoder(Totals)

_DERIVED = (
    *(PipelineState, StageState, TaskState, Attempt, Job, Failure, SweepPlace),
    *(Totals, PipelineClass, Standing, TaskKind, Run, RunKind, RunTimes, Samples, KindUsage),
)
"""The stored classes that no record has. Those of the records stay readable for as long as the journal does."""
LAYOUT = repr(
    [
        _VERSION,
        index.TASKS_PER_PAGE,
        index.PIPELINES_PER_PAGE,
        _SESSION.names,
        *(each.__match_args__ for each in _DERIVED),
    ]
)


def pack_task(task: TaskState, pipeline: int, first_of_stage: int) -> bytes:
    return encode((pipeline, first_of_stage, task.spec, _TASK.values(task)))


def unpack_task(row: Raw) -> tuple[int, int, TaskSpec, tuple[Any, ...]]:
    """Returns its pipeline's number, its stage's `first`, its spec, and the fields of `TaskState` after `index`."""
    return decode(row, _TASK_ROW)  # type: ignore[no-any-return]


def pack_pipeline(pipeline: PipelineState, stages: list[StageRow]) -> bytes:
    packed = [
        (
            replace(stage.spec, tasks=()),
            first,
            tally,
            _STAGE.values(stage),
            [(each.sweep, each.start, each.rest.spec, _TASK.values(each.rest)) for each in stage.sweeps],
        )
        for stage, first, tally in stages
    ]
    return encode((replace(pipeline.spec, stages=()), _PIPELINE.values(pipeline), packed))


def unpack_pipeline(
    row: Raw, load: Callable[[StageTasks, int], TaskState]
) -> tuple[PipelineState, list[StageRow]]:
    """Returns a pipeline with its stages, which have no tasks yet. Their specs have none either."""
    spec, values, packed = decode(row, _PIPELINE_ROW)
    pipeline = PipelineState(spec, **_PIPELINE.by_name(values))
    stages = []
    for spec, first, tally, values, sweeps in packed:
        stage = StageState(spec, pipeline, **_STAGE.by_name(values))
        if sweeps:
            stage.tasks = StageTasks(first, len(tally), load)
            for sweep, start, rest, progress in sweeps:
                stage.tasks.sweeps.append(SweepState(sweep, start, TaskState(rest, stage, -1, *progress)))
        stages.append(StageRow(stage, first, tally))
    pipeline.stages = [each.stage for each in stages]
    return pipeline, stages


def pipeline_name(row: Raw) -> str:
    spec = decode(row, _PIPELINE_SPEC)[0]
    return spec.name or spec.uid


def pack_head(state: SessionState, latest: float, pipelines: int) -> Raw:
    values = [list(value) if isinstance(value, deque) else value for value in _SESSION.values(state)]
    return Raw(encode((latest, pipelines, values)))


def unpack_head(head: Raw, state: SessionState) -> tuple[float, int]:
    """Fills a new state. Returns the time of the last record, and the number of pipelines."""
    latest, pipelines, values = decode(head, _HEAD)
    for name, value in _SESSION.by_name(values).items():
        if isinstance(empty := getattr(state, name), Counter):
            empty.update(value)
        elif isinstance(empty, deque):
            empty.extend(value)
        else:
            setattr(state, name, value)
    return latest, pipelines


def unpack_totals(totals: Raw) -> Totals:
    return decode(totals, _TOTALS)
