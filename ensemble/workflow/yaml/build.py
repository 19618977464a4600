"""Builds the workflow from a document's outline, by compiling each entry for all its copies."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from ensemble.model.task import PipelineSpec, StageSpec, TaskSpec
from ensemble.model.task import Sweep as CompiledSweep
from ensemble.workflow import identity, text_size
from ensemble.workflow.after import Referred
from ensemble.workflow.session_uids import SessionUids
from ensemble.workflow.sweeps.folding import FEWEST_OF_MANY, stage_tasks
from ensemble.workflow.yaml.compact import CompactEntry
from ensemble.workflow.yaml.outline import PipelineCopy, StageCopy
from ensemble.workflow.yaml.placeholders import Problem, Sandbox
from ensemble.workflow.yaml.sandboxes import Referrer, Sandboxes
from ensemble.workflow.yaml.sweep import Sweep, describe
from ensemble.workflow.yaml.tasks import TaskTemplate
from ensemble.workflow.yaml.template import Copy, Find, NamedTask
from resource_configs.mistakes import Location

MAX_GATHERED = 20_000_000


class Builder:
    """Compiles the outlined pipelines to their specs, and notes where each task is written."""

    def __init__(
        self, pipelines: Sequence[PipelineCopy], variables: Mapping[str, str], session_uids: SessionUids
    ) -> None:
        self._pipelines = pipelines
        self._variables = variables
        self._sandboxes = Sandboxes(pipelines, session_uids)
        self._gathered = 0
        self._copies = Counter(id(pipeline.written) for pipeline in pipelines)
        self._text_bytes = 0
        self._bytes_of: dict[TaskTemplate, int] = {}
        self._first_numbers: list[int] = []
        self._locations: list[Location] = []
        """Where each entry is written, from whose first number on the uids are those of its copies."""
        self.dependent: dict[Location, TaskTemplate] = {}
        """The written tasks that may come after others."""

    @property
    def top(self) -> Copy:
        """Returns what placeholders mean outside all pipelines."""
        return Copy(self._variables, find=partial(self._sandboxes.find, None))

    def location(self, uid: str) -> Location:
        """Returns where a task that has been built is written."""
        return self._locations[bisect_right(self._first_numbers, int(uid.rpartition(".")[2])) - 1]

    def try_out(self) -> None:
        """Compiles one copy of each task, so that a slip in the last stage does not wait for a million."""
        copies: dict[int, list[PipelineCopy]] = {}
        for pipeline in self._pipelines:
            copies.setdefault(id(pipeline.written), []).append(pipeline)
        trials = [
            (Referrer(alike[0], position, uid), stage, task, sweep, sweep.size * len(alike))
            for alike in copies.values()
            for position, stage in enumerate(self._stages(alike[0]))
            for uid, (task, sweep) in zip(stage.first_uids(), stage.sweeps, strict=True)
        ]
        if all(number == 1 for *_, number in trials) and not any(t.templates for _, _, t, _, _ in trials):
            return  # A long list of plain tasks would only be compiled twice.
        for referrer, stage, task, sweep, number in trials:
            copy = sweep.first(stage.outer)
            find = partial(self._sandboxes.find, referrer)
            # Only the size of many copies has to be known before they are built.
            copy.find = find if number > 1 else partial(_first_two, find)
            self._bytes_of[task] = text_size.of(self._compile("task", task, copy))
            copy.find = find
            self._count_gathered(task, copy, number)
            is_compact = self._is_compact(referrer.pipeline, sweep)
            self._count_text(task, number // sweep.size if is_compact else number)
            if number == 1:
                task.forget()

    def build(self) -> list[PipelineSpec]:
        specs = []
        for pipeline in self._pipelines:
            stages = tuple(
                StageSpec(
                    stage.uid, stage_tasks(self._tasks(stage, Referrer(pipeline, position))), stage.name
                )
                for position, stage in enumerate(self._stages(pipeline))
            )
            values, others = (
                pipeline.sweep.own_values(pipeline.copy),
                pipeline.sweep.other_columns(pipeline.copy),
            )
            specs.append(
                PipelineSpec(pipeline.uid, stages, pipeline.name, values=values, other_columns=others)
            )
            self._sandboxes.leave_pipeline()
        return specs

    def _stages(self, pipeline: PipelineCopy) -> list[StageCopy]:
        try:
            return pipeline.stages()
        except Problem as problem:
            problem.copy = describe(pipeline.copy.values, self._variables)
            raise

    def _is_compact(self, pipeline: PipelineCopy, sweep: Sweep) -> bool:
        return sweep.size >= (2 if self._copies[id(pipeline.written)] == 1 else FEWEST_OF_MANY)

    def _tasks(self, stage: StageCopy, referrer: Referrer) -> Iterator[CompiledSweep | TaskSpec]:
        first = stage.first_task
        for task, sweep in stage.sweeps:
            self._first_numbers.append(first)
            self._locations.append(task.at)
            yield from self._entry(task, sweep, first, stage.outer, referrer)
            first += sweep.size
            if not sweep.names and stage.outer.values is self._variables:
                task.forget()  # It has no other copy.

    def _entry(
        self, task: TaskTemplate, sweep: Sweep, first: int, outer: Copy, referrer: Referrer
    ) -> Sequence[CompiledSweep | TaskSpec]:
        """Compiles the copies of an entry, whose uids have the numbers from `first` on."""
        outer_values = referrer.pipeline.sweep.own_values(outer)
        offered = [*outer.offered, *sweep.offered]

        def compile_copy(position: int, values: Mapping[str, str], has_stand_ins: bool = False) -> TaskSpec:
            uid, copy = identity.uid("task", first + position), Copy(values, offered)
            noted: list[Referred] = []
            if task.has_references:
                copy.find = self._sandboxes.noting(referrer._replace(uid="" if has_stand_ins else uid), noted)
            spec = self._compile(uid, task, copy)
            if noted:
                named = (identity.number_of(other) for each in noted for other in each.uids)
                if has_stand_ins and any(number in range(first, first + sweep.size) for number in named):
                    raise Problem(task.at, "each copy refers to the others, and so to different ones.")
                spec = replace(spec, after=(*spec.after, *noted))
            if spec.after:
                self.dependent[task.at] = task
            if outer_values or sweep.names:
                own = outer_values + sweep.own_values(copy)
                spec = replace(spec, values=own, other_columns=sweep.other_columns(copy))
            return spec

        if not self._is_compact(referrer.pipeline, sweep):
            return [compile_copy(*numbered) for numbered in enumerate(sweep.copies(outer.values))]
        before = self._text_bytes

        def make_room(copies: int) -> None:
            self._text_bytes = before
            self._count_text(task, copies - 1)  # One was counted when it was tried out.

        return CompactEntry(task, sweep, outer.values, compile_copy, make_room).compile()

    def _count_text(self, task: TaskTemplate, copies: int) -> None:
        """Adds up the text of the copies that are compiled one by one, and refuses too much."""
        self._text_bytes += copies * self._bytes_of.get(task, 0)
        if excess := text_size.excess(self._text_bytes):
            raise Problem(task.at, excess)

    def _compile(self, uid: str, task: TaskTemplate, copy: Copy) -> TaskSpec:
        try:
            return task.compile(uid, copy)
        except Problem as problem:
            problem.copy = describe(copy.values, self._variables)
            raise

    def _count_gathered(self, task: TaskTemplate, copy: Copy, copies: int) -> None:
        """Adds up the paths that a task's `*` references gather over all its copies, and refuses too many."""
        for template in task.templates.values():
            for piece, at in template.sandboxes:
                self._gathered += copies * len(copy.targets(piece, at)) if piece.gathers else 0
                if self._gathered > MAX_GATHERED:
                    message = (
                        f"with this task, the paths gathered by `*` come to {self._gathered:,}, and "
                        f"the limit is {MAX_GATHERED:,}. Gather once, into $SHARED, in a stage of its own."
                    )
                    raise task.locate(Problem(at, message, piece.written))


def _first_two(find: Find, piece: Sandbox, values: Mapping[str, str], at: Location) -> Sequence[NamedTask]:
    return find(piece, values, at)[:2]
