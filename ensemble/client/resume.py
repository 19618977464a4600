"""Takes up an ended session. `ensemble resume`, incremental runs and scripts all do that through `go_on`."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from ensemble import terminal
from ensemble.client import files, provenance, repairs
from ensemble.client.follow import Follower
from ensemble.client.job import rehearse, shared_nodes, target
from ensemble.client.job.request import RunRequest
from ensemble.client.job.target import JobPlan
from ensemble.client.python import runner
from ensemble.client.session_client import SessionClient, cannot_write, has_another_client
from ensemble.client.submit import check_system
from ensemble.collector import collector_paused
from ensemble.exceptions import Refused
from ensemble.journal.outlook import Outlook
from ensemble.journal.queries import has_work, lacks_nothing
from ensemble.journal.records import (
    MovedAside,
    Notice,
    Record,
    ResultsTaken,
    SessionEnded,
    SessionResumed,
    TaskDescribed,
    TaskEnded,
    WorkflowRevised,
)
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import StageState
from ensemble.model import copies
from ensemble.model.attempt import AttemptEnd
from ensemble.model.cause import Cause
from ensemble.model.states import CANCELED, DONE, FAILED
from ensemble.model.task import PipelineSpec, Sweep, SweptTasks, TaskSpec
from ensemble.session import relocation, replaced, snapshot, stored_templates
from ensemble.session.config import IDLE_TIMEOUT, Config
from ensemble.session.directory import Session
from ensemble.session.ownership import SessionJournal
from ensemble.text import printable
from ensemble.workflow.compile import Workflow
from ensemble.workflow.fields import validated
from ensemble.workflow.resource import ResourceDescription


class Changes(NamedTuple):
    """Holds what is to change in a session as it is taken up."""

    repairs: Sequence[Record] = ()
    retry_failed: bool = False
    later: Sequence[Record] = ()
    """The records that need the tasks which were cut off to be pending again."""
    automatic: bool = False
    """Whether a script has only come to its next `run()`."""

    def records(self, now: float) -> list[Record]:
        return [*self.repairs, SessionResumed(now, self.retry_failed, self.automatic), *self.later]


class Resumed(NamedTuple):
    job_plan: JobPlan
    warnings: list[str]
    """Those that have been recorded."""


def go_on(
    client: SessionClient,
    request: RunRequest,
    changes: Changes,
    start_heartbeat: Callable[[Session], None],
    before_submitting: Callable[[JobPlan], object],
    has_script: bool = False,
) -> Resumed | None:
    """Applies the changes to a session whose last job is gone, and submits a job for what is then left.

    If nothing is, it takes what needs no job, and returns None. What it refuses leaves the session as it was.
    """
    session, records = client.session, changes.records(time.time())
    state = trial_state(session, records, client.journal)
    if not has_script:
        check_needs_no_script(session, state, request.on_failure)
    try:
        relocation.follow_move(session, state)
    except OSError as error:
        raise cannot_write(session, error) from None
    if not has_work(state, request.on_failure):
        _go_on_without_job(client, request, changes, state)
        return None
    job_plan = resolve(session, request, state)
    before_submitting(job_plan)
    now = time.time()
    if not _has_revision(changes):  # An edit has seen to them itself.
        records += repairs.outdated(client.state, state, now)
    records += provenance.records(request)
    records += (Notice(now, warning) for warning in job_plan.warnings)

    def prepare() -> None:
        session.client_heartbeat.unlink(missing_ok=True)
        files.share_again(session, job_plan.config)
        move_replaced_aside(client)
        snapshot.write(session.code)
        runner.renew(session)
        start_heartbeat(session)

    client.resume(records, job_plan.config, prepare, attached=job_plan.setting == "attached")
    return Resumed(job_plan, [record.message for record in records if isinstance(record, Notice)])


def work_left(state: SessionState, on_failure: str) -> list[PipelineSpec]:
    """Returns the pipelines with only the tasks that can still run. They serve only to size and check the job."""
    pipelines, outlook = [], Outlook(state, on_failure)
    for pipeline in state.pipelines.values():
        ahead = pipeline.stages if pipeline.spec.services else outlook.stages(pipeline)
        stages = tuple(msgspec.structs.replace(stage.spec, tasks=_left_in(stage, outlook)) for stage in ahead)
        if stages:
            pipelines.append(msgspec.structs.replace(pipeline.spec, stages=stages))
    return pipelines


def _left_in(stage: StageState, outlook: Outlook) -> tuple[TaskSpec, ...] | SweptTasks:
    found = {
        task.index: Sweep(msgspec.structs.replace(task.spec, inputs=()) if task.staged else task.spec)
        for task in outlook.objects(stage)
    }
    if isinstance(tasks := stage.tasks, list):
        return tuple(each.model for each in found.values())
    for each in (each for each in tasks.sweeps if each.rest.ended is None):
        for run in tasks.rest_of(each):
            index = tasks.first + run.start
            for part in copies.cut(each.sweep, run.start - each.start, run.stop - each.start):
                found[index] = part
                index += part.size
    return SweptTasks(tuple(found[index] for index in sorted(found)))


def check_needs_no_script(session: Session, state: SessionState, on_failure: str) -> None:
    """Refuses a session that cannot go on without its script."""
    if session.config().ends_with_client:
        raise Refused(
            f"{session.name} is an Executor's session, and nobody could take the results of its calls. "
            "Run the script again; for calls that can be resumed, use Task(function=...)."
        )
    outlook = Outlook(state, on_failure)
    ahead = (stage for pipeline in state.pipelines.values() for stage in outlook.stages(pipeline))
    if stage := next((stage for stage in ahead if stage.spec.callback and not stage.called_back), None):
        raise Refused(
            f"{stage.path} has a callback, which only its script can run. Start the script again, with "
            f"AppManager(resume={session.name!r}) and the same workflow."
        )


def stored_request(session: Session) -> RunRequest:
    """Returns the request that the session's settings stand for, with an empty workflow."""
    config = session.config()
    wanted = validated(
        ResourceDescription, config.wanted or {"resource": config.resource}, str(session.config_file)
    )
    return RunRequest(
        name=config.name,
        workflow=Workflow([]),
        resource=wanted,
        origin=Path(config.origin),
        on_failure=config.on_failure,
        resource_place=f"{session.config_file}: ",
        max_allocations=config.max_allocations,
        max_failures=config.max_failures,
        idle_timeout=config.pools.idle_seconds if config.pools else IDLE_TIMEOUT,
        options=config.options,
    )


