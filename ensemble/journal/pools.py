"""Describes the kinds of job that a session may have at once. The journal holds these: only add fields."""

from typing import Literal

from msgspec import Struct

from ensemble.model.job import JobRequest, Limits
from ensemble.scheduler.rules import Rules
from launch_methods.base import Settings
from resource_configs.topology import Topology


class JobSettings(Struct, frozen=True, omit_defaults=True):
    """Holds the fields of a session's settings in which its jobs can differ. `session/config.py` describes them."""

    job: JobRequest
    launch: Settings
    topology: Topology | None
    share_cores: bool
    limits: Limits = Limits()
    worker_options: tuple[str, ...] = ()
    mps: bool = False


class Pool(Struct, frozen=True, omit_defaults=True):
    """Describes one kind of job."""

    name: str
    """Empty for the one pool of a resource description without `pools`."""
    settings: JobSettings
    """Its `job` is the largest that may be asked for."""
    node: Topology
    """What a job is expected to get of each node."""
    rules: Rules
    least_nodes: int = 1
    """Below this, the job would belong in another queue."""
    max_jobs: int = 1
    shrink: bool = False
    node_share: float = 1
    """The part of each node that counts as node hours. It is less than 1 only on shared nodes."""


class Pools(Struct, frozen=True, omit_defaults=True):
    """Holds all that decides which jobs a session submits."""

    pools: tuple[Pool, ...]
    """Empty if it has only the jobs that join it."""
    max_allocations: int = 0
    max_node_hours: float = 0
    """For both, 0 is no limit."""
    idle_seconds: float = 0
    """How long an idle job waits while its pool has work to come."""
    counts_every_job: bool = False
    """Whether `max_allocations` also counts the jobs that end idle or are preempted, as it does without `pools`."""

    def named(self, name: str) -> Pool | None:
        return next((pool for pool in self.pools if pool.name == name), None)


class JobSize(Struct, frozen=True, omit_defaults=True):
    """Holds what one job of a pool asks for. `nodes` for `minutes` is the most that it can cost."""

    nodes: int
    minutes: int | None = None
    min_nodes: int = 0
    min_minutes: int = 0
    """For both, 0 is no less than all."""
    after: int = 0
    """The number of the job that has to end before this one starts, if any."""
    node_share: float = 1


Closing = Literal["idle", "unneeded", "session", "own"]
"""Why a job takes no more work: it has none; it is queued for none; its session is ending; its pilot has said so."""

Refusal = Literal["", "limit", "other"]
"""Why the batch system has not taken a job: for the site's limit on a user's jobs, or for anything else."""

HoldKind = Literal[
    "", "no_work", "enough", "max_jobs", "site_limit", "max_allocations", "max_node_hours", "backing_off", "paused"
]  # fmt: skip
"""Why a pool submits no further job. It is empty where nothing holds it back."""
