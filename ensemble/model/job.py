"""Describes a batch job: what is asked of the batch system, and what it has queued. Stored sessions hold these."""

from typing import Literal

from msgspec import Struct

from resource_configs.own_options import Replacements

MIRROR_VARIABLES = ("ENSEMBLE_RABBITMQ_URL", "ENSEMBLE_MONGODB_URL")
"""They hold passwords, and so are kept from sessions, jobs and tasks."""


class Limits(Struct, frozen=True, omit_defaults=True):
    """Holds the site's caps on launcher calls; 0 is none."""

    concurrent: int = 0
    per_node: int = 0
    multi_node: int = 0
    """As `per_node`, counting only the calls that span several nodes."""


class NodePart(Struct, frozen=True, omit_defaults=True):
    """Holds what a job on shared nodes asks of each."""

    cpus: int
    """The hardware threads of `cores`, at the job's SMT level."""
    cores: int
    gpus: int = 0
    memory_mb: int = 0
    """0 leaves it to the site."""
    share: float = 1
    """The largest of its shares of a node's cores, GPUs and memory."""


class JobRequest(Struct, frozen=True, omit_defaults=True):
    """Holds what is asked of the batch system. Text in it is one printable line."""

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
    replace_options: Replacements = ()
    """The machine file's changes to the options that the batch system's header adds to `directives`."""
    machine: str = ""
    """What an `extends:` line calls the machine."""
    users_options: tuple[str, ...] = ()
    """Those of `directives` that the user or the machine file has written out."""
    mark: str = ""
    """What the job is known by if the batch system does not give its id. Each submission has its own."""
    submit_from_jobs: bool = True
    """Whether the pilot can submit a further job. If not, the client does."""
    min_nodes: int = 0
    min_minutes: int = 0
    """The least that the job would start with, where the batch system can be told. 0 is no less than all."""
    after: str = ""
    """The id of a job that has to end, in any way, before this one starts."""
    queue: str = ""
    """The name under which the site counts it, where that is known."""
    max_submitted: int = 0
    """How many jobs a user may have in that queue, waiting or running. 0 is no known limit."""
    allows_chains: bool = True
    """Whether the queue's rules let one job follow another by itself."""
    part: NodePart | None = None
    """None for whole nodes."""

    @property
    def node_share(self) -> float:
        """Returns the part of each node that counts as node hours."""
        return self.part.share if self.part else 1


class JobHandle(Struct, frozen=True, omit_defaults=True):
    """Names a batch job for its batch system, or a `local` process, as a pilot is inside the user's own job."""

    system: str
    id: str
    nodes: int = 0
    cluster: str = ""
    """The Slurm cluster whose id that is."""
    marks: tuple[str, ...] = ()
    """Texts of which Slurm shows at least one for this job, and none for another job with its id."""
    inside: "JobHandle | None" = None
    """For a `local` process, the batch job that it is part of. Other hosts can ask only about that."""


def closing_seconds(seconds: float) -> float:
    """Returns how long before the end of a batch job of this length the pilot stops its tasks."""
    return min(max(seconds / 60, 12), 60)
