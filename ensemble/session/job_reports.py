"""Reads what one job of a session with pools has to report, as records for the session's journal."""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from ensemble.journal import records
from ensemble.journal.jobs import Job
from ensemble.journal.reader import Damaged, JournalReader
from ensemble.journal.records import Record
from ensemble.journal.reports import Report
from ensemble.journal.segments import Position
from ensemble.session.directory import Session
from ensemble.session.job_signs import REPORTING, Gone, JobSigns
from ensemble.session.ownership import LAG_SECONDS

_SIGNS_SECONDS = 1.0
"""How often the directory of a job that reports is listed. Only its death shows there."""


class _News(NamedTuple):
    records: list[Record]
    position: Position
    """Up to where the job's journal has them."""


class JobReports:
    """Follows a job's own journal and its signs, from where the session's journal has last heard of them."""

    def __init__(self, session: Session, job: Job) -> None:
        self._session, self._job = session, job
        heard = job.heard
        position = Position(heard.segment, heard.offset, heard.checksum) if heard else None
        self._reader = JournalReader(session.directory / job.directory, position, session.host.disk)
        self._reader.may_link = True
        self._is_reporting = bool(heard and heard.segment)
        self._is_hidden = False
        self._signs_due = 0.0
        self._missing_since: float | None = None

    def read(self, gone: Gone | None = None) -> Report | None:
        """Returns what is new. The caller has to apply it, or else to start over with another reader.

        `gone` is for a caller that has found that out itself.
        """
        job, host = self._job, self._session.host
        found: list[Record] = []
        if not self._is_reporting or host.monotonic() >= self._signs_due:
            self._signs_due = host.monotonic() + _SIGNS_SECONDS
            signs = JobSigns(self._session, job)
            self._is_reporting |= REPORTING in signs.names
            gone = signs.gone or (signs.given_up if job.started is None else None) or gone
            if job.handle is None and (handle := signs.handle):
                found.append(records.JobSubmitted(host.time(), handle, job=job.number))
        end = None
        latest = job.heard.latest if job.heard else 0
        if self._is_reporting:
            before = self._reader.position
            own, position = self._own_records(is_dead=gone is not None)
            if own and isinstance(last := own[-1], records.JobEnded):
                end, own = replace(last, job=job.number), own[:-1]
            found += _numbered(own, job.number, has_handle=job.handle is not None or bool(found))
            if own and position != before:
                latest = own[-1].time
                place = position.segment, position.offset, position.checksum
                found.append(records.JobHeard(host.time(), *place, latest, job=job.number))
        if gone and not end and not self._awaits_hidden_records():
            alive = self._session.job_files(job.directory).last_sign_of_life()
            time = max(latest, alive) if latest else host.time()
            end = records.JobEnded(time, gone.cause, gone.refusal, job=job.number)
        return Report(job.number, found, end) if found or end else None

    def _own_records(self, is_dead: bool) -> _News:
        """Returns the new records of the job's journal. Its end is a batch of its own, and is read again if need be."""
        found: list[Record] = []
        reader = self._reader
        position, self._is_hidden = reader.position, False
        # What follows a damaged part is lost, so those tasks run again once the job is gone.
        with contextlib.suppress(Damaged):
            for batch in reader.batches():
                found += batch.records
                if found and isinstance(found[-1], records.JobEnded):
                    return _News(found, position)
                position = reader.position
        if is_dead and not reader.missing and position.segment:
            try:
                uncommitted, position = reader.uncommitted()
                found += uncommitted
            except OSError:  # A host that has not had to read the file before may not see it yet.
                self._is_hidden = True
        return _News(found, position)

    def _awaits_hidden_records(self) -> bool:
        if not (self._is_reporting and (self._reader.missing or self._is_hidden)):
            return False
        now = self._session.host.monotonic()
        if self._missing_since is None:
            self._missing_since = now
        return now < self._missing_since + LAG_SECONDS


def _numbered(own: Iterable[Record], number: int, has_handle: bool) -> Iterable[Record]:
    """Yields the records with the job's number, which its pilot leaves out."""
    for record in own:
        if has_handle and isinstance(record, records.JobSubmitted):
            continue
        is_about_the_job = isinstance(record, records.TaskStarted | records.JobRecord)
        yield replace(record, job=number) if is_about_the_job else record
