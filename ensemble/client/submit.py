"""Makes a session and hands it to the batch system."""

import shutil
import threading
import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from ensemble.batch.registry import SYSTEMS
from ensemble.client import files, provenance
from ensemble.client.follow import Listener
from ensemble.client.job.target import JobPlan
from ensemble.client.session_client import SessionClient
from ensemble.exceptions import Refused
from ensemble.journal.records import (
    FORMAT,
    GroupsDefined,
    Notice,
    PipelineAdded,
    PipelineSuspended,
    Record,
    SessionOpened,
)
from ensemble.session import snapshot, store
from ensemble.session.config import Location
from ensemble.session.directory import Session
from ensemble.session.ownership import SessionJournal
from ensemble.workflow import text_size
from ensemble.workflow.compile import Workflow


def check_system(job_plan: JobPlan) -> None:
    """Refuses a job that has to be submitted where the batch system's command is missing."""
    system = SYSTEMS[job_plan.config.job.system]
    if job_plan.setting == "submitted" and not shutil.which(system.program):
        raise Refused(
            f"{job_plan.config.resource} takes jobs through {system.title}, and there is no `{system.program}` here. "
            "Run this on the machine's login node."
        )


def submit(
    workflow: Workflow,
    job_plan: JobPlan,
    before_start: Callable[[Session], object] = lambda session: None,
    stop: threading.Event | None = None,
    listener: Listener | None = None,
    later: Sequence[Record] = (),
) -> SessionClient:
    """Creates a session for the workflow, submits its first job, and returns its client.

    If this raises, there is neither a job nor a session. `before_start` is called before the pilot can start.
    The `later` records follow those of the workflow.
    """
    check_system(job_plan)
    workflow.prepare(stop or threading.Event())
    session = store.create(job_plan.config.name, job_plan.scratch)
    config = replace(job_plan.config, locations=(Location(1, str(session.directory)),))
    journal = SessionJournal(session, listener.state if listener else None)
    if listener:
        journal.listeners.append(listener.note)
    try:
        files.share(session, config, stop or threading.Event())
        before_start(session)
        snapshot.write(session.code)
        records = [*_first_records(workflow, job_plan), *later]
        return SessionClient.create(journal, config, records, attached=job_plan.setting == "attached")
    except (OSError, MemoryError, Refused) as error:
        journal.release()
        store.unlink(session)
        shutil.rmtree(session.directory, ignore_errors=True)
        if isinstance(error, Refused):
            raise
        if isinstance(error, MemoryError):
            raise Refused(f"there is too little memory here to store the tasks. {text_size.REMEDY}") from None
        raise Refused(
            f"cannot write the session {session.directory}: {error.strerror}. Check the quota."
        ) from None


def _first_records(workflow: Workflow, job_plan: JobPlan) -> list[Record]:
    now = time.time()
    return [
        SessionOpened(now, FORMAT),
        *([GroupsDefined(now, workflow.groups)] if workflow.groups else []),
        *(PipelineAdded(now, pipeline) for pipeline in workflow.pipelines),
        *(PipelineSuspended(now, uid, True) for uid in workflow.suspended),
        *provenance.records(job_plan.request),
        *(Notice(now, warning) for warning in job_plan.warnings),
    ]
