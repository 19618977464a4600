"""`session.json`: all that the pilot needs besides the workflow. Fields may be added, with defaults."""

from typing import Literal

from msgspec import Struct

from launch_methods.base import Settings
from resource_configs.topology import Topology

OnFailure = Literal["continue", "stop_pipeline", "abort"]


class JobRequest(Struct, frozen=True, omit_defaults=True):
    """What is asked of the batch system. Text in it is one printable line."""

    system: str
    name: str
    nodes: int
    minutes: int | None = None
    smt: int | None = None
    """None where the machine's own level is left alone."""
    directives: tuple[str, ...] = ()
    """For the project, the queue, SMT, GPUs, the site and the user, without the system's prefix."""
    submit_by: Literal["stdin", "argument"] = "stdin"
    launch_node: bool = False
    """Whether the script runs on a node that takes no tasks."""
    setup: tuple[str, ...] = ()
    poll_seconds: float = 30


class Limits(Struct, frozen=True, omit_defaults=True):
    """The site's caps on launcher calls; 0 is none."""

    concurrent: int = 0
    per_node: int = 0


class Config(Struct, frozen=True):
    format: int
    name: str
    created: float
    resource: str
    origin: str
    """The directory that the user's relative paths start from."""
    job: JobRequest
    launch: Settings
    topology: Topology | None
    """A node at the job's SMT level. None where the batch system and the workers describe the nodes."""
    share_cores: bool
    on_failure: OnFailure
    limits: Limits = Limits()
    worker_options: tuple[str, ...] = ()
    mps: bool = False
    """Whether each node needs NVIDIA's MPS daemon."""
    rehearsal: bool = False
    """Whether the job's nodes are played by this computer."""


class Job(Struct, frozen=True):
    """A submitted pilot. Inside the user's own batch job it is a `local` process."""

    system: str
    id: str
