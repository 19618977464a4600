"""Checks a script's objects, and takes their fields as they are now."""

import copy
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import replace

from ensemble import states
from ensemble.exceptions import EnTKMissingError, EnTKTypeError, EnTKValueError, Refused
from ensemble.model.task import PipelineSpec, StageSpec, TaskSpec
from ensemble.workflow.annotations import Annotations
from ensemble.workflow.compile import TaskProblem, Workflow, compile_task
from ensemble.workflow.description import TaskFields
from ensemble.workflow.fields import Verbatim
from ensemble.workflow.identity import first_uid
from ensemble.workflow.pipeline import Pipeline, Stage, adopt
from ensemble.workflow.task import USE_ARGS, Task, description, mistaken_attributes

_Part = TypeVar("_Part", Task, Pipeline)


@dataclass
class Compiler:
    """Checks a script's pipelines, stages and tasks, and compiles each to its spec."""

    retries: int = 0
    """The retries of tasks that do not set their own."""
    fresh: bool = True
    """Whether objects that have been run are refused."""
    seen: dict[str, str] = field(default_factory=dict)
    """The path of each uid."""
    complete: Callable[[TaskSpec, Task], TaskSpec] = field(default=lambda spec, task: spec)
    """Adds what only a run has: a task's Python environment, and its packed function."""
    origin: str = ""
    """The session's own idea of the user's side, once there is one: a callback may change the directory."""
    warnings: list[str] = field(default_factory=list)
    """Those that have not been shown yet."""
    _judged: set[tuple[type, str]] = field(default_factory=set)

    def pipeline(self, pipeline: Pipeline) -> PipelineSpec:
        path = self._enter(pipeline, "")
        if not pipeline.stages:
            raise EnTKMissingError(f"{path}: this pipeline has no stages. Add one with add_stages().")
        stages = tuple(self.stage(stage, pipeline) for stage in pipeline.stages)
        earlier: dict[str, Annotations] = {}
        for stage in pipeline.stages:
            annotated = {task: task.annotations for task in stage.tasks if task.annotations}
            for task, annotations in annotated.items():
                annotations.check(earlier, self.seen[task.uid])
            earlier |= {first_uid(task): annotations for task, annotations in annotated.items()}
        return PipelineSpec(pipeline.uid, stages, pipeline.name or "")

    def stage(self, stage: Stage, pipeline: Pipeline) -> StageSpec:
        # The collections are the script's to change, so anything can be in them.
        if not isinstance(stage, Stage) or not all(isinstance(task, Task) for task in stage.tasks):
            raise EnTKTypeError(f"{pipeline.luid}: `stages` must hold Stages, and their `tasks` Tasks.")
        path = self._enter(stage, f"{pipeline.luid}/")
        if not stage.tasks:
            raise EnTKMissingError(
                f"{path}: this stage has no tasks. Add one with add_tasks(), or leave the stage out."
            )
        if stage.parent_pipeline["uid"] != pipeline.uid or any(
            task.parent_stage["uid"] != stage.uid for task in stage.tasks
        ):
            adopt(pipeline, stage)
        tasks = tuple(self.task(task, self._enter(task, f"{path}/")) for task in in_order(stage.tasks))
        return StageSpec(stage.uid, tasks, stage.name or "", callback=stage.post_exec is not None)

    def services(self, tasks: Sequence[Task]) -> PipelineSpec:
        specs = []
        for task in tasks:
            # As in EnTK, where a service's arguments are shell text.
            words = (
                shlex.quote(word) if isinstance(word, Verbatim) else str(word) for word in task.arguments
            )
            whole = copy.copy(task)
            vars(whole).update(executable=" ".join([task.executable, *words]), arguments=[])
            specs.append(self.task(whole if task.executable else task, self._enter(task, "services/")))
            if specs[-1].limit or specs[-1].retry_memory:
                raise EnTKValueError(
                    f"{self.seen[task.uid]}: a service keeps one place for the whole job, so it takes neither "
                    "max_running nor retry_memory. Leave that out."
                )
        return PipelineSpec("services", (StageSpec("services.all", tuple(specs), "all"),), services=True)

    def task(self, task: Task, path: str) -> TaskSpec:
        if type(task) is not Task:
            self.warnings += mistaken_attributes(task, self._judged)
        try:
            fields = _with_a_command(task, description(task, path))
            entry = _function_name(task.function) if fields.max_running and task.function else ""
            spec = self.complete(compile_task(task.uid, fields, self.retries, self.origin, entry=entry), task)
        except TaskProblem as problem:
            raise problem.kind(f"{path}: {problem.key}: {problem.message}") from None
        return replace(spec, annotations=task.annotations.as_tuples()) if task.annotations else spec

    def _enter(self, part: Pipeline | Stage | Task, parent: str) -> str:
        """Notes an object's uid and returns its path. Refuses one that is used twice, or has been run."""
        path = parent + (part.name or part.uid)
        if self.fresh and part.state not in (states.INITIAL, states.SUSPENDED):
            raise EnTKValueError(f"{path}: this has been run already (it is {part.state}). Make a new one.")
        if part.uid in self.seen:
            raise Refused(
                f"{path}: this is the same object, or uid, as {self.seen[part.uid]}. Make a new one for each use."
            )
        self.seen[part.uid] = path
        return path


def _with_a_command(task: Task, fields: TaskFields) -> TaskFields:
    """Checks that a task has a function or a command but not both, and gives a function its executable."""
    if task.function is None:
        if task.args or task.kwargs:
            raise TaskProblem("args", "`args` and `kwargs` go with `function`. A command takes `arguments`.")
        return fields
    if task.arguments:
        raise TaskProblem("arguments", USE_ARGS)
    if task.executable or any(g.executable or g.arguments for g in fields.rank_groups):
        raise TaskProblem(
            "function", "a task runs a function, with `args`, or a command, with `arguments`. Keep one."
        )
    fields.executable = "python"
    return fields


def _function_name(function: object) -> str:
    named = getattr(function, "func", function)
    return f"{getattr(named, '__qualname__', type(named).__qualname__)}()"


def listed(pipelines: object) -> list[Pipeline]:
    if not isinstance(pipelines, list | set | tuple) or not all(isinstance(p, Pipeline) for p in pipelines):
        raise EnTKTypeError(
            f"the workflow must be a list of Pipelines, such as [pipeline], not {pipelines!r}."
        )
    if not pipelines:
        raise EnTKMissingError("the workflow has no pipelines. Add at least one.")
    return in_order(pipelines) if isinstance(pipelines, set) else list(pipelines)


def compile_objects(pipelines: object, fresh: bool = True) -> Workflow:
    return Workflow(list(map(Compiler(fresh=fresh).pipeline, listed(pipelines))))


def in_order(parts: Iterable[_Part]) -> list[_Part]:
    """Returns the members of a set in the order in which they were made."""
    return sorted(parts, key=lambda part: (len(uid := first_uid(part)), uid))
