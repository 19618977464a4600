"""Reads the journal's committed records, from its start or from a position, and as it grows."""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from ensemble.exceptions import Refused
from ensemble.journal import segments
from ensemble.journal.disk import DISK, Disk
from ensemble.journal.records import FORMAT, Record, SessionOpened
from ensemble.journal.segments import FORMAT_1, Extent, Header, Position
from ensemble.journal.state import SessionState

if TYPE_CHECKING:
    from ensemble.journal.format1_jobs import Format1Journal

_HEADER_BYTES = 4096
_MOST_BYTES_A_READ = 2**23
"""Unless one batch has more. The journal of ten million tasks has gigabytes."""
_TO_THE_END = -1
_UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)


@cache
def _decoder() -> msgspec.json.Decoder[Record]:
    """Returns the records' decoder. Making it takes milliseconds, for which a new job need not wait."""
    return msgspec.json.Decoder(Record)


class Damaged(Refused):
    """A part of the journal is not what was written."""

    def __init__(self, message: str, sound: Position) -> None:
        super().__init__(message)
        self.sound = sound
        """The end of the part that is known to be sound."""


class Rewound(Refused):
    """The journal no longer has all that was read from it, since it has been salvaged."""


class Batch(NamedTuple):
    start: Position
    records: Sequence[Record]

    def numbered(self) -> Iterator[tuple[int, Record]]:
        """Yields each record with its number in the journal, from 1. Those from one format 1 line share one."""
        for index, record in enumerate(self.records):
            yield self.start.records + 1 + (0 if self.start.segment == FORMAT_1 else index), record


