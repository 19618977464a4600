"""Writes the journal for the pilot. It outlasts a full disk, and stops when another has written."""

import contextlib
import logging
import os
from collections.abc import Sequence

import msgspec

from ensemble.journal.records import AnyRecord, SessionEnded
from ensemble.model.cause import Cause
from ensemble.pilot import causes
from ensemble.session.directory import Session
from ensemble.worker import files

_RESERVE_BYTES = 2**17
_ENCODER = msgspec.json.Encoder()
_log = logging.getLogger(__name__)


class Superseded(Exception):
    """Another process has written to the journal, so this pilot must not."""


class PilotJournalWriter:
    """Appends the pilot's records, and keeps a reserve of disk space for the last of them."""

    def __init__(self, session: Session, offset: int) -> None:
        """Goes on at `offset`, which cuts off half a record that an earlier writer left."""
        self.problem: Cause | None = None
        """Why the run has to stop. Records are kept until they can be written."""
        self.has_ended = False
        self._path, self._size = session.journal, offset
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND)
        os.ftruncate(self._descriptor, offset)
        self._unwritten = bytearray()
        self._reserve = session.directory / ".reserve"
        with contextlib.suppress(OSError):
            self._reserve.write_bytes(os.urandom(_RESERVE_BYTES))  # Zeros might take no room.

    @property
    def is_whole(self) -> bool:
        return not self._unwritten

    def append(self, records: Sequence[AnyRecord]) -> None:
        if records:
            self._unwritten += _ENCODER.encode_lines(records)
            self.has_ended |= isinstance(records[-1], SessionEnded)
            self._write()

    def sync(self) -> None:
        try:
            os.fsync(self._descriptor)
        except OSError as error:  # NFS and Lustre may report a quota only now.
            self._fail(error)

    def finish(self) -> None:
        """Frees the reserve, and writes and syncs what is left.

        The reserve is given up only now, when no task is left to take the room.
        """
        with contextlib.suppress(OSError):
            self._reserve.unlink()
        if self.problem:
            _log.error("%s", self.problem.message)  # The client shows this, if the rest does not fit.
        self._write()
        self.sync()

    def check_ownership(self) -> None:
        """Raises `Superseded` if the journal has grown by more than this writer has written."""
        with contextlib.suppress(OSError):
            if os.fstat(self._descriptor).st_size > self._size:
                raise Superseded(
                    "this pilot was taken for dead, and the journal was closed; it ends its tasks"
                )

    def _write(self) -> None:
        self.check_ownership()
        try:
            while self._unwritten:
                written = os.write(self._descriptor, self._unwritten)
                self._size += written
                del self._unwritten[:written]
        except OSError as error:
            self._fail(error)

    def _fail(self, error: OSError) -> None:
        if self.problem is None and error.errno in files.FULL:
            self.problem = causes.no_room(self._path.parent, str(error.strerror))
        elif self.problem is None:
            message = (
                f"cannot write to {self._path}: {error.strerror}. Once that is mended, resume the session"
            )
            self.problem = Cause("pilot", message)
