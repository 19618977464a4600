"""Takes up a session where it stopped."""

import contextlib
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from ensemble.batch import local
from ensemble.client import files
from ensemble.client.follow import Follower
from ensemble.client.job import rehearse, target
from ensemble.client.job.target import JobPlan, RunRequest
from ensemble.client.submit import check_system
from ensemble.exceptions import Refused
from ensemble.journal.file import Damaged, JournalReader
from ensemble.journal.queries import stages_ahead
from ensemble.journal.records import Notice, Record, SessionResumed, TaskRevised
from ensemble.journal.state import SessionState, TaskState
from ensemble.model.states import PENDING
from ensemble.model.task import PipelineSpec, TaskSpec
from ensemble.session import liveness, snapshot, submission
from ensemble.session.config import Config
from ensemble.session.directory import Epoch, Session, write_whole
from ensemble.states import DONE
from ensemble.text import count
from ensemble.views import phrases
from ensemble.workflow.compile import Workflow
from ensemble.workflow.fields import validated
from ensemble.workflow.references import path_of
from ensemble.workflow.resource import ResourceDescription

_CLEAR_UP_SECONDS = 180


def is_live(session: Session) -> bool:
    """Returns whether a pilot runs or waits in the queue. Refuses if another client is following it."""
    state, _ = liveness.load(session)
    if state.is_over:
        return False
    epoch = session.last_epoch()
    if state.ended and (status := liveness.job_status(epoch)) and status.phase == "ended":
        return False
    if liveness.has_live_client(session) or epoch.job() is None:
        raise _has_another_client(session)
    return True


def _has_another_client(session: Session) -> Refused:
    name = phrases.handle(session)
    return Refused(
        f"{session.name} is running, and another client attends to it. "
        f"Look at it with `ensemble inspect {name}`, or end it with `ensemble cancel {name}`."
    )


def _cannot_write(session: Session, error: OSError) -> Refused:
    return Refused(f"cannot write to {session.directory}: {error.strerror}. Free some space first.")


def await_the_end(session: Session, stop: threading.Event) -> Epoch:
    """Waits until the batch system confirms that the last job is gone, closes the journal, and returns that epoch."""
    epoch = session.last_epoch()
    deadline = time.monotonic() + _CLEAR_UP_SECONDS
    pause = 0.05
    while True:
        status = liveness.job_status(epoch, trust_script=False)
        if status and status.phase == "ended":
            break
        if not epoch.directory.exists():
            epoch = session.last_epoch()
        elif (
            session.last_epoch().number != epoch.number
            or (status and status.phase == "queued" and epoch.job())
            # Another resume can have won since this one looked.
            or (epoch.exit_status() is None and liveness.has_live_client(session, other_than=local.own_id()))
        ):
            raise _has_another_client(session)
        pause = min(1.5 * pause, 5)
        if stop.wait(pause):
            raise KeyboardInterrupt
        if time.monotonic() > deadline:
            job = epoch.job()
            what = phrases.job(job) if job and job.system != "local" else f"the pilot {job.id if job else ''}"
            raise Refused(
                f"{session.name}: there is no word that {what} has ended, and its tasks must not run twice. "
                "Try again later, on the host where it was started."
            )
    if not epoch.directory.exists():
        return await_the_end(session, stop)
    try:
        liveness.close(session, epoch, status)
    except OSError as error:
        raise _cannot_write(session, error) from None
    return epoch


def repairs(tasks: Iterable[tuple[TaskState, TaskSpec]]) -> list[Record]:
    """Returns the records that bring changed tasks up to date.

    `tasks` has each task as it was run and as it is written now. One that is done is kept, with a notice.
    """
    now = time.time()
    changed = [(task, spec) for task, spec in tasks if spec != task.spec]
    records: list[Record] = [TaskRevised(now, spec) for task, spec in changed if task.state != DONE]
    if kept := [task for task, spec in changed if task.state == DONE and _work(spec) != _work(task.spec)]:
        message = (
            f"{count(len(kept), 'task')}, such as {kept[0].path}, changed after being done. The old results are "
            "kept; for new ones, start a new session."
        )
        records.append(Notice(now, message))
    return records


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
    known = list(state.tasks.values())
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

    pipelines = []
    for pipeline in state.pipelines.values():
        ahead = pipeline.stages if pipeline.spec.services else stages_ahead(pipeline, on_failure)
        stages = tuple(
            msgspec.structs.replace(
                stage.spec, tasks=tuple(left(task) for task in stage.tasks if not task.ended)
            )
            for stage in ahead
        )
        if stages:
            pipelines.append(msgspec.structs.replace(pipeline.spec, stages=stages))
    return pipelines


