"""Lets a session whose journal is damaged go on from the part that is sound. No byte of it is removed or changed."""

import contextlib
from pathlib import Path

import msgspec

from ensemble.exceptions import Refused
from ensemble.journal import segments
from ensemble.journal.format1_jobs import EPOCHS, epochs
from ensemble.journal.jobs import job_directory
from ensemble.journal.reader import Damaged, JournalReader
from ensemble.journal.records import JobSubmitted
from ensemble.journal.segments import FORMAT_1, Extent, Position
from ensemble.journal.state import SessionState
from ensemble.journal.writer import Superseded
from ensemble.model.job import JobHandle
from ensemble.session import liveness, migration, ownership
from ensemble.session.directory import Session

_LAG_SECONDS = 3


def salvage(session: Session) -> Path | None:
    """Starts a segment at the end of the sound part. Returns the damaged file, or None if all was sound."""
    session.config()
    reader = _reader(session)
    try:
        reader.replay()
        if reader.missing:
            session.host.sleep(_LAG_SECONDS)
            (reader := _reader(session)).replay()
        if not reader.missing:
            return None
        damaged, sound = reader.missing, reader.position
    except Damaged as damage:
        damaged, sound = segments.file_of(session.directory, damage.sound.segment or FORMAT_1), damage.sound
    if not sound.offset:
        sound = _longest_sound_part(session)
    if not sound.records:
        raise Refused(f"{damaged} cannot be salvaged: no part of it is sound.")
    if not _last_job_is_gone(session):
        raise Refused(
            f"{damaged} cannot be salvaged: its pilot may still be writing to it. Cancel the job first."
        )
    try:
        _go_on_from(session, sound, reader.marker)
    except OSError as error:
        raise Refused(
            f"cannot write to {session.directory}: {error.strerror}. Free some space first."
        ) from None
    return damaged


def _reader(session: Session) -> JournalReader:
    reader = JournalReader(session.directory, disk=session.host.disk)
    reader.may_link = True
    return reader


def _segments(session: Session) -> list[str]:
    try:
        return segments.segments_among(session.host.disk.names(session.directory / segments.FOLDER))
    except FileNotFoundError:
        return []


def _longest_sound_part(session: Session) -> Position:
    """Returns where the most records are sound, for a journal that has lost its marker or a segment's header."""
    ends = [Position()]
    for segment in (FORMAT_1, *_segments(session)):
        reader, state = _reader(session), SessionState()
        try:
            size = segments.file_of(session.directory, segment).stat().st_size
            for batch in reader.batches_up_to(Extent(segment, size)):
                for record in batch.records:
                    reader.apply(record, batch, state)
            ends.append(reader.position)
        except Damaged as damage:
            ends.append(damage.sound)
        except FileNotFoundError:
            continue
    return max((end for end in ends if end.offset or not end.segment), key=lambda end: end.records)


def _last_job_is_gone(session: Session) -> bool:
    """Asks about the last job that was submitted, whose record may lie beyond the damage."""
    disk = session.host.disk
    last: tuple[JobHandle, str] | None = None
    for epoch in epochs(session.directory, disk):
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            directory = f"{EPOCHS}/{epoch}"
            last = (
                msgspec.json.decode(disk.read(session.directory / directory / "job.json"), type=JobHandle),
                directory,
            )
    for segment in _segments(session):
        for line in disk.read(segments.file_of(session.directory, segment)).splitlines():
            if line.startswith(b'{"record":"JobSubmitted"'):
                with contextlib.suppress(ValueError, msgspec.DecodeError):
                    record = msgspec.json.decode(line, type=JobSubmitted)
                    last = record.handle, job_directory(record.job)
    return last is None or liveness.of_submitted(session.host, last[0], session.job_files(last[1])).is_gone


def _go_on_from(session: Session, sound: Position, marker: Extent | None) -> None:
    migration.prepare(session)
    try:
        segment = ownership.take_over(session, sound, marker)
    except Superseded:
        raise Refused(f"another command has changed {session.directory} meanwhile. Try again.") from None
    # Later jobs will get the numbers of those that the journal has lost, and must not find their files.
    number = len(_reader(session).replay().jobs) + 1
    while (files := session.directory / job_directory(number)).exists():
        files.rename(files.with_name(f"{number}.before-{segment}"))
        number += 1
