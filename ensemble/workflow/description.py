"""Defines the fields of a task, which are the same in Python and in YAML."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from ensemble.workflow import compat
from ensemble.workflow.after import After, AfterField, AtLeast
from ensemble.workflow.fields import (
    Environment,
    Executable,
    Gpus,
    Name,
    Sandbox,
    Seconds,
    Size,
    Steps,
    Text,
    Texts,
)
from ensemble.workflow.results import ResultsField
from ensemble.workflow.staging import Entries
from launch_methods.recipe import ExecScope, GpuVisibility
from resource_configs.checkers import BeforeValidator, Limits, WithJsonSchema
from resource_configs.inputs import Field, Input
from resource_configs.validation import Count, Line, as_list, rename


class _Tags(Input):
    colocate: Text = ""
    exclusive: bool = False


def _tags(value: object) -> dict[str, Any]:
    return _Tags.model_validate(value).model_dump(exclude_unset=True)


def _signal(value: object) -> object:
    return str(getattr(value, "name", value)).upper().removeprefix("SIG")


Signal = Annotated[
    Literal["USR1", "USR2", "TERM", "INT", "HUP", "ALRM", "XCPU", "URG"], BeforeValidator(_signal)
]
Tags = Annotated[dict[str, Any], BeforeValidator(_tags)]


class RankGroup(Input):
    """Ranks that are alike. What is left out is the task's."""

    ranks: Count = 1
    cores_per_rank: Count | None = None
    threads_per_rank: Count | None = None
    gpus_per_rank: Gpus | None = None
    mem_per_process: Size | None = None
    executable: Executable = ""
    arguments: Texts | None = None
    environment: Environment = Field(default_factory=dict)

    @classmethod
    def known_keys(cls) -> Iterable[str]:
        return [*cls.model_fields, "command"]

    @classmethod
    def respell(cls, data: dict[str, Any]) -> dict[str, Any]:
        rename(data, "command", "executable")
        return data


class TaskFields(Input):
    """Describes a task: its command, its resources, its retries and its files."""

    all_text: ClassVar[bool] = False
    """Whether numbers have arrived as text, as they do from YAML."""

    name: Name = ""
    executable: Executable = ""
    arguments: Texts = Field(default_factory=list)
    environment: Environment = Field(default_factory=dict)
    prefix: Text = ""
    python_env: Text = ""
    pre_launch: Texts = Field(default_factory=list)
    pre_exec: Steps = Field(default_factory=list)
    post_exec: Steps = Field(default_factory=list)
    post_launch: Texts = Field(default_factory=list)
    exec_scope: ExecScope | None = None

    ranks: Count = 1
    cores_per_rank: Count | None = None
    threads_per_rank: Count | None = None
    gpus_per_rank: Gpus = 0
    mem_per_process: Size = 0
    ranks_per_node: Count | None = None
    rank_groups: Annotated[list[RankGroup], BeforeValidator(as_list)] = Field(default_factory=list)
    mpi: bool = False
    openmp: bool = False
    gpu_visibility: GpuVisibility = "rank"
    priority: Annotated[int, Limits(ge=-(10**9), le=10**9)] = 0
    max_running: Count | None = None
    pool: Line = ""

    after: AfterField = Field(default_factory=After)
    after_at_least: AtLeast = None

    retries: Annotated[int, Limits(ge=0, le=1000)] | None = None
    retry_pause: Seconds = 1
    retry_memory: Annotated[float, Limits(gt=1, le=100)] | None = None
    timeout: Seconds = 0
    stall_timeout: Seconds = 0
    duration: Seconds = 0
    checkpoint_signal: Signal | None = None
    checkpoint_before: Seconds = 120

    sandbox: Sandbox = ""
    workdir: Text = ""
    stdout: Text = ""
    stderr: Text = ""
    creates: Texts = Field(default_factory=list)
    results: ResultsField = Field(default_factory=dict)
    error_is_fatal: bool = False
    metadata: dict[Any, Any] = Field(default_factory=dict)

    upload_input_data: Entries = Field(default_factory=list)
    link_input_data: Entries = Field(default_factory=list)
    copy_input_data: Entries = Field(default_factory=list)
    move_input_data: Entries = Field(default_factory=list)
    templates: Entries = Field(default_factory=list)
    depends_on_files: Texts = Field(default_factory=list)
    link_output_data: Entries = Field(default_factory=list)
    copy_output_data: Entries = Field(default_factory=list)
    move_output_data: Entries = Field(default_factory=list)
    download_output_data: Entries = Field(default_factory=list)
    stage_on_error: bool = False
    lfs_per_process: Size = 0
    tags: Tags | None = None
    tag: Text | None = None

    entk: Annotated[dict[str, Any], WithJsonSchema(None)] = Field(default_factory=dict)
    """What `cpu_reqs` and `gpu_reqs` said beyond our keywords."""

    @classmethod
    def known_keys(cls) -> Iterable[str]:
        return [*(key for key in cls.model_fields if key != "entk"), "command", *compat.REQUIREMENTS]

    @classmethod
    def respell(cls, data: dict[str, Any]) -> dict[str, Any]:
        rename(data, "command", "executable")
        return compat.expand(data)
