"""Gives a format 1 journal the records of its jobs.

That format had none. It ended the session with each job and resumed it with the next, and kept a job's id in a
numbered directory, its epoch. A client's brief claim of the journal took such a number too, so the numbers have gaps.
"""

import contextlib
import os
import shlex
from pathlib import Path

import msgspec

from ensemble.journal import format1, records
from ensemble.journal.disk import Disk
from ensemble.journal.records import Record
from ensemble.model.job import JobHandle

EPOCHS = "epochs"


class Format1Journal:
    """Turns the lines of one format 1 journal, in their order, into today's records."""

    def __init__(self, session: Path, disk: Disk) -> None:
        self._session, self._disk = session, disk
        self._jobs = 0
        self._epoch = 0
        """That of the latest job that has been submitted."""
        self._requested: float | None = None
        """When the latest job was asked for, as long as its id is not known."""
        self._has_open_job = False
        self._put_off: records.SessionEnded | None = None
        """The session's end, if that was recorded only because a job had ended."""
        self._latest = 0.0

    def records(self, line: bytes) -> list[Record]:
        found = self._translated(record := format1.decode(line))
        self._latest = record.time
        return found

    def submission(self) -> list[Record]:
        """Returns the record of the last job's submission, once that has left its id."""
        if self._requested is None:
            return []
        later = (epoch for epoch in epochs(self._session, self._disk) if epoch > self._epoch)
        return next(filter(None, map(self._submitted, later)), [])

    def _translated(self, record: format1.Line) -> list[Record]:
        match record:
            case records.SessionOpened():
                return [record, self._request(record.time)]
            case format1.PilotStarted():
                started = records.PilotStarted(record.time, record.host, record.deadline)
                return [*self._submitted(record.epoch), started]
            case format1.SessionEnded():
                return self._end(record)
            case records.SessionResumed():
                put_off, self._put_off = self._put_off, None
                if put_off and record.automatic:
                    return [self._request(record.time)]
                return [*([put_off] if put_off else []), record, self._request(record.time)]
            case records.TaskRevised() if self._put_off:
                put_off, self._put_off = self._put_off, None
                return [put_off, record]
        return [record]

    def _request(self, time: float) -> Record:
        self._jobs += 1
        self._requested, self._has_open_job = time, True
        owner = self._read(self._epoch + 1, "owner").decode(errors="replace")
        submitter = JobHandle("local", owner) if owner.count(":") > 1 else None
        session = directory_at_last_job(self._session, self._disk) or ""
        return records.JobRequested(time, self._jobs, f"{EPOCHS}/{self._epoch + 1}", submitter, session)

    def _submitted(self, epoch: int) -> list[Record]:
        if self._requested is None:
            return []
        try:
            handle = msgspec.json.decode(self._read(epoch, "job.json"), type=JobHandle)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return []
        time, self._requested, self._epoch = self._requested, None, epoch
        return [records.JobSubmitted(time, handle, f"{EPOCHS}/{epoch}")]

    def _end(self, record: format1.SessionEnded) -> list[Record]:
        found = self._submitted(self._epoch + 1)
        if self._requested is not None:  # The submission failed, and kept its epoch.
            self._requested, self._epoch = None, self._epoch + 1
        ended = records.SessionEnded(record.time, record.state, record.cause)
        self._put_off = ended if record.continues else None
        if not record.continues:
            found.append(ended)
        if self._has_open_job:
            self._has_open_job = False
            found.append(records.JobEnded(self._job_end(record), record.cause))
        return found

    def _job_end(self, record: format1.SessionEnded) -> float:
        """Returns when the job ended. A client closed the journal of a dead pilot, and may have done so days later."""
        if not (record.cause and record.cause.kind in ("pilot", "node_lost", "walltime", "canceled")):
            return record.time
        exited = self._latest if record.cause.kind in ("pilot", "node_lost") else record.time
        with contextlib.suppress(OSError):
            exited = (self._session / EPOCHS / str(self._epoch) / "exit").stat().st_mtime
        return max(self._latest, min(exited, record.time))

    def _read(self, epoch: int, name: str) -> bytes:
        try:
            return self._disk.read(self._session / EPOCHS / str(epoch) / name)
        except OSError:
            return b""


def directory_at_last_job(session: Path, disk: Disk) -> str | None:
    """Returns where the session was at its last job. Format 1 has that only in the batch script's last `cd`."""
    with contextlib.suppress(OSError, ValueError):
        for line in reversed(os.fsdecode(disk.read(session / "job.sh")).splitlines()):
            if line.startswith("cd -- "):
                return shlex.split(line)[2]
    return None


def epochs(session: Path, disk: Disk) -> list[int]:
    """Returns the numbers of a session's epochs, in order."""
    try:
        return sorted(int(name) for name in disk.names(session / EPOCHS) if name.isdecimal())
    except OSError:
        return []
