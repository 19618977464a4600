"""Defines the journal's records.

Stored sessions depend on them: fields may be added, with defaults, but not changed.
"""

from collections.abc import Container, Iterator
from typing import get_args

from msgspec import Struct

from ensemble.journal.pools import Closing, HoldKind, JobSettings, JobSize, Pools, Refusal
from ensemble.model.attempt import NO_END, AttemptEnd
from ensemble.model.cause import Cause
from ensemble.model.copies import counted_uids
from ensemble.model.job import JobHandle
from ensemble.model.provenance import Provenance
from ensemble.model.results import ResultRule, Results
from ensemble.model.shape import Shape
from ensemble.model.states import State
from ensemble.model.task import PipelineSpec, StageSpec, Sweep, TaskSpec, Values
from ensemble.scheduler.rules import Rules
from launch_methods.layout import Layout
from resource_configs.topology import Topology

FORMAT = 2


class AnyRecord(Struct, frozen=True, omit_defaults=True, tag=True, tag_field="record", gc=False):
    """All records derive from this. `isinstance` is many times quicker with it than with their union."""

    time: float


class SessionOpened(AnyRecord, frozen=True):
    format: int


class PipelineAdded(AnyRecord, frozen=True):
    pipeline: PipelineSpec


class GroupsDefined(AnyRecord, frozen=True):
    """Gives the members of groups, before any task names them. A group's name always stands for the same members."""

    groups: dict[str, tuple[str, ...]]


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


class RequestAnswered(AnyRecord, frozen=True):
    """A client's request has been applied, by the records of the same batch, or refused."""

    sender: str
    number: int
    refusal: str = ""
    too_late: bool = False
    """Whether it is refused only because the session has ended."""
    added: str = ""
    """The uid of the pipeline that has the tasks of a `Submit`."""
    job: int = 0
    """The number that the job of a `Join` has got."""


class ProvenanceNoted(AnyRecord, frozen=True):
    """Says how a submission was made. The state does not keep it, so that no summary has to."""

    provenance: Provenance


class CancelAccepted(AnyRecord, frozen=True):
    """These tasks, or without any the whole session, are being stopped, and must not go on in a later job."""

    cause: Cause
    uids: tuple[str, ...] | None = None


class ScriptFinished(AnyRecord, frozen=True):
    """The script will bring no more work."""


class PipelineEnded(AnyRecord, frozen=True):
    pipeline: str
    cause: Cause | None = None
    """Only where the pipeline itself has failed, as through its callback."""


class JobRecord(AnyRecord, frozen=True, kw_only=True):
    """All records about one job derive from this."""

    job: int = 0
    """The job's number. 0 stands for the latest job."""


class JobRequested(AnyRecord, frozen=True):
    """A process has taken it upon itself to submit the session's next job. With pools, any process may claim that."""

    number: int
    directory: str
    """Where the job's own files are, within the session."""
    submitter: JobHandle | None = None
    session: str = ""
    """The session's directory, as the job knows it. A copy of the session has another."""
    pool: str = ""
    size: JobSize | None = None
    """Only with pools."""
    own: JobSettings | None = None
    """Only for a job of the user's own, which its `submitter` has joined to the session."""


class JobSubmitted(JobRecord, frozen=True):
    handle: JobHandle
    directory: str = ""
    """Only in format 1, where it can differ from that of the request."""


class JobWithdrawn(AnyRecord, frozen=True):
    """The site's limit on jobs has refused the job that was to follow another, and it is as if never requested."""

    number: int


class JobEnded(JobRecord, frozen=True):
    """The job is over. Unless the session has ended, the tasks that it has cut off wait for another job."""

    cause: Cause | None = None
    refusal: Refusal = ""


class PilotStarted(JobRecord, frozen=True):
    host: str
    deadline: float | None = None
    allocated: float | None = None
    """When the job got its nodes. Only one that may have got less than its walltime says so."""


class NodesReady(JobRecord, frozen=True):
    nodes: tuple[str, ...]
    hardware: tuple[tuple[Topology, tuple[int, ...]], ...] = ()
    """Each kind of node, with the positions in `nodes` of those that are so."""
    rules: Rules | None = None


class NodeLost(JobRecord, frozen=True):
    """The job goes on without this node."""

    node: str

    @property
    def message(self) -> str:
        return f"Node {self.node} was lost; the run goes on without it."


class NodesSetAside(JobRecord, frozen=True):
    """From now on tasks avoid these nodes, and no others, since tasks keep failing there."""

    nodes: tuple[str, ...]


class DeadlineChanged(JobRecord, frozen=True):
    """The job's time limit has been changed, or has moved with a suspension."""

    deadline: float | None


class JobSuspended(JobRecord, frozen=True):
    """The batch system has stopped the job's processes, at `time`."""


class JobContinued(JobRecord, frozen=True):
    """The job's suspension has ended."""


class JobIdle(JobRecord, frozen=True):
    """A job that is kept open has nothing left to do, and waits so long for further work."""

    until: float


