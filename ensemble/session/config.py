"""Defines `session.json`, which has all that the pilot needs besides the workflow.

Fields may be added, with defaults.
"""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from ensemble.journal.pools import JobSettings, Pools
from ensemble.model.job import JobRequest, Limits, closing_seconds
from ensemble.model.task import Transfer
from ensemble.scheduler.rules import Rules
from launch_methods.base import Settings
from resource_configs.topology import Topology

OnFailure = Literal["continue", "stop_pipeline", "abort"]
IDLE_TIMEOUT = 600
NO_IDLE_TIMEOUT = 10**9
"""The `idle_seconds` of a job that waits until its walltime."""


class Sizing(Struct, frozen=True):
    """Holds what it takes to fit a further job to the work that is left."""

    node: Topology
    rules: Rules
    least_nodes: int
    """Below this, the job would belong in another queue."""


class Location(Struct, frozen=True):
    """Gives the session's directory from one job on, until it is copied or moved."""

    first_job: int
    directory: str


class Config(Struct, frozen=True):
    """Holds the settings of a session, which the client writes and the pilot reads."""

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
    spares_files: bool = False
    """Whether staging must leave the files outside the session as they are, as in any rehearsal."""
    idle_seconds: float = 0
    """How long the pilot waits for more work, when all is done."""
    max_allocations: int = 1
    sizing: Sizing | None = None
    """None where a further job has to be as large as the first."""
    shared_data: tuple[Transfer, ...] = ()
    outputs: tuple[Transfer, ...] = ()
    locations: tuple[Location, ...] = ()
    """Where the session has been. Jobs of format 1 have none."""
    adaptive: bool = False
    """Whether a script may add tasks."""
    sid: str = ""
    wanted: dict[str, Any] | None = None
    """The resource description, for `ensemble resume`."""
    ends_with_client: bool = False
    """Whether the results are of use only to the script, as those of an Executor."""
    max_failures: int = 0
    """0 is no limit."""
    keeps_open: bool = False
    """Whether the pilot waits for work from anyone, so also without a client and after a failure that stops the run."""
    options: tuple[str, ...] = ()
    """The names of the options that have overridden the workflow. Their values may be secrets."""
    pools: Pools | None = None
    """What the journal is given when the session starts or is resumed. `job` and its like are then the first pool's."""
    incremental: bool = False
    """Whether the workflow says so itself, so that running it again continues this session."""

    @property
    def job_settings(self) -> JobSettings:
        return JobSettings(*(getattr(self, name) for name in JobSettings.__struct_fields__))

    def for_job(self, settings: JobSettings) -> "Config":
        """Returns the settings as one job of a session with pools has them."""
        return replace(self, **asdict(settings))

    @property
    def expects_tasks(self) -> bool:
        """Returns whether tasks are likely to be added, so that the pilot had better be ready for any."""
        return self.adaptive or self.keeps_open

    @property
    def logs_staging(self) -> bool:
        """Returns whether all that has been staged in the session is in its staging logs. Format 1 kept none."""
        return bool(self.locations) and self.locations[0].first_job == 1


def usable_seconds(minutes: int, local: bool) -> float:
    """Returns how much of a job's walltime its tasks can use."""
    return 60 * minutes - (0 if local else closing_seconds(60 * minutes))