def resolve(session: Session, request: RunRequest, state: SessionState) -> JobPlan:
    """Returns the job for what is left in `state`. What `request` does not say about the session stays as it was."""
    before = session.config()
    workflow = replace(request.workflow, pipelines=work_left(state, request.on_failure), shared_data=[])
    job_plan = resolve_again(before, replace(request, workflow=workflow))
    config: Config = msgspec.structs.replace(
        job_plan.config,
        name=before.name,
        created=before.created,
        sid=before.sid,
        locations=(relocation.present_location(session, state),),
        adaptive=job_plan.config.adaptive or before.adaptive,
    )
    config = files.with_lists(config, before, request)
    check_system(job_plan)
    workflow.prepare(threading.Event())
    return replace(job_plan, config=config)


def resolve_again(before: Config, request: RunRequest, here: bool = True) -> JobPlan:
    """Returns the jobs for a request in a session that has had these settings."""
    if before.adaptive and before.job.system != "local":
        request = replace(request, resource=_at_the_same_size(request.resource, before))
    request = replace(request, adaptive=before.expects_tasks)
    rehearsed = before.rehearsal or before.spares_files
    return rehearse.resolve_here(request) if rehearsed else target.resolve(request, here)


def _at_the_same_size(wanted: ResourceDescription, before: Config) -> ResourceDescription:
    """Gives the jobs that are sized by their tasks the size that they have had, since a script may add such again."""
    had = {"": before.job} | {
        pool.name: pool.settings.job for pool in (before.pools.pools if before.pools else ())
    }
    sizes: dict[str, dict[str, int | None]] = {}
    for name, job in wanted.by_pool().items():
        if name in had and not (job.nodes or job.cpus or job.gpus):
            size = shared_nodes.size_of(had[name], had[name].nodes)
            is_alike = job.exclusive == (had[name].part is None)
            sizes[name] = {key: size[key] for key in size if is_alike and size[key] and not getattr(job, key)}
    if not wanted.pools:
        return wanted.model_copy(update=sizes.get("", {}))
    pools = {name: own | sizes.get(name, {}) for name, own in wanted.pools.items()}
    return wanted.model_copy(update={"pools": pools})


def _has_revision(changes: Changes) -> bool:
    return any(isinstance(record, WorkflowRevised) for record in changes.later)


