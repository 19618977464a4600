"""An ensemble in YAML."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, model_validator

from ensemble.exceptions import Refused
from ensemble.journal.records import PipelineSpec, StageSpec, TaskSpec
from ensemble.session.config import OnFailure
from ensemble.workflow import identity
from ensemble.workflow.compile import TaskProblem, Workflow, compile_task
from ensemble.workflow.description import TaskFields
from ensemble.workflow.fields import Name
from ensemble.workflow.resource import ResourceDescription
from resource_configs.errors import ConfigError
from resource_configs.validation import Input, Line, Location, key_error
from resource_configs.yamlfile import YamlFile

_EXAMPLE = "`tasks: [{command: echo hello}]`"


class _Task(TaskFields):
    @classmethod
    def respell(cls, data: dict[str, Any]) -> dict[str, Any]:
        for key in ("command", "executable"):
            if isinstance(data.get(key), list) and len(data[key]) > 1:
                raise key_error(
                    key, "this is one piece of shell text; put the other entries under `arguments`"
                )
        if data.get("sandbox") in ("false", "true"):
            raise key_error("sandbox", "expected the name of a directory; every task has a sandbox")
        return super().respell(data)


class _Stage(Input):
    name: Name = ""
    tasks: list[_Task] | None = None


class _Pipeline(_Stage):
    stages: list[_Stage] | None = None

    @model_validator(mode="before")
    @classmethod
    def _only_one_list(cls, data: Any) -> Any:
        lists = [key for key in ("pipelines", "stages", "tasks") if isinstance(data, dict) and key in data]
        if len(lists) > 1 and lists[0] in cls.model_fields:
            raise key_error(lists[1], f"this cannot stand beside `{lists[0]}`; indent it under one of those")
        return data


class _Document(_Pipeline):
    name: Line = ""
    resource: (
        Annotated[
            ResourceDescription, BeforeValidator(lambda v: {"resource": v} if isinstance(v, str) else v)
        ]
        | None
    ) = None
    on_failure: OnFailure = "stop_pipeline"
    pipelines: list[_Pipeline] | None = None


@dataclass(frozen=True)
class Ensemble:
    name: str
    resource: ResourceDescription
    on_failure: OnFailure
    workflow: Workflow
    file: YamlFile


def read(path: Path) -> Ensemble:
    try:
        file = YamlFile(path)
        if not isinstance(file.data, dict):
            raise file.error((), f"an ensemble is a set of `key: value` pairs. The smallest is {_EXAMPLE}.")
        document = file.validate(_Document, file.data)
        workflow = _Builder(file).build(document)
    except ConfigError as error:
        raise Refused(str(error)) from None
    resource = document.resource or ResourceDescription(resource="local.localhost")
    return Ensemble(document.name or path.stem, resource, document.on_failure, workflow, file)


class _Builder:
    def __init__(self, file: YamlFile) -> None:
        self._file = file
        self._made: Counter[str] = Counter()
        self._locations: dict[str, Location] = {}

    def build(self, document: _Document) -> Workflow:
        if document.pipelines:
            specs = [self._pipeline(p, ("pipelines", i), p.name) for i, p in enumerate(document.pipelines)]
        elif document.stages or document.tasks:
            specs = [self._pipeline(document, (), "")]
        else:
            raise self._file.error((), f"there is nothing to run. Add `pipelines`, `stages` or {_EXAMPLE}.")
        return Workflow(specs, lambda uid: f"{self._file.place(self._locations[uid])}: ")

    def _pipeline(self, pipeline: _Pipeline, at: Location, name: str) -> PipelineSpec:
        if pipeline.stages:
            stages = [self._stage(s, (*at, "stages", i), s.name) for i, s in enumerate(pipeline.stages)]
        elif pipeline.tasks:
            stages = [self._stage(pipeline, at, "")]
        else:
            raise self._file.error(at, "this pipeline has no stages. List some under `stages`, or remove it.")
        return PipelineSpec(self._uid("pipeline"), tuple(stages), name)

    def _stage(self, stage: _Stage, at: Location, name: str) -> StageSpec:
        if not stage.tasks:
            raise self._file.error(at, "this stage has no tasks. List some under `tasks`, or remove it.")
        tasks = tuple(self._task(task, (*at, "tasks", i)) for i, task in enumerate(stage.tasks))
        return StageSpec(self._uid("stage"), tasks, name)

    def _task(self, task: _Task, at: Location) -> TaskSpec:
        uid = self._uid("task")
        self._locations[uid] = at
        try:
            return compile_task(uid, task)
        except TaskProblem as problem:
            raise self._file.error(
                (*at, problem.key.replace("executable", "command")), problem.message
            ) from None

    def _uid(self, kind: str) -> str:
        self._made[kind] += 1
        return identity.uid(kind, self._made[kind] - 1)
