"""Defines the keys of an ensemble's file. A task's own keys are checked later, when its placeholders are filled."""

from typing import Annotated, Any

from ensemble.session.config import IDLE_TIMEOUT, OnFailure
from ensemble.workflow.description import TaskFields
from ensemble.workflow.fields import Seconds
from ensemble.workflow.python_envs import PythonEnvs
from ensemble.workflow.resource import JobKeys, NodeHours, PoolKeys, ResourceDescription
from ensemble.workflow.staging import Entries
from resource_configs.checkers import BeforeValidator
from resource_configs.inputs import Field, Input
from resource_configs.mistakes import key_error
from resource_configs.validation import Count, Line

SWITCHES = ("true", "false")


class Task(TaskFields):
    all_text = True

    @classmethod
    def known_keys(cls) -> list[str]:
        return [*super().known_keys(), "sweep"]

    @classmethod
    def respell(cls, data: dict[str, Any]) -> dict[str, Any]:
        for key in ("command", "executable"):
            if isinstance(data.get(key), list) and len(data[key]) > 1:
                raise key_error(
                    key, "this is one piece of shell text; put the other entries under `arguments`"
                )
        if isinstance(sandbox := data.get("sandbox"), str) and sandbox.lower() in SWITCHES:
            data["sandbox"] = sandbox.lower() == "true"
        return super().respell(data)


class Stage(Input):
    name: str = ""
    defaults: dict[str, Any] = Field(default_factory=dict)
    tasks: list[dict[str, Any]] | None = None

    @classmethod
    def respell(cls, data: dict[str, Any]) -> dict[str, Any]:
        if "sweep" in data and "sweep" not in cls.model_fields:
            raise key_error("sweep", "a stage cannot be swept; put this on its task, or on its pipeline")
        if "variables" in data and "variables" not in cls.model_fields:
            raise key_error("variables", "these belong at the top level; move them there")
        if isinstance(data.get("defaults"), dict) and "sweep" in data["defaults"]:
            raise key_error("defaults", "a sweep is no default; put it on a task or a pipeline", "sweep")
        return data


class Pipeline(Stage):
    sweep: Any = None
    stages: list[Stage] | None = None

    @classmethod
    def respell(cls, data: dict[str, Any]) -> dict[str, Any]:
        lists = [key for key in ("pipelines", "stages", "tasks") if key in data]
        if len(lists) > 1 and lists[0] in cls.model_fields:
            raise key_error(lists[1], f"this cannot stand beside `{lists[0]}`; indent it under one of those")
        if lists == ["pipelines"] and "pipelines" in cls.model_fields and "sweep" in data:
            raise key_error("sweep", "this cannot stand beside `pipelines`; put it on one of them")
        return super().respell(data)


class Files(Input):
    """Holds the top-level staging lists, which may name tasks and so are filled in last."""

    shared_data: Entries = Field(default_factory=list)
    outputs: Entries = Field(default_factory=list)


class Document(Pipeline):
    """Describes a whole file. Its top level can also stand for a single pipeline, or a single stage."""

    name: Line = ""
    resource: (
        Annotated[
            ResourceDescription, BeforeValidator(lambda v: {"resource": v} if isinstance(v, str) else v)
        ]
        | None
    ) = None
    on_failure: OnFailure = "stop_pipeline"
    incremental: bool = False
    pools: PoolKeys = Field(default_factory=dict)
    max_node_hours: NodeHours | None = None
    max_allocations: Count | None = None
    max_failures: Count | None = None
    idle_timeout: Seconds = IDLE_TIMEOUT
    python_envs: PythonEnvs = Field(default_factory=dict)
    variables: dict[str, Any] = Field(default_factory=dict)
    shared_data: Any = None
    outputs: Any = None
    pipelines: list[Pipeline] | None = None

    @classmethod
    def respell(cls, data: dict[str, Any]) -> dict[str, Any]:
        for key in sorted(data.keys() & JobKeys.model_fields.keys() - cls.model_fields.keys()):
            raise key_error(key, "this describes a job; put it under `resource`, or under one of `pools`")
        return super().respell(data)


FILLED_LATER = ("variables", "defaults", "sweep", "pipelines", "stages", "tasks", *Files.model_fields)
"""All other top-level keys are settings, whose placeholders can only be `variables`."""