class PoolsDefined(AnyRecord, frozen=True):
    """From now on the session has these pools. With None it has one job at a time again, which owns the journal."""

    pools: Pools | None = None


class PoolHeld(AnyRecord, frozen=True):
    """Says why a pool submits no further job, in place of what was said before."""

    pool: str
    kind: HoldKind = ""
    message: str = ""
    until: float | None = None
    """When it tries again, if time alone decides that."""
    job: int = 0
    """The number of the job whose refusal or failure it waits after, if any."""


class CoordinatorMoved(AnyRecord, frozen=True):
    """This job's pilot coordinates the session from now on. With 0 the role is free."""

    job: int = 0
    preparer: JobHandle | None = None
    """A client that is making the session ready. No job may be requested until it has finished, or died."""


class JobHeard(JobRecord, frozen=True):
    """The job's own journal has been copied into the session's up to here, by the records of the same batch."""

    segment: str
    offset: int
    checksum: int
    latest: float
    """The time of the last of those records, which is by the job's clock."""


class JobClosing(JobRecord, frozen=True):
    """The job takes no more work, and is to end. The coordinator orders that, or the job's pilot reports it."""

    why: Closing
    cause: Cause | None = None


class JobShrinking(JobRecord, frozen=True):
    """Orders a job to give back its idle nodes, until it has no more than so many. With 0 it keeps all."""

    nodes: int


class NodesReleased(JobRecord, frozen=True):
    """The batch system has taken these nodes back, and the job goes on without them."""

    nodes: tuple[str, ...]


class TasksAssigned(JobRecord, frozen=True):
    """Orders a job to run these waiting tasks. It holds each until it ends or returns that, or has itself ended."""

    uids: tuple[str, ...]
    turns: tuple[int, ...] = ()
    ways: tuple[float, ...] = ()
    """Both give each task its place in the session's line, which it keeps in the job's. Ways of 0 are left out."""


class TasksRecalled(JobRecord, frozen=True):
    """Orders a job to return these tasks, as soon as they wait for a place. With `stop`, it ends their attempts."""

    uids: tuple[str, ...]
    stop: bool = False


class TasksReturned(JobRecord, frozen=True):
    """The job holds these tasks no longer, and has no process of theirs. They wait for another."""

    uids: tuple[str, ...]
    cause: Cause | None = None
    """Of the attempts that were still open. They cost no retry."""
    unfit: bool = False
    """Whether they can never run on its nodes."""


class MovesAssigned(JobRecord, frozen=True):
    """Orders a job to move the files of the first so many replaced results aside."""

    count: int


class StageOpened(AnyRecord, frozen=True):
    """The next stage of this pipeline has begun. Its tasks with `after` stay pending."""

    pipeline: str


class TasksReleased(AnyRecord, frozen=True):
    """All that these tasks of open stages come after has ended, so they wait for a place."""

    uids: tuple[str, ...]
    sweeps: tuple[tuple[str, int], ...] = ()
    """The first uid and the size of each sweep whose pending copies are all released too."""


class InputsStaged(AnyRecord, frozen=True):
    uid: str


class TaskStarted(AnyRecord, frozen=True):
    """An attempt has begun."""

    uid: str
    layout: Layout
    job: int = 0
    """The number of the job that runs it. 0 stands for the latest job."""


class TaskRetried(AnyRecord, frozen=True):
    """An attempt has failed, and the task waits again."""

    uid: str
    end: AttemptEnd
    excused: bool = False
    """Whether the fault was not the task's, and so does not count against its `retries`."""
    shape: Shape | None = None
    """What the task asks for from now on, if `retry_memory` has changed that."""


class OutputsDue(AnyRecord, frozen=True):
    """The command is over, and is not run again. The task ends when its outputs have been staged."""

    uid: str
    end: AttemptEnd


class TaskRevised(AnyRecord, frozen=True):
    """The user has repaired a task that is not done. It runs again."""

    task: TaskSpec


class TaskDescribed(AnyRecord, frozen=True):
    """Replaces those fields of a task's spec that only the table of results depends on. Nothing runs again."""

    uid: str
    values: Values = ()
    other_columns: Values = ()
    metadata: str = ""
    results: tuple[ResultRule, ...] = ()


class ResultsTaken(AnyRecord, frozen=True):
    """The results of a task that is done have been taken again from its stored output, by other rules."""

    uid: str
    results: Results | None = None