class JournalReader:
    """Reads a session's journal of either format. It never waits.

    Committed bytes that this host cannot see yet are left for the next call, and `missing` says so.
    """

    def __init__(self, session: Path, position: Position | None = None, disk: Disk = DISK) -> None:
        self._session, self._disk = session, disk
        self.position = position or Position()
        """The end of what has been read."""
        self.marker: Extent | None = None
        """The latest that has been seen. None in format 1."""
        self.missing: Path | None = None
        """The file of which a committed part could not be seen at the last call, if there is one."""
        self.may_link = False
        """Whether it may make a link for a moment, to get past this host's cache. Otherwise it never writes."""
        self._headers: dict[str, Header] = {}

    @cached_property
    def _format1(self) -> "Format1Journal":
        from ensemble.journal.format1_jobs import Format1Journal  # Few sessions need it.

        return Format1Journal(self._session, self._disk)

    @property
    def is_format_1(self) -> bool:
        """Returns whether the journal has been read, and has not been migrated."""
        return self.marker is None and self.position.segment == FORMAT_1

    def read(self) -> list[Record]:
        """Returns the records since the last call. Raises `Damaged`."""
        return [record for batch in self.batches() for record in batch.records]

    def replay(self) -> SessionState:
        """Returns the state that the records from here on add up to."""
        state = SessionState()
        for batch in self.batches():
            for record in batch.records:
                self.apply(record, batch, state)
        return state

    def apply(self, record: Record, batch: Batch, state: SessionState) -> None:
        """Applies a record of a batch. One that is well formed, but cannot follow those before it, is damage too."""
        try:
            state.apply(record)
        except LookupError as error:
            why = f"it does not fit the records before it: {error.args[0] if error.args else error}"
            raise self.damage(batch.start, why) from None

    def batches(self) -> Iterator[Batch]:
        """Yields the committed batches since the last call."""
        self.missing = None
        if (last := self._last_extent()) is not None:
            yield from self.batches_up_to(last)

    def batches_up_to(self, last: Extent) -> Iterator[Batch]:
        """Yields the batches from `position` to the end of `last`, whatever the marker says."""
        for extent in self._extents_up_to(last):
            if extent.segment != self.position.segment:
                self.position = Position(extent.segment, records=self.position.records)
            if not (yield from self._batches_of(extent)):
                self.missing = segments.file_of(self._session, extent.segment)
                return
            if extent.length not in (_TO_THE_END, self.position.offset):
                raise self.damage(self.position, "no checksum follows it")

    def _batches_of(self, extent: Extent) -> Generator[Batch, None, bool]:
        """Yields the batches from `position` to the extent's end, and returns whether all its bytes could be seen."""
        most = _MOST_BYTES_A_READ
        while True:
            start = self.position.offset
            left = extent.length - start if extent.length != _TO_THE_END else -1
            size = left if extent.segment == FORMAT_1 else min(left, most)
            data = self._bytes(extent.segment, start, size, is_committed=True) if size else b""
            if data is None:
                return False
            yield from self._decode(data)
            if len(data) < size or size == left:
                return len(data) >= size
            if self.position.offset == start:
                most *= 4

    def uncommitted(self) -> tuple[list[Record], Position]:
        """Returns the whole batches beyond `position` in its segment, and their end. It does not move on.

        They count only once their writer is known to be dead.
        """
        start = self.position
        file = segments.file_of(self._session, start.segment)
        data = (self._disk.read_uncached if self.may_link else self._disk.read)(file, start.offset)
        if start.segment == FORMAT_1:  # It has no marker, so `read` will take these lines as it finds them.
            return [], Position(
                FORMAT_1, start.offset + data.rfind(b"\n") + 1, 0, start.records + data.count(b"\n")
            )
        records: list[Record] = []
        try:
            with contextlib.suppress(Damaged):  # A crashed node leaves holes in what it had not synced.
                for batch in self._decode(data):
                    records += batch.records
            return records, self.position
        finally:
            self.position = start

    def damage(self, sound: Position, why: str) -> Damaged:
        """Returns the error for the batch that starts at `sound`."""
        file = (
            segments.file_of(self._session, sound.segment)
            if sound.segment
            else self._session / segments.FOLDER
        )
        line = (self._bytes(sound.segment, 0, sound.offset) or b"").count(b"\n") + 1 if sound.offset else 1
        what = "record" if sound.segment == FORMAT_1 else "batch of records"
        return self._damaged(f"{file}:{line}: the {what} at byte {sound.offset} is damaged ({why})", sound)

    def cut_short(self) -> Damaged:
        """Returns the error for a `missing` part that has not come."""
        return self._damaged(
            f"{self.missing}: a part of the journal is missing. If the session was copied, copy it again",
            self.position,
        )

    def _damaged(self, what: str, sound: Position) -> Damaged:
        return Damaged(
            f"{what}. The tasks' files are untouched. `ensemble resume {quote(str(self._session))} --salvage` goes on "
            "from the records before it, and keeps the original; tasks that ended after them run again.",
            sound,
        )

    def _last_extent(self) -> Extent | None:
        folder = self._session / segments.FOLDER / segments.MARKER_FOLDER
        try:
            found = segments.marker_among(self._disk.names(folder))
        except FileNotFoundError:
            if self.marker is None and self._bytes(FORMAT_1, 0, 0) is not None:
                return Extent(FORMAT_1, _TO_THE_END)
            found = None
        except OSError as error:
            raise _unreadable(folder, error) from None
        if found is None:
            self.missing = folder
            return None
        # A listing that is older than what this process has read, or written, brings nothing new.
        if _order(found) < _order(Extent(self.position.segment, self.position.offset)):
            return None
        self.marker = found
        return found

    def _extents_up_to(self, last: Extent) -> list[Extent]:
        """Returns the parts of the journal from the one with `position` to `last`, or none if one is missing."""
        extents, here = [last], self.position
        while (segment := extents[-1].segment) not in (here.segment, FORMAT_1):
            if (header := self._header(segment)) is None:
                self.missing = segments.file_of(self._session, segment)
                return []
            if not header.after:
                break
            extents.append(Extent(header.after, header.length))
        first = extents[-1]
        if here.segment and (first.segment != here.segment or _TO_THE_END < first.length < here.offset):
            raise Rewound(
                f"the journal of {self._session} has been salvaged meanwhile. Run the command again."
            )
        return extents[::-1]

    def _header(self, segment: str) -> Header | None:
        if segment not in self._headers:
            data = self._bytes(segment, 0, _HEADER_BYTES) or b""
            try:
                if (batch := next(segments.batches_in(data, 0), None)) is None:
                    if data.count(b"\n") < 2 and len(data) < _HEADER_BYTES:
                        return None
                    raise segments.BadChecksum("no checksum follows it")
                header = msgspec.json.decode(batch[0], type=Header)
            except _UNREADABLE as error:
                raise self.damage(Position(segment), str(error)) from None
            if header.format > FORMAT:
                raise Refused(newer(segments.file_of(self._session, segment), header.format))
            self._headers[segment] = header
        return self._headers[segment]

    def _decode(self, data: bytes) -> Iterator[Batch]:
        """Yields the whole batches in `data`, which starts at `position`, and moves past each."""
        segment = self.position.segment
        if segment == FORMAT_1:
            yield from self._decode_format_1(data)
            return
        try:
            for lines, size, checksum in segments.batches_in(data, self.position.checksum):
                start = self.position
                records = _decoder().decode_lines(lines) if start.offset else []  # The first is the header.
                self.position = Position(segment, start.offset + size, checksum, start.records + len(records))
                yield Batch(start, records)
        except msgspec.ValidationError as error:
            # The checksum is right, so a salvage would drop sound records.
            raise Refused(
                f"{segments.file_of(self._session, segment)}: a newer Ensemble wrote this, with a record that "
                f"this one does not know ({error}). Upgrade."
            ) from None
        except _UNREADABLE as error:
            raise self.damage(self.position, str(error)) from None

    def _decode_format_1(self, data: bytes) -> Iterator[Batch]:
        # The writer may be in the middle of a line, or have been killed there.
        for line in data.split(b"\n")[:-1]:
            start = self.position
            try:
                records = self._format1.records(line)
            except _UNREADABLE as error:
                raise self.damage(start, str(error)) from None
            opened = records[0] if records and isinstance(records[0], SessionOpened) else None
            if opened and opened.format > FORMAT:
                raise Refused(newer(self._session / FORMAT_1, opened.format))
            if (opened is None) == (start.offset == 0):
                raise self.damage(start, "it does not fit the records before it")
            self.position = Position(FORMAT_1, start.offset + len(line) + 1, 0, start.records + 1)
            yield Batch(start, records)
        if not self.position.offset:
            raise self.damage(self.position, "the journal is empty")
        if submitted := self._format1.submission():
            yield Batch(self.position, submitted)

    def _bytes(self, segment: str, start: int, size: int, is_committed: bool = False) -> bytes | None:
        file = segments.file_of(self._session, segment)
        try:
            data = self._disk.read(file, start, size)
            if self.may_link and is_committed and len(data) < size:
                return self._disk.read_uncached(file, start)[:size]
            return data
        except FileNotFoundError:
            return None
        except OSError as error:
            raise _unreadable(file, error) from None


def _order(extent: Extent) -> tuple[int, int]:
    return segments.number_of(extent.segment), extent.length


def _unreadable(place: Path, error: OSError) -> Refused:
    return Refused(f"{place}: cannot read the journal: {error.strerror}.")


def newer(place: Path, number: int) -> str:
    """Returns the message for a file in a format that this version cannot read."""
    return (
        f"{place}: a newer Ensemble wrote this, in format {number}; this one reads up to {FORMAT}. Upgrade."
    )
