"""Makes a session and hands it to the batch system."""

import os
import shutil
import time

import msgspec

from ensemble.batch import local, script
from ensemble.batch.registry import SYSTEMS
from ensemble.client.target import Target
from ensemble.exceptions import Refused
from ensemble.journal.file import JournalWriter
from ensemble.journal.records import FORMAT, Notice, PipelineAdded, Record, SessionOpened
from ensemble.session import snapshot, store
from ensemble.session.config import Job
from ensemble.session.directory import Session, write_whole
from ensemble.workflow.compile import Workflow


def submit(workflow: Workflow, target: Target) -> Session:
    """If this raises, there is neither a job nor a session."""
    system = SYSTEMS[target.config.job.system]
    if target.setting == "submitted" and not shutil.which(system.program):
        raise Refused(
            f"{target.config.resource} takes jobs through {system.title}, and there is no `{system.program}` here. "
            "Run this on the machine's login node."
        )
    session = store.create(target.config.name, target.scratch)
    epoch = session.epoch(1)
    try:
        _write(session, workflow, target)
        if target.setting == "attached":
            job = Job("local", local.start(session.script, session.log, os.environ))
        else:
            job = Job(system.name, system.submit(target.config.job, session.script, session.log))
    except (OSError, Refused) as error:
        store.unlink(session)
        shutil.rmtree(session.directory, ignore_errors=True)
        if isinstance(error, Refused):
            raise
        raise Refused(
            f"cannot write the session {session.directory}: {error.strerror}. Check the quota."
        ) from None
    epoch.set_job(job)
    return session


def _write(session: Session, workflow: Workflow, target: Target) -> None:
    now, config, epoch = time.time(), target.config, session.epoch(1)
    epoch.claim()
    snapshot.write(session.code)
    session.script.write_text(script.render(config.job, session, epoch, config.origin), encoding="utf-8")
    session.script.chmod(0o700)
    records: list[Record] = [SessionOpened(now, FORMAT), *(PipelineAdded(now, p) for p in workflow.pipelines)]
    journal = JournalWriter(session.journal)
    journal.append([*records, *(Notice(now, warning) for warning in target.warnings)])
    journal.close()
    # Last, since this file is what makes the directory a session.
    write_whole(session.config_file, msgspec.json.encode(config) + b"\n")
