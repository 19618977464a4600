"""The journal's records. Stored sessions depend on them: fields may be added, with defaults, but not changed."""

from typing import Literal

from msgspec import Struct

from ensemble.scheduler.shape import Shape
from launch_methods.layout import Layout
from launch_methods.recipe import Recipe

FORMAT = 1

Outcome = Literal["DONE", "FAILED", "CANCELED"]
CauseKind = Literal[
    "exit", "signal", "not_found", "pre_exec", "staging", "out_of_memory", "timeout", "stalled",
    "launcher", "node_lost", "walltime", "pilot", "canceled", "skipped",
]  # fmt: skip


class Cause(Struct, frozen=True):
    kind: CauseKind
    message: str
    rank: int | None = None
    node: str | None = None


class TaskSpec(Struct, frozen=True, omit_defaults=True):
    uid: str
    shape: Shape
    recipe: Recipe
    name: str = ""
    sandbox: str = ""
    stdout: str = ""
    stderr: str = ""
    fatal: bool = False
    """Whether its failure ends the whole run."""


class StageSpec(Struct, frozen=True, omit_defaults=True):
    uid: str
    tasks: tuple[TaskSpec, ...]
    name: str = ""


class PipelineSpec(Struct, frozen=True, omit_defaults=True):
    uid: str
    stages: tuple[StageSpec, ...]
    name: str = ""


class _Record(Struct, frozen=True, omit_defaults=True, tag=True, tag_field="record"):
    time: float


class SessionOpened(_Record, frozen=True):
    format: int


class PipelineAdded(_Record, frozen=True):
    pipeline: PipelineSpec


class PilotStarted(_Record, frozen=True):
    epoch: int
    host: str
    deadline: float | None = None


class NodesReady(_Record, frozen=True):
    nodes: tuple[str, ...]


class StageOpened(_Record, frozen=True):
    """The next stage of this pipeline."""

    pipeline: str


class TaskStarted(_Record, frozen=True):
    uid: str
    layout: Layout


class TaskEnded(_Record, frozen=True):
    uid: str
    state: Outcome
    exit_code: int | None = None
    cause: Cause | None = None
    observed: Layout | None = None
    """Where the ranks were, if the launcher chose their places."""
    unpinned: bool = False


class Notice(_Record, frozen=True):
    message: str


class SessionEnded(_Record, frozen=True):
    """Tasks that have not ended by now end with it, for its cause."""

    state: Outcome
    cause: Cause | None = None


Record = (
    SessionOpened
    | PipelineAdded
    | PilotStarted
    | NodesReady
    | StageOpened
    | TaskStarted
    | TaskEnded
    | Notice
    | SessionEnded
)
