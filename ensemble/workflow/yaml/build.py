"""Builds the workflow from a document's outline, by compiling every copy of every task."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from ensemble.model.task import PipelineSpec, StageSpec, TaskSpec
from ensemble.workflow import text_size
from ensemble.workflow.after import Referred
from ensemble.workflow.session_uids import SessionUids
from ensemble.workflow.yaml.outline import PipelineCopy, StageCopy
from ensemble.workflow.yaml.placeholders import Problem
from ensemble.workflow.yaml.sandboxes import Referrer, Sandboxes
from ensemble.workflow.yaml.sweep import describe
from ensemble.workflow.yaml.tasks import TaskTemplate
from ensemble.workflow.yaml.template import Copy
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
        self.locations: list[Location] = []
        """Where each task is written, in the order of the uids."""
        self.dependent: dict[Location, TaskTemplate] = {}
        """The written tasks that may come after others."""

    @property
    def top(self) -> Copy:
        """Returns what placeholders mean outside all pipelines."""
        return Copy(self._variables, find=partial(self._sandboxes.find, None))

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
        text_bytes = 0
        for referrer, stage, task, sweep, number in trials:
            copy = sweep.first(stage.outer)
            copy.find = partial(self._sandboxes.find, referrer)
            text_bytes += number * text_size.of(self._compile("task", task, copy))
            self._count_gathered(task, copy, number)
            if excess := text_size.excess(text_bytes):
                raise Problem(task.at, excess)
            if number == 1:
                task.forget()

    def build(self) -> list[PipelineSpec]:
        specs = []
        for pipeline in self._pipelines:
            stages = tuple(
                StageSpec(stage.uid, tuple(self._tasks(stage, Referrer(pipeline, position))), stage.name)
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

    def _tasks(self, stage: StageCopy, referrer: Referrer) -> Iterator[TaskSpec]:
        outer = referrer.pipeline.sweep.own_values(stage.outer)
        sweeps = dict(stage.sweeps)
        for uid, task, copy in stage.tasks():
            self.locations.append(task.at)
            noted: list[Referred] = []
            if task.has_references:
                copy.find = self._sandboxes.noting(referrer._replace(uid=uid), noted)
            spec, sweep = self._compile(uid, task, copy), sweeps[task]
            if noted:
                spec = replace(spec, after=(*spec.after, *noted))
            if spec.after:
                self.dependent[task.at] = task
            if outer or sweep.names:
                spec = replace(
                    spec, values=outer + sweep.own_values(copy), other_columns=sweep.other_columns(copy)
                )
            yield spec
            if copy.values is self._variables:
                task.forget()  # It has no other copy.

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
