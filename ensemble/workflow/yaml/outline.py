"""Lists the pipelines and stages that a document's sweeps make, with the uid of every task but no task yet."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from math import log10
from typing import NamedTuple

from ensemble.workflow import identity
from ensemble.workflow.yaml import document
from ensemble.workflow.yaml.placeholders import Problem
from ensemble.workflow.yaml.sweep import MAX_TASKS, ONCE, Sweep, SweepTemplate, Tables, check_value, describe
from ensemble.workflow.yaml.tasks import Layer, TaskTemplate
from ensemble.workflow.yaml.template import Copy, Template
from resource_configs.mistakes import Location

SMALLEST = "`tasks: [{command: echo hello}]`"


class _Name:
    def __init__(self, text: str, at: Location) -> None:
        self.written, self._at = text, (*at, "name")
        self._template = Template(check_value(text, self._at), self._at)

    def fill(self, copy: Copy) -> str:
        name: str = self._template.fill(copy)
        if "/" in name:
            message = (
                f"{name!r} has a '/', which separates the parts of a task's path; use another character."
            )
            raise Problem(self._at, message + self._template.advice_on_paths(copy))
        return name


class _WrittenStage(NamedTuple):
    name: _Name
    tasks: list[TaskTemplate]


class StageCopy(NamedTuple):
    """Stands for a stage in one copy of its pipeline."""

    uid: str
    name: str
    outer: Copy
    first_task: int
    sweeps: list[tuple[TaskTemplate, Sweep]]

    def first_uids(self) -> Iterator[str]:
        """Yields the uid of the first copy of each written task."""
        number = self.first_task
        for _, sweep in self.sweeps:
            yield identity.uid("task", number)
            number += sweep.size

    def tasks(self) -> Iterator[tuple[str, TaskTemplate, Copy]]:
        number = self.first_task
        for template, sweep in self.sweeps:
            offered = [*self.outer.offered, *sweep.offered]
            for values in sweep.copies(self.outer.values):
                yield identity.uid("task", number), template, Copy(values, offered)
                number += 1


class PipelineCopy(NamedTuple):
    """Stands for one of the pipelines that a sweep makes."""

    uid: str
    name: str
    copy: Copy
    first_stage: int
    first_task: int
    written: Sequence[_WrittenStage]
    sweep: Sweep

    def position_of(self, stage: str) -> int:
        """Returns the position of one of its stages, by the uid."""
        return int(stage.rpartition(".")[2]) - self.first_stage

    def stages(self) -> list[StageCopy]:
        stages, first_task = [], self.first_task
        for number, stage in enumerate(self.written, self.first_stage):
            sweeps = [(task, task.resolve(self.copy)) for task in stage.tasks]
            uid = identity.uid("stage", number)
            stages.append(StageCopy(uid, stage.name.fill(self.copy), self.copy, first_task, sweeps))
            first_task += sum(sweep.size for _, sweep in sweeps)
        return stages


class _WrittenPipeline:
    """Holds a pipeline as the file has it, before its sweep is expanded."""

    def __init__(self, data: document.Pipeline, at: Location, defaults: list[Layer], tables: Tables) -> None:
        self._at = at
        self.name = _Name(data.name if at else "", at)
        self._sweep = None if data.sweep is None else SweepTemplate(data.sweep, (*at, "sweep"), tables)
        layers = [*defaults, (data.defaults, (*at, "defaults"))]
        if data.stages:
            places = [(*at, "stages", index) for index in range(len(data.stages))]
            self.stages = [
                _stage(stage, stage.name, place, [*layers, (stage.defaults, (*place, "defaults"))], tables)
                for stage, place in zip(data.stages, places, strict=True)
            ]
        elif data.tasks:
            self.stages = [_stage(data, "", at, layers, tables)]
        else:
            raise Problem(at, "this pipeline has no stages. List some under `stages`, or remove it.")
        self._tasks = [task for stage in self.stages for task in stage.tasks]

    def sweep(self, top: Copy) -> Sweep:
        return self._sweep.resolve(top) if self._sweep else ONCE

    def copies(self, top: Copy) -> Iterator[tuple[Copy, int]]:
        """Yields each copy of the pipeline, with the number of its tasks."""
        sweep = self.sweep(top)
        size, uneven = 0, self._is_uneven(sweep)
        for values in sweep.copies(top.values):
            copy = Copy(values, sweep.offered)
            if uneven or not size:
                size = sum(task.resolve(copy).size for task in self._tasks)
            yield copy, size

    def count(self, top: Copy, before: int) -> int:
        """Adds its tasks to those `before` it, and refuses too many."""
        sweep = self.sweep(top)
        at = self._sweep.at if self._sweep else self._at
        _check_count(before + sweep.size * len(self._tasks), at)
        even = not self._is_uneven(sweep)
        copies = [sweep.first(top)] if even else (copy for copy, _ in self.copies(top))
        for copy in copies:
            for task in self._tasks:
                before += task.resolve(copy).size * (sweep.size if even else 1)
                _check_count(before, task.sweep.at if task.sweep else at)
        return before

    def _is_uneven(self, sweep: Sweep) -> bool:
        """Returns whether the copies may differ in size, because a task's sweep depends on the pipeline's."""
        return any(task.sweep and not task.sweep.names.isdisjoint(sweep.names) for task in self._tasks)


def _check_count(tasks: int, at: Location) -> None:
    if tasks > MAX_TASKS:
        number = f"{tasks:,}" if tasks < 10**18 else f"10^{int(log10(tasks))}"
        message = f"this makes at least {number} tasks, and the limit is {MAX_TASKS:,}."
        raise Problem(at, f"{message} Sweep over fewer values, or use `zip` for those that go together.")


def _stage(
    data: document.Stage, name: str, at: Location, defaults: list[Layer], tables: Tables
) -> _WrittenStage:
    if not data.tasks:
        raise Problem(at, "this stage has no tasks. List some under `tasks`, or remove it.")
    layers = [layer for layer in defaults if layer[0]]
    tasks = [TaskTemplate([*layers, (task, (*at, "tasks", i))], tables) for i, task in enumerate(data.tasks)]
    return _WrittenStage(_Name(name, at), tasks)


def _name_entries(written: Sequence[_WrittenPipeline]) -> None:
    """Names each entry with `max_running` by its path as written, and its number among those of the same path."""
    seen: Counter[str] = Counter()
    for pipeline in written:
        for stage in pipeline.stages:
            for task in (task for task in stage.tasks if task.has_max_running):
                path = f"{pipeline.name.written}/{stage.name.written}/{task.written_name or task.written_command}"
                seen[path] += 1
                task.entry = sha256(ascii((path, seen[path])).encode()).hexdigest()[:16]


def pipelines(data: document.Document, variables: Mapping[str, str], tables: Tables) -> list[PipelineCopy]:
    if data.pipelines:
        defaults: list[Layer] = [(data.defaults, ("defaults",))]
        written = [
            _WrittenPipeline(p, ("pipelines", i), defaults, tables) for i, p in enumerate(data.pipelines)
        ]
    elif data.stages or data.tasks:
        written = [_WrittenPipeline(data, (), [], tables)]
    else:
        raise Problem((), f"there is nothing to run. Add `pipelines`, `stages` or {SMALLEST}.")
    _name_entries(written)
    top, total = Copy(variables), 0
    for pipeline in written:
        total = pipeline.count(top, total)

    copies: list[PipelineCopy] = []
    stages = tasks = 0
    for pipeline in written:
        sweep = pipeline.sweep(top)
        for copy, size in pipeline.copies(top):
            uid = identity.uid("pipeline", len(copies))
            try:
                copies.append(
                    PipelineCopy(uid, pipeline.name.fill(copy), copy, stages, tasks, pipeline.stages, sweep)
                )
            except Problem as problem:
                problem.copy = describe(copy.values, variables)
                raise
            stages += len(pipeline.stages)
            tasks += size
    return copies
