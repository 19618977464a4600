"""Passes what a process has learned from the batch system to the coordinator, as files in the job's directory.

The process that can submit or ask is often not the one that owns the journal. Each file is written once and whole.
"""

from typing import TypeVar

import msgspec
from msgspec import Struct

from ensemble.journal.jobs import Job
from ensemble.journal.pools import Refusal
from ensemble.model.cause import Cause
from ensemble.model.job import JobHandle
from ensemble.session.directory import Session

CLAIM, SUBMITTED, GONE, REPORTING = "claim", "submitted", "gone", "reporting"
GIVEN_UP = "given-up"
"""In place of `GONE`, for a job whose id was not known. Its pilot may have started all the same."""
_T = TypeVar("_T")


class Gone(Struct, frozen=True, omit_defaults=True):
    """Says that no task of the job is alive, and that none will start."""

    cause: Cause
    refusal: Refusal = ""


class JobSigns:
    """Reads the signs of one job as a single listing shows them, and leaves new ones."""

    def __init__(self, session: Session, job: Job) -> None:
        self.files, self._host = session.job_files(job.directory), session.host
        self.names = self.files.names()

    @property
    def claimer(self) -> JobHandle | None:
        """Returns the process that has claimed the submission, if that can be read."""
        return self._read(CLAIM, JobHandle)

    @property
    def handle(self) -> JobHandle | None:
        return self._read(SUBMITTED, JobHandle)

    @property
    def gone(self) -> Gone | None:
        return self._read(GONE, Gone)

    @property
    def given_up(self) -> Gone | None:
        return self._read(GIVEN_UP, Gone)

    def give_up(self, sign: Gone) -> None:
        """Leaves the word that the job is to get no task, unless it has been heard of by then. Raises `OSError`."""
        self._host.disk.write_whole(self.files.directory / GIVEN_UP, msgspec.json.encode(sign), durable=True)

    def claim(self) -> bool:
        """Returns whether this process has become the only one that may submit the job. Raises `OSError`."""
        disk = self._host.disk
        try:
            descriptor = disk.create(self.files.directory / CLAIM)
        except FileExistsError:
            return False
        try:
            disk.write(descriptor, msgspec.json.encode(self._host.this_process()), 0)
            disk.sync(descriptor)
        finally:
            disk.close(descriptor)
        return True

    def leave(self, sign: JobHandle | Gone) -> None:
        """Leaves the job's id, or the word that it is gone. Raises `OSError`."""
        file = self.files.directory / (GONE if isinstance(sign, Gone) else SUBMITTED)
        self._host.disk.write_whole(file, msgspec.json.encode(sign), durable=True)

    def _read(self, name: str, kind: type[_T]) -> _T | None:
        # Only a name that is listed is opened: a host remembers for a while that a file was not there.
        if name not in self.names:
            return None
        try:
            return msgspec.json.decode(self._host.disk.read(self.files.directory / name), type=kind)
        except (OSError, ValueError, msgspec.DecodeError):
            return None
