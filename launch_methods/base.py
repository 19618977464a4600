"""What every launch method takes and gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from msgspec import Struct

from launch_methods.layout import Layout, Run
from launch_methods.recipe import Recipe
from resource_configs.topology import GpuNumbering, Topology

BASH = "/bin/bash"


class Settings(Struct, frozen=True, omit_defaults=True):
    """How a run starts its ranks: the machine file's choices, with the user's on top."""

    method: str
    command: str | None = None
    """The launcher's program, where it does not have its usual name."""
    options: tuple[str, ...] = ()
    mpi: str | None = None
    gpu_variable: str | None = None
    gpu_numbering: GpuNumbering = "node"
    pin: bool = True
    """False where the hardware is pretended."""


@dataclass(frozen=True)
class Site:
    settings: Settings
    nodes: Mapping[str, Topology]
    """The job's nodes in the batch system's order, each with the part of it that the job has."""
    shared: str
    """The directory that all tasks share."""
    origin: str
    """The directory that the user's relative paths start from."""


@dataclass(frozen=True)
class Request:
    """One attempt at one task."""

    uid: str
    sandbox: str
    recipe: Recipe
    layout: Layout
    variables: Mapping[str, str] = field(default_factory=dict)
    """Exported to every rank as they are."""

    def file(self, suffix: str) -> str:
        """Files carry the uid, since tasks may share a sandbox."""
        return f"{self.sandbox}/{self.uid}.{suffix}"

    @property
    def rank_command(self) -> tuple[str, str]:
        return BASH, self.file("rank.sh")


@dataclass(frozen=True)
class Call:
    """One call of a launcher."""

    argv: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    unset: Sequence[str] = ()
    files: Mapping[str, str] = field(default_factory=dict)
    """Path to text; to be written before the call."""


class Verdict(NamedTuple):
    """A launcher's word that a rank ended the task, and not the launcher itself."""

    rank: int | None
    signal: int | None = None


class LaunchMethod:
    """A launcher's syntax and limits. The scheduler respects the limits; methods do no I/O."""

    name: ClassVar[str]
    program: ClassVar[str]
    rank_variable: ClassVar[str]
    """Only this one is read: the variables of outer launchers are inherited, and wrong."""
    single_node: ClassVar[bool] = False
    ordered_nodes: ClassVar[bool] = False
    """Whether ranks must follow the batch system's order of nodes."""
    uniform_nodes: ClassVar[bool] = False
    """Whether all nodes but the last need the same number of ranks."""
    abort: ClassVar[str] = ""
    """Shell text by which a failed rank ends the others, if the launcher would let them wait."""

    def call(self, request: Request, site: Site) -> Call:
        """Starts `request.rank_command` once for each rank, on the rank's node."""
        raise NotImplementedError

    def step_gpus(self, run: Run, node: Topology) -> Sequence[int]:
        """The GPUs that the launcher opens to a task's ranks on one node of `run`."""
        return [gpu.id for gpu in node.gpus]

    def verdict(self, stderr: str) -> Verdict | None:
        """Read when a launch failed and no rank said why. None blames the launcher."""
        return None

    def head(self, site: Site) -> list[str]:
        """The launcher's program and the user's options for it."""
        return [site.settings.command or self.program, *site.settings.options]
