"""Reads and writes the journal on disk, which is JSON Lines with one writer and any number of readers."""

import os
from collections.abc import Iterable
from pathlib import Path
from shlex import quote

import msgspec

from ensemble.exceptions import Refused
from ensemble.journal import format1
from ensemble.journal.records import FORMAT, Record, SessionOpened
from ensemble.journal.state import SessionState

_ENCODER = msgspec.json.Encoder()


class Damaged(Refused):
    def __init__(self, message: str, offset: int) -> None:
        super().__init__(message)
        self.offset = offset
        """The end of the part that is sound."""


class JournalReader:
    """Reads a journal as it grows. It leaves out a last record that is not whole, and raises `Damaged` at any other."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._line = 0
        self.offset = 0
        """The end of the last whole record that was read."""

    def read(self) -> list[Record]:
        """Returns the records since the last call."""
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
        found: list[Record] = []
        try:
            for line in lines:
                (record,) = format1.decode(line)
                found.append(record)
                if isinstance(record, SessionOpened) and record.format > FORMAT:
                    raise Refused(newer(self._path, record.format))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise self._damage(lines[: len(found)], str(error)) from None
        self._line += len(lines)
        self.offset += len(data) - len(tail)
        return found

    def replay(self) -> tuple[SessionState, list[Record]]:
        """Reads the journal from its start, and returns the state and the records.

        A record that is well formed, but cannot follow those before it, is damage too.
        """
        state, history = SessionState(), self.read()
        for number, record in enumerate(history):
            try:
                if isinstance(record, SessionOpened) != (number == 0):
                    raise LookupError
                state.apply(record)
            except LookupError:
                lines = self._path.read_bytes().split(b"\n", number)[:number]
                self._line = self.offset = 0
                raise self._damage(lines, "it does not fit the records before it") from None
        if not history:
            raise self._damage([], "the journal is empty")
        return state, history

    def _damage(self, sound: list[bytes], why: str) -> Damaged:
        """Returns the error for a damaged record. `sound` are the lines between `offset` and that record."""
        offset = self.offset + sum(len(line) + 1 for line in sound)
        return Damaged(
            f"{self._path}:{self._line + len(sound) + 1}: the record at byte {offset} is damaged ({why}). The tasks' "
            f"files are untouched. `ensemble resume {quote(str(self._path.parent))} --salvage` goes on from the "
            "records before it, and keeps the original; tasks that ended after them run again.",
            offset,
        )


def newer(place: Path, number: int) -> str:
    """Returns the message for a file in a format that this version cannot read."""
    return (
        f"{place}: a newer Ensemble wrote this, in format {number}; this one reads up to {FORMAT}. Upgrade."
    )


class JournalWriter:
    """Appends records to a journal. Only the owner of the latest epoch may have one."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        """Opens the journal at `offset`, which cuts off half a record that an earlier writer left."""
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
