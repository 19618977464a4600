"""Makes a session and hands it to the batch system."""

import contextlib
import shutil
import threading
import time
from collections.abc import Callable

import msgspec

from ensemble.batch import local
from ensemble.batch.registry import SYSTEMS
from ensemble.client import files
from ensemble.client.job.target import JobPlan
from ensemble.exceptions import Refused
from ensemble.journal.file import JournalWriter
from ensemble.journal.records import FORMAT, Notice, PipelineAdded, PipelineSuspended, SessionOpened
from ensemble.session import snapshot, store, submission
from ensemble.session.directory import Session, write_whole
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
) -> Session:
    """Creates a session for the workflow, submits its first job, and returns the session.

    If this raises, there is neither a job nor a session. `before_start` is called before the pilot can start.
    """
    check_system(job_plan)
    workflow.prepare(stop or threading.Event())
    config = job_plan.config
    session = store.create(config.name, job_plan.scratch)
    try:
        session.epoch(1).claim(local.own_id())
        files.share(session, config, stop or threading.Event())
        before_start(session)
        _write(session, workflow, job_plan)
        submission.submit(
            session, session.epoch(1), config.job, config.origin, job_plan.setting == "attached"
        )
    except (OSError, Refused) as error:
        store.unlink(session)
        shutil.rmtree(session.directory, ignore_errors=True)
        if isinstance(error, Refused):
            raise
        raise Refused(
            f"cannot write the session {session.directory}: {error.strerror}. Check the quota."
        ) from None
    return session


def _write(session: Session, workflow: Workflow, job_plan: JobPlan) -> None:
    now = time.time()
    snapshot.write(session.code)
    with contextlib.closing(JournalWriter(session.journal)) as journal:
        journal.append([SessionOpened(now, FORMAT), *(PipelineAdded(now, p) for p in workflow.pipelines)])
        journal.append([PipelineSuspended(now, uid, True) for uid in workflow.suspended])
        journal.append([Notice(now, warning) for warning in job_plan.warnings])
    # Last, since this file is what makes the directory a session.
    write_whole(session.config_file, msgspec.json.encode(job_plan.config) + b"\n")
