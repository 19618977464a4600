"""Brings a partial state's tallies and totals up to date with what it has loaded, and answers a census from them."""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from hashlib import blake2b

from ensemble.journal.state import SessionState
from ensemble.journal.swept import StageTasks
from ensemble.journal.task_state import PipelineState, StageState, TaskState
from ensemble.model.states import DONE
from ensemble.summary import rows
from ensemble.summary.census import Alike, Census, Runs, lay_out, note_runs
from ensemble.summary.files import Unusable
from ensemble.summary.kinds import MOST_STAGE_NAMES, TaskKind, kind_of, stage_name
from ensemble.summary.partial import PartialState
from ensemble.summary.rows import PipelineClass, StageRow
from ensemble.summary.standing import Standing, standing_of
from ensemble.summary.tally import Tally
from ensemble.summary.usage import KindUsage, RunTimes, UsageMeter

_packed_standing = lru_cache(maxsize=4096)(rows.encode)


def bring_up_to_date(state: PartialState) -> None:
    """Notes the present standing of each loaded task, and the present class of each loaded pipeline."""
    totals = state.totals
    meter = UsageMeter(totals.usage, state.jobs)
    for kind, runs in list(totals.runs.items()):
        for task_index in runs.keys() & state.loaded_tasks.keys():
            del runs[task_index]
        if not runs:
            del totals.runs[kind]
    for number, pipeline in state.loaded_pipelines.items():
        for position, stage in enumerate(pipeline.stages):
            if stage.tasks:
                _note_tasks(state, state.stage_rows[stage], stage_name(stage, position), meter)
                note_runs(totals.runs, stage, number, position)
        totals.classes.put(number, _class_of(state, pipeline))


def _note_tasks(state: PartialState, row: StageRow, name: str, meter: UsageMeter) -> None:
    stage, first, tally = row
    is_new, is_service, run_times = not tally, stage.pipeline.spec.services, state.totals.run_times
    if is_new and isinstance(stage.tasks, StageTasks):
        lay_out(tally, stage.tasks, state.latest)
    for task in state.to_store(stage):
        position, standing = task.index - first, standing_of(task, state.latest)
        before = None if is_new or tally.is_in_block(position) else tally[position]
        if standing == before:
            continue
        tally.put(position, standing)
        was_done = before is not None and before.state == DONE
        if is_service or was_done == (task.state == DONE):
            continue
        if was_done:
            raise Unusable("a task is no longer done, and the sums cannot give it back")
        if (seconds := task.run_seconds) is not None:
            kind = kind_of(task, name)
            (run_times.get(kind) or run_times.setdefault(kind, RunTimes())).add(seconds)
            meter.add(task, kind, seconds)
    tally.set_blocks([standing_of(each.rest, 0) for each in stage.sweeps])


def _class_of(state: PartialState, pipeline: PipelineState) -> PipelineClass:
    stages, has_paused = [], False
    for position, stage in enumerate(pipeline.stages):
        standings = []
        for standing, size in state.stage_rows[stage].tally.counted():
            standings.append((_packed_standing(standing), size))
            has_paused |= standing.may_pause
        standings.sort()
        stages.append((_label(state, stage, position), stage.spec.callback, stage.called_back, standings))
    progress = pipeline.opened, pipeline.suspended, pipeline.held, pipeline.ended, pipeline.cause is None
    packed = rows.encode((pipeline.spec.services, progress, stages))
    has_unfinished = any(stage.unfinished for stage in pipeline.stages)
    return PipelineClass(blake2b(packed, digest_size=12).digest(), has_unfinished, has_paused)


def _label(state: PartialState, stage: StageState, position: int) -> tuple[str, str | None]:
    """Returns what of a stage's name sets its pipeline apart. Beyond a few, names that differ in digits do not."""
    general = stage_name(stage, position)
    names = state.totals.stage_names.setdefault(general, [])
    if stage.spec.name not in names:
        if len(names) > MOST_STAGE_NAMES:
            return general, None
        names.append(stage.spec.name)
    return general, stage.spec.name


class PartialCensus(Census):
    """Answers from a summary's totals, and loads only the examples that it is asked for."""

    def __init__(self, state: PartialState) -> None:
        super().__init__(state)
        bring_up_to_date(state)
        self._partial, self._totals = state, state.totals

    @cached_property
    def alike(self) -> list[Alike]:
        classes = self._totals.classes.classes()
        return [Alike(self.pipeline(first), first, size, slot) for slot, size, first in classes]

    def slot_of(self, number: int) -> int:
        return self._totals.classes.slot_at(number)

    def members(self, alike: Alike) -> Iterator[int]:
        return self._totals.classes.members(alike.slot)

    def pipeline(self, number: int) -> PipelineState:
        return self._partial.pipeline_at(number)

    def pipeline_names(self) -> Iterator[str]:
        state = self._partial
        for number in range(state.pipelines_made):
            loaded = state.loaded_pipelines.get(number)
            yield loaded.name if loaded else rows.pipeline_name(state.pipeline_rows.row(number))

    def task_in(self, stage: StageState, position: int) -> TaskState:
        return self._partial.task_in(stage, position)

    def task(self, index: int) -> TaskState:
        if (task := self._partial.task_at(index)) is None:
            raise Unusable(f"the index lacks task {index}")
        return task

    @cached_property
    def runs(self) -> Runs:
        return self._totals.runs

    @cached_property
    def run_times(self) -> dict[TaskKind, RunTimes]:
        return self._totals.run_times

    @cached_property
    def usage(self) -> dict[TaskKind, KindUsage]:
        return self._totals.usage

    def tally(self, stage: StageState) -> Tally[Standing]:
        return self._partial.stage_rows[stage].tally


def census_of(state: SessionState) -> Census:
    return PartialCensus(state) if isinstance(state, PartialState) else Census(state)
