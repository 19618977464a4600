"""The journal's records. Stored sessions depend on them: fields may be added, with defaults, but not changed."""

from typing import Literal

from msgspec import Struct

from ensemble.scheduler.shape import Rules, Shape
from launch_methods.layout import Layout
from launch_methods.recipe import Recipe
from resource_configs.topology import Topology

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


class Usage(Struct, frozen=True, array_like=True, gc=False):
    """What an attempt used, as measured on its nodes."""

    cpu_seconds: float
    """Of all its ranks together."""
    peak_mb: float
    """Of its largest process."""


Base = Literal["task", "shared", "origin", "session", "sessions", "reference"]
"""What a relative path starts from. A `reference` is one to a task that no callback has made yet."""


class Place(Struct, frozen=True, array_like=True):
    base: Base
    path: str


class Transfer(Struct, frozen=True, omit_defaults=True):
    action: Literal["copy", "link", "move"]
    source: Place
    target: Place
    named: bool = False
    """Whether the target is the copy itself. Otherwise a directory that is there receives it."""
    otherwise: Place | None = None
    """Taken if there is no `source`."""


class Call(Struct, frozen=True, array_like=True, gc=False):
    """A Python function with its arguments, as `ensemble.functions` packs them."""

    context: str
    function: str
    arguments: str
    in_sandbox: bool = False
    """Otherwise it runs in its script's directory."""
    as_ranks: bool = False
    """Whether even a single rank is treated as one of several: its script has asked for `ranks`."""


class TaskSpec(Struct, frozen=True, omit_defaults=True, gc=False):
    uid: str
    shape: Shape
    recipe: Recipe
    name: str = ""
    sandbox: str = ""
    stdout: str = ""
    stderr: str = ""
    fatal: bool = False
    """Whether its failure ends the whole run."""
    logged: bool = False
    """Whether it has no directory of its own, and its output goes to its node's log."""
    retries: int = 0
    retry_pause: float = 1
    timeout: float = 0
    stall_timeout: float = 0
    duration: float = 0
    """All in seconds; 0 is none."""
    inputs: tuple[Transfer, ...] = ()
    outputs: tuple[Transfer, ...] = ()
    stage_on_error: bool = False
    colocate: str = ""
    """The uid of the task whose nodes it wants, or a label that it shares with others."""
    colocate_strictly: bool = False
    """Whether `colocate` has to name a task. Only the client uses this."""
    exclusive: bool = False
    annotations: tuple[tuple[str, ...], ...] = ()
    """Its inputs, outputs and producers, for the provenance graph."""
    python_env: str = ""
    call: Call | None = None


class StageSpec(Struct, frozen=True, omit_defaults=True):
    uid: str
    tasks: tuple[TaskSpec, ...]
    name: str = ""
    callback: bool = False


class PipelineSpec(Struct, frozen=True, omit_defaults=True):
    uid: str
    stages: tuple[StageSpec, ...]
    name: str = ""
    services: bool = False
    """Whether its one stage holds the services, which run from the start to the end of the allocation."""


class AnyRecord(Struct, frozen=True, omit_defaults=True, tag=True, tag_field="record", gc=False):
    """The base of all records. `isinstance` is many times quicker with it than with their union."""

    time: float


class SessionOpened(AnyRecord, frozen=True):
    format: int


class PipelineAdded(AnyRecord, frozen=True):
    pipeline: PipelineSpec


class StagesRevised(AnyRecord, frozen=True):
    """Replaces all stages of a pipeline that have not begun. A uid keeps one of them as it is."""

    pipeline: str
    stages: tuple[StageSpec | str, ...]


class PipelineSuspended(AnyRecord, frozen=True):
    pipeline: str
    suspended: bool


class CallbackDue(AnyRecord, frozen=True):
    """The pipeline's open stage has ended, and the pipeline waits for the client."""

    pipeline: str


class CallbackReturned(AnyRecord, frozen=True):
    pipeline: str


class UpdateApplied(AnyRecord, frozen=True):
    """The records before this one hold all of the client's update with this number."""

    number: int


class PipelineEnded(AnyRecord, frozen=True):
    pipeline: str
    cause: Cause | None = None
    """Only where the pipeline itself has failed, as through its callback."""


class PilotStarted(AnyRecord, frozen=True):
    epoch: int
    host: str
    deadline: float | None = None


class NodesReady(AnyRecord, frozen=True):
    nodes: tuple[str, ...]
    hardware: tuple[tuple[Topology, tuple[int, ...]], ...] = ()
    """Each kind of node, with the positions in `nodes` of those that are so."""
    rules: Rules | None = None


class StageOpened(AnyRecord, frozen=True):
    """The next stage of this pipeline."""

    pipeline: str


class InputsStaged(AnyRecord, frozen=True):
    uid: str


class TaskStarted(AnyRecord, frozen=True):
    uid: str
    layout: Layout


class TaskRetried(AnyRecord, frozen=True):
    """An attempt has failed, and the task waits again."""

    uid: str
    attempt: int
    exit_code: int | None
    cause: Cause
    excused: bool = False
    """Whether the fault was not the task's, and so does not count against its `retries`."""


class OutputsDue(AnyRecord, frozen=True):
    """The command is over, and is not run again. The task ends when its outputs have been staged."""

    uid: str
    exit_code: int | None = None
    cause: Cause | None = None
    observed: Layout | None = None
    unpinned: bool = False
    usage: Usage | None = None
    outcome: str = ""


class TaskRevised(AnyRecord, frozen=True):
    """The user has repaired a task that is not done. It runs again."""

    task: TaskSpec


class TaskEnded(AnyRecord, frozen=True):
    uid: str
    state: Outcome
    exit_code: int | None = None
    cause: Cause | None = None
    observed: Layout | None = None
    """Where the ranks were, if the launcher chose their places."""
    unpinned: bool = False
    usage: Usage | None = None
    outcome: str = ""
    """What its function has returned or raised, packed, if a warm process has run it."""


class Notice(AnyRecord, frozen=True):
    message: str


class SessionEnded(AnyRecord, frozen=True):
    """Tasks that have not ended by now end with it, for its cause."""

    state: Outcome
    cause: Cause | None = None
    continues: bool = False
    """Whether a further job is to take the session up by itself."""


class SessionResumed(AnyRecord, frozen=True):
    """Tasks that were cut off or skipped are to run after all."""

    retry_failed: bool = False
    automatic: bool = False


Record = (
    SessionOpened
    | PipelineAdded
    | StagesRevised
    | PipelineSuspended
    | CallbackDue
    | CallbackReturned
    | UpdateApplied
    | PipelineEnded
    | PilotStarted
    | NodesReady
    | StageOpened
    | InputsStaged
    | TaskStarted
    | TaskRetried
    | OutputsDue
    | TaskRevised
    | TaskEnded
    | Notice
    | SessionEnded
    | SessionResumed
)
