"""The journal on disk: JSON Lines, one writer, any number of readers."""

import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from ensemble.exceptions import Refused
from ensemble.journal.records import FORMAT, Record, SessionOpened

_ENCODER = msgspec.json.Encoder()
_DECODER: msgspec.json.Decoder[Record] = msgspec.json.Decoder(Record)


class JournalReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._line = 0
        self.offset = 0
        """The end of the last whole record that was read."""

    def read(self) -> list[Record]:
        """The records since the last call."""
        try:
            # Opened anew each time: NFS promises fresh data only at an open.
            with self._path.open("rb") as stream:
                stream.seek(self.offset)
                data = stream.read()
        except OSError as error:
            raise Refused(f"{self._path}: cannot read the journal: {error.strerror}.") from None
        # The writer may be in the middle of a record, or have been killed there. Only that tail may be
        # left out: skipping a bad line further up would replay a run that never happened.
        *lines, tail = data.split(b"\n")
        found = [self._decode(line, self._line + number) for number, line in enumerate(lines, 1)]
        self._line += len(lines)
        self.offset += len(data) - len(tail)
        return found

    def _decode(self, line: bytes, number: int) -> Record:
        try:
            record = _DECODER.decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise Refused(
                f"{self._path}:{number}: this record is damaged ({error}). The tasks' files are untouched; "
                "a copy of the session whose journal ends before this line can be read."
            ) from None
        if isinstance(record, SessionOpened) and record.format > FORMAT:
            raise Refused(f"{self._path}: a newer Ensemble wrote this (format {record.format}). Upgrade.")
        return record


class JournalWriter:
    def __init__(self, path: Path, offset: int = 0) -> None:
        """Goes on at `offset`, which cuts off half a record that an earlier writer left."""
        self._stream = path.open("ab")
        self._stream.truncate(offset)

    def append(self, records: Iterable[Record]) -> None:
        self._stream.write(_ENCODER.encode_lines(records))
        self._stream.flush()

    def sync(self) -> None:
        os.fsync(self._stream.fileno())

    def close(self) -> None:
        self.sync()
        self._stream.close()
