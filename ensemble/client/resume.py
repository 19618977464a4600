"""Takes up a session where it stopped.

`ensemble resume` and a script go the same way: `SessionClient.await_the_end`, `records_to_resume`, `next_job` and
`reopen`. They differ in where the `repairs` come from, and a script has its callbacks replayed first.
"""

import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from ensemble import terminal
from ensemble.client import files, provenance
from ensemble.client.follow import Follower
from ensemble.client.job import rehearse, target
from ensemble.client.job.target import JobPlan, RunRequest
from ensemble.client.results_again import results_again
from ensemble.client.session_client import SessionClient, cannot_write, has_another_client
from ensemble.client.submit import check_system
from ensemble.exceptions import Refused
from ensemble.journal.outlook import Outlook
from ensemble.journal.queries import has_work
from ensemble.journal.records import (
    GroupsDefined,
    Notice,
    Record,
    ResultsTaken,
    SessionResumed,
    TaskDescribed,
    TaskRevised,
)
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState
from ensemble.model.states import PENDING
from ensemble.model.task import PipelineSpec, TaskSpec
from ensemble.session import relocation, snapshot
from ensemble.session.config import Config
from ensemble.session.directory import Session
from ensemble.session.ownership import SessionJournal
from ensemble.states import DONE
from ensemble.text import count, printable
from ensemble.workflow.compile import Workflow
from ensemble.workflow.fields import validated
from ensemble.workflow.references import path_of
from ensemble.workflow.resource import ResourceDescription


def records_to_resume(repaired: Sequence[Record], retry_failed: bool) -> list[Record]:
    return [*repaired, SessionResumed(time.time(), retry_failed)]


def new_groups(state: SessionState, groups: Mapping[str, tuple[str, ...]]) -> list[Record]:
    """Returns the record that defines those of the groups which the session does not have, if there are any."""
    new = {name: members for name, members in groups.items() if name not in state.groups}
    return [GroupsDefined(time.time(), new)] if new else []


def repairs(session: Session, tasks: Sequence[tuple[TaskState, TaskSpec]]) -> list[Record]:
    """Returns the records that bring changed tasks up to date.

    `tasks` has each task as it was run and as it is written now. One that is done is kept, with a notice.
    """
    now = time.time()
    changed = [(task, spec) for task, spec in tasks if spec != task.spec]
    records = results_again(session, tasks)
    for task, spec in changed:
        is_same_run = _run(spec) == _run(task.spec)
        if task.state != DONE and not is_same_run:
            records.append(TaskRevised(now, spec))
            continue
        # Results that are kept from another command must not appear under the new one's values.
        labels = spec if is_same_run or (spec.call and _work(spec) == _work(task.spec)) else task.spec
        if (described := _described(now, labels, spec)) != _described(now, task.spec, task.spec):
            records.append(described)
    if kept := [task for task, spec in changed if task.state == DONE and _work(spec) != _work(task.spec)]:
        message = (
            f"{count(len(kept), 'task')}, such as {kept[0].path}, changed after being done. The old results are "
            "kept; for new ones, start a new session."
        )
        records.append(Notice(now, message))
    return records


def _described(now: float, labels: TaskSpec, rules: TaskSpec) -> TaskDescribed:
    return TaskDescribed(now, labels.uid, labels.values, labels.other_columns, labels.metadata, rules.results)


def record_without_job(client: SessionClient, records: Iterable[Record]) -> list[Record]:
    """Commits and returns those of a resume's records that are for the table of results, where no job follows."""
    kept: list[Record] = [each for each in records if isinstance(each, TaskDescribed | ResultsTaken)]
    last = client.job

    def decide() -> list[Record]:
        if client.job is not last or client.state.ended is None:
            raise has_another_client(client.session)
        return kept

    try:
        if kept:
            client.journal.commit(decide)
    except OSError as error:
        raise cannot_write(client.session, error) from None
    return kept


def _run(task: TaskSpec) -> TaskSpec:
    """Returns a task without its digests and what only the table of results shows. Those repair nothing."""
    return msgspec.structs.replace(task, values=(), other_columns=(), metadata="", results=(), files=())


def _work(task: TaskSpec) -> object:
    """Returns what decides a task's results.

    That leaves out a pickled function, whose bytes can differ from one process to the next.
    """
    return task.recipe, task.inputs, task.call and task.call.arguments


def _stale_results(state: SessionState) -> list[str]:
    """Returns a warning if tasks are about to run whose pipeline has gone on without them."""
    for pipeline in state.pipelines.values():
        again = None
        for stage in pipeline.stages:
            if again and (done := next((task for task in stage.tasks if task.state == DONE), None)):
                return [
                    f"{again.path} runs again. Tasks of later stages that are done, such as {done.path}, do not, "
                    "so they lack its new results."
                ]
            again = again or next((task for task in stage.tasks if task.state == PENDING), None)
    return []


def pair_up(state: SessionState, workflow: Workflow, file: Path) -> list[tuple[TaskState, TaskSpec]]:
    """Pairs each task of the session with the same task in the updated file. Refuses if their structure differs."""
    written = [(p, s, t) for p in workflow.pipelines for s in p.stages for t in s.tasks]
    known = [task for task in state.tasks.values() if not task.stage.pipeline.spec.submitted]
    for task, parts in zip(known, written, strict=False):
        path = path_of(*parts)
        if (path, parts[2].uid, parts[1].uid) != (task.path, task.spec.uid, task.stage.spec.uid):
            difference = f"{workflow.place(parts[2].uid)}{path} stands where the session has {task.path}"
            break
    else:
        if len(known) == len(written):
            return [(task, parts[2]) for task, parts in zip(known, written, strict=True)]
        difference = f"{file}: it has {len(written):,} tasks, and the session {len(known):,}"
    raise Refused(f"{difference}. An update can change tasks, but not add, remove, rename or move them.")


