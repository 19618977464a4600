"""Writes the journal. Whoever has renamed the marker last owns the session, and only the owner can commit."""

import contextlib
import errno
import threading
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import msgspec

from ensemble.journal import segments
from ensemble.journal.disk import DISK, Disk
from ensemble.journal.records import FORMAT, AnyRecord
from ensemble.journal.segments import Extent, Header, Position

_ENCODER = msgspec.json.Encoder()


class Superseded(Exception):
    """Another process has committed since this one last did, or last read, and so owns the session."""


class JournalWriter:
    """Appends batches of records to a new segment, and commits them by renaming the marker.

    A batch counts whole or not at all. After an `OSError` nothing is lost, and the next call tries again. One thread
    may commit while another appends.
    """

    def __init__(self, session: Path, after: Position, marker: Extent | None, disk: Disk = DISK) -> None:
        """Starts a segment that goes on from `after`. The first commit takes the session over.

        `marker` is the one that the caller has read up to, or None for a journal that has none yet.
        """
        self._disk, self._marker = disk, marker
        self._markers = session / segments.FOLDER / segments.MARKER_FOLDER
        number = segments.number_of(marker.segment if marker else after.segment) + 1
        segment = f"{number:06d}-{disk.unique_word()}"
        if marker is None:
            disk.make_directory(session / segments.FOLDER)
        if after.segment and (after.segment, after.offset) != marker:
            disk.sync_file(segments.file_of(session, after.segment))  # Its writer died before it could.
        self._descriptor = disk.create(segments.file_of(session, segment))
        self.position = Position(segment, records=after.records)
        """The end of what has been appended."""
        self.committed = after
        self._unwritten: deque[tuple[bytes, Position]] = deque()
        self._unsynced: list[tuple[bytes, Position]] = []
        self._writing, self._committing = threading.Lock(), threading.Lock()
        self._add(_ENCODER.encode_lines([Header(FORMAT, after.segment, after.offset)]), 0)

    def append(self, records: Sequence[AnyRecord]) -> None:
        """Writes the records as one batch, which then outlasts this process, though not yet its node."""
        if records:
            self._add(_ENCODER.encode_lines(records), len(records))
            self._write()

    def commit(self) -> None:
        """Makes all that has been appended part of the journal. Raises `Superseded` or `OSError`."""
        with self._committing:
            self._write()
            with self._writing:
                batches, self._unsynced = self._unsynced, []
            if not batches:
                return
            end = batches[-1][1]
            try:
                self._disk.sync(self._descriptor)
                self._move_marker(Extent(end.segment, end.offset))
            except OSError:
                # A failed sync may have dropped the data, and the next one would not say so.
                with self._writing:
                    self._unwritten.extendleft(reversed([*batches, *self._unsynced]))
                    self._unsynced = []
                raise
            self.committed = end

    def check_ownership(self) -> None:
        """Raises `Superseded` if a later writer has taken over. A commit finds that out by itself."""
        marker = segments.marker_among(self._disk.names(self._markers))
        if marker and segments.number_of(marker.segment) > segments.number_of(self.position.segment):
            raise Superseded

    def close(self) -> None:
        with self._committing, contextlib.suppress(OSError):  # What was committed has been synced.
            self._disk.close(self._descriptor)

    def _add(self, lines: bytes, records: int) -> None:
        before = self.position
        data, checksum = segments.sealed(lines, before.checksum)
        self.position = Position(
            before.segment, before.offset + len(data), checksum, before.records + records
        )
        self._unwritten.append((data, self.position))

    def _write(self) -> None:
        with self._writing:
            while self._unwritten:
                data, end = self._unwritten[0]
                self._disk.write(self._descriptor, data, end.offset - len(data))
                self._unsynced.append(self._unwritten.popleft())

    def _move_marker(self, new: Extent) -> None:
        try:
            if self._marker:
                self._disk.rename(self._markers / self._marker.marker, self._markers / new.marker)
            else:
                self._make_marker(new)
        except OSError as error:
            # NFS repeats a request whose answer was lost, and the repetition of a rename fails.
            if not self._has_marker(new):
                if error.errno in (errno.ENOENT, errno.EEXIST, errno.ENOTEMPTY):
                    raise Superseded from None
                raise
        self._marker = new

    def _make_marker(self, marker: Extent) -> None:
        """Renames a folder with the first marker into place, which fails if there is one with a marker."""
        draft = self._markers.with_name(f".{self._markers.name}.{marker.segment}")
        self._disk.make_directory(draft)
        self._disk.close(self._disk.create(draft / marker.marker))
        self._disk.rename(draft, self._markers)

    def _has_marker(self, marker: Extent) -> bool:
        try:
            return marker.marker in self._disk.names(self._markers)
        except OSError:
            return False