def check_needs_no_script(session: Session, state: SessionState, on_failure: str) -> None:
    """Refuses a session that cannot go on without its script."""
    if session.config().ends_with_client:
        raise Refused(
            f"{session.name} is an Executor's session, and nobody could take the results of its calls. "
            "Run the script again; for calls that can be resumed, use Task(function=...)."
        )
    ahead = (stage for pipeline in state.pipelines.values() for stage in stages_ahead(pipeline, on_failure))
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
        adaptive=job_plan.config.adaptive or before.adaptive,
    )
    config = files.with_lists(config, before, request)
    check_system(job_plan)
    workflow.prepare(threading.Event())
    return replace(job_plan, config=config, warnings=[*job_plan.warnings, *_stale_results(state)])


def update_without_job(session: Session, request: RunRequest, changes: Iterable[Record]) -> list[str]:
    """Takes an update's `shared_data` and `outputs` although no task is left to run, and returns its warnings."""
    before = session.config()
    config = files.with_lists(msgspec.structs.replace(before, origin=str(request.origin)), before, request)
    if (config.shared_data, config.outputs) != (before.shared_data, before.outputs):
        try:
            files.share_again(session, config)
            write_whole(session.config_file, msgspec.json.encode(config) + b"\n")
        except OSError as error:
            raise _cannot_write(session, error) from None
    return [record.message for record in changes if isinstance(record, Notice)]


def reopen(
    session: Session,
    last: Epoch,
    reader: JournalReader,
    records: Sequence[Record],
    job_plan: JobPlan,
    start_heartbeat: Callable[[Session], None],
    afresh: bool = True,
) -> None:
    """Claims the next epoch, renews the session's code and settings, appends `records`, and submits the job.

    `reader` has read all that the `records` rest on. `afresh` is false for the script that ran the session last.
    """
    epoch, config = session.epoch(last.number + 1), job_plan.config
    try:
        if not epoch.claim(local.own_id()):
            raise _has_another_client(session)
        try:
            session.inbox.mkdir(exist_ok=True)  # Some ways of copying a session drop empty directories.
            if afresh:
                session.collect()
                session.client_heartbeat.unlink(missing_ok=True)
                files.share_again(session, config)
            snapshot.write(session.code)
            write_whole(session.config_file, msgspec.json.encode(config) + b"\n")
            start_heartbeat(session)
        except BaseException:
            epoch.release()
            raise
    except OSError as error:
        raise _cannot_write(session, error) from None
    notices = [Notice(time.time(), warning) for warning in job_plan.warnings if afresh]
    submission.reopen(
        session,
        epoch,
        reader.offset,
        [*records, *notices],
        config.job,
        config.origin,
        attached=job_plan.setting == "attached",
    )


def renew(
    follower: Follower,
    job_plan: JobPlan,
    start_heartbeat: Callable[[Session], None],
    send_again: Callable[[], None],
) -> None:
    """Submits a further job for a script that has more work after its allocation has ended."""
    session = follower.session
    last = await_the_end(session, follower.signals.stop)
    follower.catch_up()
    session.collect()  # A request to cancel was meant for the last job.
    send_again()
    records = [SessionResumed(time.time(), automatic=True)]
    reopen(session, last, follower.reader, records, job_plan, start_heartbeat, afresh=False)
    follower.switch_to(session.last_epoch())


def salvage(session: Session) -> Path | None:
    """Cuts a damaged journal back to its sound part. Returns where the original is; None if all was sound."""
    try:
        JournalReader(session.journal).replay()
        return None
    except Damaged as damage:
        offset = damage.offset
    last = session.last_epoch()
    if not (offset and (status := liveness.job_status(last, trust_script=False)) and status.phase == "ended"):
        why = (
            "its pilot may still be writing to it. Cancel the job first"
            if offset
            else "no part of it is sound"
        )
        raise Refused(f"{session.journal} cannot be salvaged: {why}.")
    epoch = session.epoch(last.number + 1)
    if not epoch.claim(local.own_id()):
        raise _has_another_client(session)
    kept = session.directory / f"journal.damaged-{time.strftime('%Y%m%d-%H%M%S')}.jsonl"
    try:
        shutil.copyfile(session.journal, kept)
        with session.journal.open("rb") as stream:
            write_whole(session.journal, stream.read(offset))
    except OSError as error:
        with contextlib.suppress(OSError):
            kept.unlink()
        raise Refused(f"cannot copy {session.journal}: {error.strerror}. Free some space first.") from None
    finally:
        epoch.release()
    return kept
