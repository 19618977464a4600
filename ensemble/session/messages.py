"""Defines what a client can ask of a session."""

from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ensemble.journal.jobs import job_directory
from ensemble.journal.pools import JobSettings, JobSize, Pools
from ensemble.journal.records import JobRequested, Record, WorkflowRevised
from ensemble.journal.state import SessionState
from ensemble.model.cause import Cause
from ensemble.model.graph import members_of
from ensemble.model.job import JobHandle
from ensemble.model.provenance import Provenance
from ensemble.model.states import PENDING
from ensemble.model.task import PipelineSpec, StageSpec, TaskSpec


class _Message(Struct, frozen=True, omit_defaults=True, tag=True, tag_field="request"):
    pass


class Cancel(_Message, frozen=True):
    """Cancels the tasks with these `uids`, or without any, the whole session."""

    reason: str
    uids: tuple[str, ...] | None = None


class Close(_Message, frozen=True):
    """Says that the script will bring no more work."""


class Update(_Message, frozen=True):
    """Holds all that a script has changed at one time, so that the pilot never acts on half of it.

    The keys are the uids of pipelines.
    """

    added: tuple[PipelineSpec, ...] = ()
    revised: dict[str, tuple[StageSpec | str, ...]] = {}
    suspended: dict[str, bool] = {}
    failed: dict[str, Cause] = {}
    answered: str | None = None
    """The pipeline whose callback has returned."""
    canceled: tuple[str, ...] = ()
    """The uids of tasks."""
    groups: dict[str, tuple[str, ...]] = {}


class Submit(_Message, frozen=True):
    """Adds tasks to the session. Whoever applies it gives them their uids."""

    tasks: tuple[TaskSpec, ...]
    groups: dict[str, tuple[str, ...]] = {}
    provenance: Provenance | None = None


class Revise(_Message, frozen=True):
    """Replaces the workflow with an edited one."""

    revision: WorkflowRevised
    before: tuple[Record, ...] = ()
    after: tuple[Record, ...] = ()
    """The records that go with it. They hold however far the tasks have got meanwhile."""
    submissions: int = 0
    """How many the session had when the edit was worked out."""
    by_script: bool = False
    """Whether its sender attends to the session from now on, and calls its callbacks."""

    def is_overtaken(self, state: SessionState) -> bool:
        """Returns whether the workflow is no longer the one that it was worked out for."""
        revision = self.revision
        if revision.number != state.revisions + 1:
            return True
        if revision.listed_uids().difference(revision.given_uids(), state.uids()):
            return True  # The last change of a script that has died has taken it out.
        return state.submissions > self.submissions and self._misses_a_dependent(state)

    def _misses_a_dependent(self, state: SessionState) -> bool:
        """Returns whether a task that was submitted since has been let go on a result that the edit replaces."""
        reruns = {uid for uids in self.revision.reruns.values() for uid in uids}
        later = [pipeline for pipeline in state.pipelines.values() if pipeline.spec.submitted][
            self.submissions :
        ]
        tasks = (task for pipeline in later for stage in pipeline.stages for task in stage.tasks)
        groups = {each.group for task in tasks if task.state != PENDING for each in task.spec.after}
        return any(not reruns.isdisjoint(members_of(group, state.groups)) for group in groups)

    def records_at(self, time: float) -> list[Record]:
        return [replace(record, time=time) for record in (*self.before, self.revision, *self.after)]


class Join(_Message, frozen=True):
    """Offers the session a batch job of the user's own, in which the `process` will start a pilot."""

    settings: JobSettings
    process: JobHandle
    pools: Pools
    """What the session gets, unless it has pools."""
    pool: str = ""
    """If given, the job takes only what a job of this pool may. Otherwise it takes any task that fits."""

    def request(self, now: float, number: int, session: str) -> JobRequested:
        """Returns the record that makes it the session's job of this number."""
        size = JobSize(self.settings.job.nodes, self.settings.job.minutes)
        return JobRequested(
            now, number, job_directory(number), self.process, session, self.pool, size, self.settings
        )


Message = Cancel | Close | Update | Submit | Revise | Join


class Request(NamedTuple):
    """Holds a message as it is sent. Each sender's are numbered from 1, and answered in that order."""

    sender: str
    number: int
    message: Message