class WorkflowRevised(AnyRecord, frozen=True):
    """Replaces the workflow with an edited one. A task that keeps its uid keeps its state, unless it `reruns`.

    Tasks that were cut off are pending again.

    Submitted pipelines stay. Any other task that is not listed has left the workflow. No task that leaves or reruns
    may still have a process.
    """

    number: int
    """Revisions are counted from 1, so that one cannot overtake another."""
    pipelines: tuple[PipelineSpec, ...]
    """With their stages, but without tasks."""
    members: dict[str, tuple[str | tuple[str, int], ...]]
    """The uids of each stage's tasks, by the stage's uid. A pair stands for so many uids that count on from one."""
    tasks: tuple[TaskSpec, ...] = ()
    """Those that are new, or differ in any way."""
    reruns: dict[str, tuple[str, ...]] = {}
    """The tasks that start over, by the reason that people are given."""
    kept: tuple[str, ...] = ()
    """The tasks that are no longer outdated, by the user's word."""
    left_out: tuple[str, ...] = ()
    """The tasks that would be pending, but are canceled, since the user has asked only for others."""
    called_back: tuple[str, ...] = ()
    """The stages whose callbacks have returned."""
    uids_used: dict[str, int] = {}
    """For pipelines, stages and tasks, a number from which on no uid has ever been in the session."""
    origin: str = ""
    """The workflow's folder, by the path that the specs have."""
    moved: tuple[TaskSpec, ...] = ()
    """If that path is new, the earlier specs with it in place of the old one. They are put in before all else."""
    returning: dict[str, tuple[int, int]] = {}
    """The `revision` and `fresh_starts` of each new task whose uid, which a script has chosen, has been here before."""
    dormant: tuple[str, ...] = ()
    """The pipelines of a script's other `run()`s. They have ended, whatever callbacks they have not called."""
    sweeps: tuple[Sweep, ...] = ()
    """Further such tasks. Each sweep is within one pair of `members`."""

    def uids_in(self, stage: str) -> list[str]:
        runs = ((each, 1) if isinstance(each, str) else each for each in self.members[stage])
        return [uid for run in runs for uid in counted_uids(*run)]

    def listed_uids(self) -> set[str]:
        return {uid for stage in self.members for uid in self.uids_in(stage)}

    def given_uids(self) -> set[str]:
        """Returns the uids of its `tasks` and `sweeps`."""
        swept = (uid for sweep in self.sweeps for uid in counted_uids(sweep.model.uid, sweep.size))
        return {*(task.uid for task in self.tasks), *swept}

    def given_tasks(self, among: Container[str]) -> Iterator[TaskSpec]:
        """Yields those of its `tasks`, and of the copies of its `sweeps`, that have these uids."""
        yield from (task for task in self.tasks if task.uid in among)
        for sweep in self.sweeps:
            uids = counted_uids(sweep.model.uid, sweep.size)
            yield from (sweep.copy(position) for position, uid in enumerate(uids) if uid in among)


class TasksOutdated(AnyRecord, frozen=True):
    """These tasks lack the result that one before them is yet to give. An incremental run repeats them."""

    uids: tuple[str, ...]


class MovedAside(AnyRecord, frozen=True):
    """The files of so many replaced results, counted from the session's first, are out of the way."""

    count: int


class TaskEnded(AnyRecord, frozen=True):
    uid: str
    state: State
    end: AttemptEnd = NO_END


class Notice(AnyRecord, frozen=True):
    """A warning for the user."""

    message: str
    topic: str = ""
    """What it is about, for code that has to know."""


class SessionEnded(AnyRecord, frozen=True):
    """No further job follows. Tasks that have not ended by now end with the session, for its cause."""

    state: State
    cause: Cause | None = None


class SessionResumed(AnyRecord, frozen=True):
    """A session that had ended goes on. Tasks that were cut off or skipped are to run after all."""

    retry_failed: bool = False
    automatic: bool = False
    """Whether its script has only brought more work, so that what was skipped stays so."""
    only_new: bool = False
    """Whether it goes on only for tasks that are added, so that all others stay as they have ended."""


Record = (
    SessionOpened
    | PipelineAdded
    | GroupsDefined
    | StagesRevised
    | PipelineSuspended
    | CallbackDue
    | CallbackReturned
    | RequestAnswered
    | ProvenanceNoted
    | CancelAccepted
    | ScriptFinished
    | PipelineEnded
    | JobRequested
    | JobSubmitted
    | JobWithdrawn
    | JobEnded
    | PilotStarted
    | NodesReady
    | NodeLost
    | NodesSetAside
    | DeadlineChanged
    | JobSuspended
    | JobContinued
    | JobIdle
    | PoolsDefined
    | PoolHeld
    | CoordinatorMoved
    | JobHeard
    | JobClosing
    | JobShrinking
    | NodesReleased
    | TasksAssigned
    | TasksRecalled
    | TasksReturned
    | MovesAssigned
    | StageOpened
    | TasksReleased
    | InputsStaged
    | TaskStarted
    | TaskRetried
    | OutputsDue
    | TaskRevised
    | TaskDescribed
    | ResultsTaken
    | WorkflowRevised
    | TasksOutdated
    | MovedAside
    | TaskEnded
    | Notice
    | SessionEnded
    | SessionResumed
)
RECORD_TYPES = frozenset(get_args(Record))
"""Tells records from other objects, in half the time of `isinstance`."""