def work_left(state: SessionState, on_failure: str) -> list[PipelineSpec]:
    """Returns the pipelines with only the tasks that can still run. They serve only to size and check the job."""

    def left(task: TaskState) -> TaskSpec:
        return msgspec.structs.replace(task.spec, inputs=()) if task.staged else task.spec

    pipelines, outlook = [], Outlook(state, on_failure)
    for pipeline in state.pipelines.values():
        ahead = pipeline.stages if pipeline.spec.services else outlook.stages(pipeline)
        stages = tuple(
            msgspec.structs.replace(stage.spec, tasks=tuple(map(left, outlook.tasks(stage))))
            for stage in ahead
        )
        if stages:
            pipelines.append(msgspec.structs.replace(pipeline.spec, stages=stages))
    return pipelines


def _check_needs_no_script(session: Session, state: SessionState, on_failure: str) -> None:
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
        options=config.options,
    )


def resolve(session: Session, request: RunRequest, state: SessionState) -> JobPlan:
    """Returns the job for what is left in `state`. What `request` does not say about the session stays as it was."""
    before, wanted = session.config(), request.resource
    if before.adaptive and before.job.system != "local" and not (wanted.nodes or wanted.cpus or wanted.gpus):
        wanted = wanted.model_copy(update={"nodes": before.job.nodes})
    workflow = replace(request.workflow, pipelines=work_left(state, request.on_failure), shared_data=[])
    rest = replace(request, workflow=workflow, resource=wanted)
    rehearsed = before.rehearsal or before.spares_files
    job_plan = rehearse.resolve_here(rest) if rehearsed else target.resolve(rest)
    config: Config = msgspec.structs.replace(
        job_plan.config,
        name=before.name,
        created=before.created,
        sid=before.sid,
        locations=before.locations or (relocation.present_location(session, state),),
        adaptive=job_plan.config.adaptive or before.adaptive,
    )
    config = files.with_lists(config, before, request)
    check_system(job_plan)
    workflow.prepare(threading.Event())
    return replace(job_plan, config=config, warnings=[*job_plan.warnings, *_stale_results(state)])


def _update_without_job(session: Session, request: RunRequest, changes: Iterable[Record]) -> list[str]:
    """Takes an update's `shared_data` and `outputs` although no task is left to run, and returns its warnings."""
    before = session.config()
    config = files.with_lists(msgspec.structs.replace(before, origin=str(request.origin)), before, request)
    if (config.shared_data, config.outputs) != (before.shared_data, before.outputs):
        try:
            files.share_again(session, config)
            session.write_config(config)
        except OSError as error:
            raise cannot_write(session, error) from None
    return [record.message for record in changes if isinstance(record, Notice)]


def trial_state(session: Session, records: Iterable[Record]) -> SessionState:
    """Returns the state that the session would have after the records that resume it."""
    journal = SessionJournal(session)
    journal.read_all()
    if journal.state.ended is None:
        raise has_another_client(session)
    journal.assume(list(records))
    return journal.state


def next_job(
    session: Session, request: RunRequest, records: Sequence[Record], has_script: bool = False
) -> JobPlan | None:
    """Returns the job for what is left of a session after the records that resume it.

    If nothing is, it takes what needs no job, and returns None.
    """
    state = trial_state(session, records)
    if not has_script:
        _check_needs_no_script(session, state, request.on_failure)
    try:
        relocation.follow_move(session, state)
    except OSError as error:
        raise cannot_write(session, error) from None
    if has_work(state, request.on_failure):
        return resolve(session, request, state)
    for warning in _update_without_job(session, request, records):
        terminal.say(f"warning: {printable(warning)}")
    return None


def reopen(
    client: SessionClient,
    records: Sequence[Record],
    job_plan: JobPlan,
    start_heartbeat: Callable[[Session], None],
) -> list[str]:
    """Resumes a session with `records`, renews its code, settings and shared data, and submits the job.

    Returns the warnings that it has recorded.
    """
    session = client.session

    def prepare() -> None:
        session.client_heartbeat.unlink(missing_ok=True)
        files.share_again(session, job_plan.config)
        snapshot.write(session.code)
        start_heartbeat(session)

    notices = (Notice(time.time(), warning) for warning in job_plan.warnings)
    records = [*records, *provenance.records(job_plan.request), *notices]
    client.resume(records, job_plan.config, prepare, attached=job_plan.setting == "attached")
    return [record.message for record in records if isinstance(record, Notice)]


def renew(follower: Follower, job_plan: JobPlan, start_heartbeat: Callable[[Session], None]) -> None:
    """Submits a further job for a script that has more work after its session has ended."""
    client, session = follower.client, follower.session

    def prepare() -> None:
        snapshot.write(session.code)
        start_heartbeat(session)

    client.await_the_end(follower.signals.stop)
    records = [SessionResumed(time.time(), automatic=True)]
    # The plan may be that of the first job, which was made before the session.
    config = msgspec.structs.replace(
        job_plan.config, locations=session.locations or job_plan.config.locations
    )
    client.resume(records, config, prepare, attached=job_plan.setting == "attached")
