"""Keeps apart the files of sessions whose tasks run in the same sandbox.

The names of a task's output, scripts and report repeat from one session to the next. So in a sandbox outside the
session, they lie in a *private directory*. The sandbox itself gets hard links to the latest output and scripts.
"""

import os
import zlib
from posixpath import basename

from ensemble.journal.task_state import TaskState
from ensemble.session.config import Location
from ensemble.session.directory import Session


def private_directory(session: Session, task: TaskState, job: int = 0) -> str:
    """Returns where the task's files of that job lie, or of the latest job. Empty if they are in its sandbox."""
    sandbox = task.spec.sandbox
    if not (sandbox.startswith("/") or ".." in sandbox.split("/")):
        return ""
    for location in reversed(session.locations):
        if not job or location.first_job <= job:
            return f"{task.sandbox(str(session.shared))}/{private_name(location)}"
    return ""  # The job was one of format 1.


def private_name(location: Location) -> str:
    """Returns the name of the private directories. A copy of the session gets another, for its further jobs."""
    return f".{basename(location.directory)}-{zlib.crc32(os.fsencode(location.directory)):08x}"
