"""Holds what the journal says about each of a session's jobs."""

from dataclasses import dataclass, field, replace

from ensemble.journal import records
from ensemble.journal.pools import JobSettings, JobSize, Refusal
from ensemble.model import states
from ensemble.model.cause import Cause
from ensemble.model.job import JobHandle, closing_seconds
from ensemble.model.states import CANCELED, DONE, FAILED, QUEUED, RUNNING, SUSPENDED, State
from ensemble.scheduler.rules import Rules
from resource_configs.topology import Topology


@dataclass(slots=True)
class Job:
    """Holds the life of one batch job, or of one pilot on this computer, from its request to its end."""

    number: int
    """Jobs are counted from 1."""
    submitted: float
    directory: str
    """Where its own files are, within the session."""
    submitter: JobHandle | None = None
    """The process that has asked for it."""
    session: str = ""
    """The directory of the session that it works for."""
    pool: str = ""
    state: State = QUEUED
    handle: JobHandle | None = None
    """What the batch system calls it. None until it has been submitted."""
    host: str = ""
    """Where its pilot runs."""
    started: float | None = None
    """When its pilot started."""
    ready: float | None = None
    """When its nodes could take tasks."""
    ended: float | None = None
    cause: Cause | None = None
    deadline: float | None = None
    """When its pilot will stop the tasks."""
    nodes: tuple[str, ...] = ()
    hardware: tuple[tuple[Topology, tuple[int, ...]], ...] = ()
    """Each kind of node, with the positions in `nodes` of those that are so."""
    rules: Rules | None = None
    lost: dict[str, float] = field(default_factory=dict)
    """When each node was lost."""
    set_aside: frozenset[str] = frozenset()
    """The nodes that tasks avoid at present."""
    suspensions: list[tuple[float, float | None]] = field(default_factory=list)
    """From when until when the batch system had stopped it."""
    idle_until: float | None = None
    """When it ends for want of work. That holds only while no task is unfinished."""
    next_was_refused: bool = False
    """Whether the site's limit on jobs has refused the one that was to follow it."""
    size: JobSize | None = None
    """What it has asked for. This field and those below are only for sessions with pools."""
    settings: JobSettings | None = None
    """Its pool's, as they were when it was requested; or those with which it has joined."""
    is_joined: bool = False
    """Whether it is the user's own, which the session neither submits nor cancels."""
    refusal: Refusal = ""
    heard: records.JobHeard | None = None
    closing: records.JobClosing | None = None
    """The first such record."""
    shrinks_to: int = 0
    released: dict[str, float] = field(default_factory=dict)
    """When each node was given back."""
    moves: int = 0
    """The `count` of its last `MovesAssigned`."""
    has_run_a_task: bool = False
    has_own_log: bool = False
    """Whether its pilot prints to the job's directory. Hosts that append to one file overwrite each other."""
    has_ended_a_task: bool = False
    setup_seconds: float = 0
    """How long it had held its nodes when its pilot started, to judge by its deadline."""
    jobs_at_end: int = 0
    """How many jobs had been requested when it ended. That orders ends and requests without a clock."""

    @property
    def id(self) -> str | None:
        """Returns the name by which users know it, once it has been submitted."""
        handle = (self.is_joined and self.handle and self.handle.inside) or self.handle
        return handle.id if handle else None

    @property
    def has_pilot(self) -> bool:
        """Returns whether its pilot has started and its end is not recorded, so that the pilot may be at work."""
        return self.started is not None and self.ended is None

    @property
    def takes_work(self) -> bool:
        return self.ready is not None and self.state == RUNNING and self.closing is None

    def may_take(self, pool: str) -> bool:
        """Returns whether a task with this `pool` may run in it."""
        return pool in ("", self.pool) or (self.is_joined and not self.pool)

    def with_handle(self, handle: JobHandle | None) -> "Job":
        """Returns the job as it will be once the journal has its id."""
        return replace(self, handle=self.handle or handle)

    def apply(self, record: records.JobRecord) -> None:
        """Applies a record about this job."""
        match record:
            case records.JobSubmitted():
                self.handle, self.directory = record.handle, record.directory or self.directory
            case records.JobEnded():
                self.move(outcome_of(record.cause))
                self.ended, self.cause = record.time, record.cause
                self.refusal = record.refusal
            case records.PilotStarted():
                self.move(RUNNING)
                self.host, self.started, self.deadline = record.host, record.time, record.deadline
                self.setup_seconds = _setup_seconds(self.size, record)
            case records.NodesReady():
                self.ready, self.nodes = record.time, record.nodes
                self.hardware, self.rules = record.hardware, record.rules
            case records.NodeLost():
                self.lost[record.node] = record.time
            case records.NodesSetAside():
                self.set_aside = frozenset(record.nodes)
            case records.DeadlineChanged():
                self.deadline = record.deadline
            case records.JobIdle():
                self.idle_until = record.until
            case records.JobHeard():
                self.heard = record
            case records.JobClosing():
                self.closing = self.closing or record
            case records.JobShrinking():
                self.shrinks_to = record.nodes
            case records.NodesReleased():
                self.released |= dict.fromkeys(record.nodes, record.time)
            case records.MovesAssigned():
                self.moves = record.count
            case records.JobSuspended():
                self.move(SUSPENDED)
                self.suspensions.append((record.time, None))
            case records.JobContinued():
                self.move(RUNNING)
                self.suspensions[-1] = self.suspensions[-1][0], record.time

    def move(self, state: State) -> None:
        self.state = states.checked("job", self.number, self.state, state)


def _setup_seconds(size: JobSize | None, start: records.PilotStarted) -> float:
    if not (size and size.minutes and start.deadline):
        return 0
    left = start.deadline - start.time
    # The closing time is a share of what was left with it.
    missing = max(0, 60 * size.minutes - left - closing_seconds(left + closing_seconds(left)))
    if not size.min_minutes:
        return missing
    # A job that fills a gap may have got fewer minutes, but whole ones. The batch system's clock tells how many.
    waited = max(0, start.time - start.allocated) if start.allocated else missing % 60
    return min(missing, missing % 60 + 60 * max(0, round((waited - missing % 60) / 60)))


def outcome_of(cause: Cause | None) -> State:
    """Returns the final state of a job or a session that ends for this cause."""
    if cause is None:
        return DONE
    return CANCELED if cause.kind == "canceled" else FAILED


def job_directory(job: int | str) -> str:
    """Returns the directory of the job with this number, or of the successor with this name."""
    return f"jobs/{job}"