def records_without_job(
    state: SessionState, changes: Changes, trial: SessionState, now: float
) -> list[Record]:
    """Returns what an ended session takes of the changes if `trial`, its state after them, has no task that can run."""
    if not _has_revision(changes):
        return [each for each in changes.repairs if isinstance(each, TaskDescribed | ResultsTaken)]
    unfinished = trial.unfinished_tasks()
    if state.state == DONE and all(
        task.stage.pipeline.spec.services and task.spec.uid in state.tasks for task in unfinished
    ):
        return list(changes.later)
    skipped = AttemptEnd(
        cause=Cause("skipped", "the tasks that it comes after are not done, and will not run")
    )
    ends = [
        TaskEnded(now, task.spec.uid, DONE)
        if task.stage.pipeline.spec.services
        else TaskEnded(now, task.spec.uid, CANCELED, skipped)
        for task in unfinished
    ]
    succeeded = lacks_nothing(trial, to_be_done=sum(end.state == DONE for end in ends))
    return [*changes.records(now), *ends, SessionEnded(now, DONE if succeeded else FAILED)]


def commit_without_job(client: SessionClient, records: list[Record]) -> None:
    """Commits records to an ended session, unless another client has come first, and moves aside what they replace."""
    state = client.state
    before = len(state.jobs), state.revisions, state.role

    def decide() -> list[Record]:
        if records and (state.ended is None or (len(state.jobs), state.revisions, state.role) != before):
            raise has_another_client(client.session)
        return records

    try:
        stored_templates.store(client.session, records)
        client.journal.commit(decide)
        move_replaced_aside(client)
    except OSError as error:
        raise cannot_write(client.session, error) from None


def _go_on_without_job(
    client: SessionClient, request: RunRequest, changes: Changes, trial: SessionState
) -> None:
    """Takes an edit, what the table of results needs, and the run's lists, although no task is left to run."""
    if records := records_without_job(client.state, changes, trial, time.time()):
        records += provenance.records(request)
    take_lists(client.session, request)
    commit_without_job(client, records)
    for record in (*changes.repairs, *changes.later):
        if isinstance(record, Notice):
            terminal.say(f"warning: {printable(record.message)}")


def take_lists(session: Session, request: RunRequest, for_tasks: bool = False) -> None:
    """Gives a session the request's `shared_data` and `outputs`, and leaves its other settings.

    If that is `for_tasks` that are about to run, it also copies the files that have changed under the same entries.
    """
    before = session.config()
    config = files.with_lists(msgspec.structs.replace(before, origin=str(request.origin)), before, request)
    has_changed = (config.shared_data, config.outputs) != (before.shared_data, before.outputs)
    try:
        if has_changed or for_tasks:
            files.share_again(session, config)
        if has_changed or (config.origin != before.origin and not for_tasks):
            session.write_config(config)
    except OSError as error:
        raise cannot_write(session, error) from None


def move_replaced_aside(client: SessionClient) -> None:
    """Moves the files of replaced results aside, which spares the job that. No job may be queued or running."""
    state, jobs = client.state, len(client.state.jobs)
    if (count := state.replaced_count) > state.moved_aside_count:
        replaced.carry_out(client.session, replaced.moves_due(client.session, state))
        client.journal.commit(
            lambda: [MovedAside(client.session.host.time(), count)] if len(state.jobs) == jobs else []
        )


@collector_paused()
def trial_state(
    session: Session, records: Sequence[Record], known: SessionJournal | None = None
) -> SessionState:
    """Returns the state that the session would have after the records that resume it.

    What the `known` journal has read is not read again.
    """
    journal = known.copy() if known else SessionJournal(session)
    journal.read_all()
    if journal.state.ended is None:
        raise has_another_client(session)
    if any(isinstance(each, WorkflowRevised) and each.number <= journal.state.revisions for each in records):
        raise has_another_client(session)
    journal.assume(records)
    return journal.state


def renew(follower: Follower, job_plan: JobPlan, start_heartbeat: Callable[[Session], None]) -> None:
    """Submits a further job for a script that has more work after its session has ended."""
    client, session = follower.client, follower.session

    def prepare() -> None:
        snapshot.write(session.code)
        runner.renew(session)
        start_heartbeat(session)

    client.await_the_end(follower.signals.stop)
    records = [SessionResumed(time.time(), automatic=True)]
    client.resume(records, job_plan.config, prepare, attached=job_plan.setting == "attached")
